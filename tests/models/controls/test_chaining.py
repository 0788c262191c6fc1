"""One request's outputs as the next one's inputs, against the same chain in stock diffusers."""

import diffusers as D
import numpy as np
import pytest
import torch
from PIL import Image

from impasto import RequestError

import tiny
from helpers import arrays, same, stock, stock_pipeline
from loading import load
from tiny import conditioned

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")


def seeded(seed):
    return dict(generator=torch.Generator().manual_seed(seed))


def refined_by_stock(path):
    base = stock_pipeline(path)(**tiny.IMAGE, denoising_end=0.5, output_type="latent", **seeded(1))
    refiner = stock_pipeline(path, D.StableDiffusionXLImg2ImgPipeline)
    return stock(refiner, 2, **tiny.BASE, image=base.images, denoising_start=0.5)


def test_an_image_feeds_an_upscaling_pass(engine, folder):
    first = engine("sd").generate(seed=1, **tiny.IMAGE)
    second = stock_pipeline(folder("sd"), D.StableDiffusionImg2ImgPipeline)
    expected = stock(second, 2, **tiny.BASE, image=first.images[0], strength=0.5)
    for given in (first, first.images[0], np.asarray(first.images[0])):
        assert same(arrays(engine("sd").generate(seed=2, **tiny.BASE, image_path=given, strength=0.5)), expected)
    larger = engine("sd").generate(**tiny.BASE, image_path=first, strength=0.5, height=128, width=128)
    assert larger.images[0].size == (128, 128)


def test_latents_feed_a_refiner(engine, folder):
    sdxl, expected = engine("sdxl"), refined_by_stock(folder("sdxl"))
    base = sdxl.generate(seed=1, **tiny.IMAGE, output_type="latent", diffusers_kwargs=dict(denoising_end=0.5))
    for given in (base, base.latents[0]):
        refined = sdxl.generate(seed=2, **tiny.BASE, image_path=given, diffusers_kwargs=dict(denoising_start=0.5))
        assert same(arrays(refined), expected)


def test_latents_feed_a_refiner_in_another_command(cli, folder):
    command = ["generate", folder("sdxl"), "--device=cpu", "--prompt", tiny.BASE["prompt"], "--num-inference-steps=4"]
    base = ["--height=64", "--width=64", "--diffusers-kwargs", '{"denoising_end": 0.5, "output_type": "latent"}']
    assert cli(*command, *base, "--seed=1", "--output-file-path=base.safetensors").status == 0
    refiner = ["--image-path=base.safetensors", "--diffusers-kwargs", '{"denoising_start": 0.5}']
    assert cli(*command, *refiner, "--seed=2", "--output-file-path=refined.png").status == 0
    assert same([Image.open("refined.png")], refined_by_stock(folder("sdxl")))


def test_latents_start_the_next_run(engine, folder):
    first = engine("flux").generate(seed=1, **tiny.SHORT, output_type="latent")
    expected = stock(stock_pipeline(folder("flux")), 2, **tiny.SHORT, latents=first.latents[0])
    for given in (first, first.latents[0]):
        assert same(arrays(engine("flux").generate(seed=2, **tiny.SHORT, latents=given)), expected)


def test_a_video_feeds_an_edit_at_its_own_rate(engine, folder):
    wan, call = engine("wan21"), dict(tiny.SHORT, strength=0.5)
    first = wan.generate(seed=1, **tiny.WAN | dict(num_frames=9, fps=10))
    frames, edit = (
        list(map(Image.fromarray, first.frames[0])),
        stock_pipeline(folder("wan21"), D.WanVideoToVideoPipeline),
    )
    expected = stock(edit, 2, **call, video=frames)
    assert same(arrays(wan.generate(seed=2, **call, video_path=first.frames[0])), expected)
    second = wan.generate(seed=2, **call, video_path=first)
    assert same(arrays(second), expected) and second.fps == 10
    slower = wan.generate(seed=2, **call, video_path=first, fps=5)
    assert same(arrays(slower), stock(edit, 2, **call, video=frames[::2]))


def test_a_sound_feeds_the_next(tmp_path):
    conditioned.build("stableaudio", tmp_path)
    with load(tmp_path) as engine:
        first = engine.generate(seed=1, diffusers_kwargs=tiny.AUDIO)
        given = dict(initial_audio_waveforms=torch.tensor(first.audio[0])[None])
        torch.manual_seed(2 ^ 0x9E3779B9)
        expected = stock(
            stock_pipeline(tmp_path), 2, **tiny.AUDIO, **given, initial_audio_sampling_rate=first.sample_rate
        )
        for sound in (first, first.audio[0]):
            assert same(arrays(engine.generate(seed=2, audio_path=sound, diffusers_kwargs=tiny.AUDIO)), expected)


def test_a_result_without_the_output_is_refused(engine):
    sd = engine("sd")
    one, two = (sd.generate(**tiny.IMAGE, num_outputs_per_prompt=count) for count in (1, 2))
    for request, message in [
        (dict(image_path=two), r"image_path: is a result with 2 outputs; give one, such as its images\[0\]"),
        (dict(video_path=one), "video_path: is a result with no video"),
        (dict(latents=one), 'latents: is a result with no latents; make it with output_type="latent"'),
    ]:
        with pytest.raises(RequestError, match=message):
            sd.generate(**tiny.BASE, **request)
