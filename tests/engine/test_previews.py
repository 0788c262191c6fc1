"""Images of a run that is under way."""

import gc
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

from impasto import Engine, Preview, RequestError
from impasto.engine.pipeline import run
from impasto.models.memory.tiling import tilings

import tiny
from helpers import CIFAR, QUICK, ROOT, arrays, psnr, same
from loading import load

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")


def previewed(engine, count, **request):
    heard = []
    result = engine.submit(previews=count, listener=heard.append, **request).result()
    return result, [event for event in heard if isinstance(event, Preview)]


@pytest.mark.parametrize("speed", [{}, dict(speedup=3), dict(cache_backend="cache_dit")])
def test_they_close_in_on_the_image_and_leave_it_alone(speed, demo):
    request = QUICK | dict(num_inference_steps=24) | speed
    result, previews = previewed(demo, 3, **request)
    plain = demo.generate(**request)
    assert same(arrays(result), arrays(plain))
    assert result.metrics["denoiser_calls_computed"] == plain.metrics["denoiser_calls_computed"]
    assert [(preview.output, preview.index) for preview in previews] == [(0, 0), (0, 1), (0, 2)]
    scores = [psnr(preview.image, result.images[0]) for preview in previews]
    assert 14 < scores[0] < scores[1] < scores[2] - 5 < 55


def test_with_a_stochastic_sampler():
    with load(CIFAR["model_path"], revision=CIFAR["revision"]) as engine:
        result, (preview,) = previewed(engine, 1, seed=1, num_inference_steps=30)
    assert 14 < psnr(preview.image, result.images[0]) < 50
    assert np.abs(np.diff(np.asarray(preview.image, float), axis=0)).mean() < 15  # an image, and not the noise


@pytest.mark.parametrize("family", ["wan22-i2v", "ltx2", "sd", "qwenimage-modular"])
def test_each_output_of_any_family_has_its_own(family, engine):
    call = tiny.ALL_CALLS[family]
    result, previews = previewed(engine(family), 1, seed=1, num_outputs_per_prompt=2, diffusers_kwargs=call)
    finals = result.images or [clip[len(clip) // 2] for clip in result.frames]
    assert sorted(preview.output for preview in previews) == [0, 1]
    for preview in previews:
        assert np.argmax([psnr(preview.image, final) for final in finals]) == preview.output


@contextmanager
def counting_frames(engine):
    """Yield a list of the number of latent frames in each of the VAE's decodes."""
    vae, counts = engine._model.pipeline.vae, []
    stock = vae._decode
    vae._decode = lambda latents, *args, **kwargs: counts.append(latents.shape[2]) or stock(latents, *args, **kwargs)
    yield counts
    del vae._decode


def test_a_videos_preview_decodes_little_and_shows_its_middle():
    request = dict(prompt="a red circle moving left on grass", seed=1, height=32, width=32, num_frames=17)
    with load(ROOT / "benchmarks/clips-wan") as engine, counting_frames(engine) as counts:
        result, previews = previewed(engine, 3, **request, num_inference_steps=8, max_sequence_length=8)
    scores = [psnr(previews[-1].image, frame) for frame in result.frames[0]]
    assert counts == [2, 2, 2, 5] and abs(np.argmax(scores) - 8) <= 1 and scores[8] > 25


@pytest.mark.parametrize(
    ("family", "frames", "expected"),
    [
        ("ltx2", 25, [2, 4]),
        ("hunyuanvideo15", 13, [2, 4]),
        pytest.param("minimax-h3", 124, [7, 37], marks=pytest.mark.long),
    ],
)
def test_other_video_vaes_decode_little(family, frames, expected, engine):
    with counting_frames(engine(family)) as counts:
        _, (preview,) = previewed(engine(family), 1, diffusers_kwargs=tiny.ALL_CALLS[family] | dict(num_frames=frames))
    assert counts == expected and preview.image.size[0] == tiny.ALL_CALLS[family]["width"]


def test_a_pipeline_that_trims_its_video_gets_all_of_it(engine, monkeypatch):
    processor = engine("wan21")._model.pipeline.video_processor
    stock = processor.postprocess_video
    monkeypatch.setattr(processor, "postprocess_video", lambda video, **options: stock(video[:, :, 4:], **options))
    with counting_frames(engine("wan21")) as counts:
        result, previews = previewed(engine("wan21"), 2, diffusers_kwargs=tiny.CALLS["wan21"] | dict(num_frames=13))
    assert len(previews) == 2 and counts == [2, 4, 4, 4] and not any("previews" in text for text in result.warnings)


def test_they_repeat_no_writing_and_no_callback(engine):
    def counted(count):
        calls, steps = [], []
        call = tiny.CALLS["glm"] | dict(callback_on_step_end=lambda pipe, step, time, values: steps.append(step) or {})
        with (
            engine("glm")
            ._model.text_encoders["vision_language_encoder"]
            .register_forward_hook(lambda *_: calls.append(1))
        ):
            assert len(previewed(engine("glm"), count, seed=1, diffusers_kwargs=call)[1]) == count
        return len(calls), steps

    assert counted(2) == counted(0)


@pytest.mark.parametrize("family", ["wan22-i2v", "ltx2-i2v", "qwenimage-edit"])
def test_they_encode_no_input_again(family, engine):
    def counted(count):
        calls = []
        with engine(family)._model.pipeline.vae.encoder.register_forward_hook(lambda *_: calls.append(1)):
            result, previews = previewed(engine(family), count, seed=1, diffusers_kwargs=tiny.CALLS[family])
        assert len(previews) == count
        return len(calls), arrays(result)

    (calls, output), (plain_calls, plain_output) = counted(2), counted(0)
    assert calls == plain_calls > 0 and same(output, plain_output)


def test_a_replayed_encoding_gives_the_same_previews_and_output(demo, monkeypatch):
    """This pipeline samples from each encoding, and here it also writes into it."""

    def sample(self, generator):
        return stock(self, generator) + self.mean.mul_(0.5)

    stock = DiagonalGaussianDistribution.sample
    monkeypatch.setattr(DiagonalGaussianDistribution, "sample", sample)
    mask = Image.fromarray(np.tri(64, dtype=np.uint8) * 255)
    request = QUICK | dict(num_inference_steps=8, image_path=tiny.GRADIENT, mask_path=mask, strength=1)
    result, replayed = previewed(demo, 2, **request)
    monkeypatch.setattr(run, "_replay_encoding", lambda _, encode, *args: encode(*args))
    _, encoded = previewed(demo, 2, **request)
    assert len(replayed) == 2 and [each.image for each in replayed] == [each.image for each in encoded]
    assert same(arrays(result), arrays(demo.generate(**request)))


@pytest.mark.parametrize("count", [0, 1])
def test_only_a_run_with_previews_keeps_its_encodings(count, demo):
    def count_encodings(pipe, step, time, values):
        alive.append(sum(type(each) is DiagonalGaussianDistribution for each in gc.get_objects()) if step == 0 else 0)
        return {}

    alive = []
    gc.collect()
    extras = dict(callback_on_step_end=count_encodings)
    previewed(demo, count, **QUICK, image_path=tiny.GRADIENT, strength=1, diffusers_kwargs=extras)
    assert alive[0] == count


@pytest.mark.gpu
def test_an_offloaded_vae_encodes_once(folder, device):
    calls, call = [], tiny.CALLS["wan22-i2v"]
    with Engine.from_pretrained(folder("wan22-i2v"), device=device, vae_cpu_offload=True) as engine:
        engine._model.pipeline.vae.quant_conv.register_forward_hook(lambda *_: calls.append(1))
        _, previews = previewed(engine, 2, diffusers_kwargs=call)
    assert (len(previews), len(calls)) == (2, 1)


def test_outside_a_mask_they_show_the_image(demo):
    mask = np.zeros((64, 64), np.uint8)
    mask[:, 48:] = 255
    edit = dict(image_path=demo.generate(**QUICK).images[0], mask_path=Image.fromarray(mask), strength=1)
    result, (preview,) = previewed(demo, 1, **QUICK | dict(num_inference_steps=8) | edit)
    assert psnr(np.asarray(preview.image)[:, :24], np.asarray(result.images[0])[:, :24]) > 30


def test_one_that_fails_costs_only_itself(demo):
    vae = demo._model.pipeline.vae
    retries = list(tilings(vae))

    def exhaust(layer, inputs):
        if retries:
            retries.pop()
        else:
            hook.remove()
        raise torch.OutOfMemoryError

    hook = vae.decoder.register_forward_pre_hook(exhaust)
    result, previews = previewed(demo, 2, **QUICK)
    assert len(previews) == 1 and "out of memory" in result.warnings[0]


def test_two_stages_show_the_first(folder, tmp_path):
    tiny.build_upsampler(tmp_path)
    with load(folder("ltx2"), upsampler_path=tmp_path) as engine:
        result, previews = previewed(engine, 2, diffusers_kwargs=tiny.CALLS["ltx2"] | dict(height=128, width=128))
    assert [preview.image.size for preview in previews] == [(64, 64)] * 2 and result.frames[0].shape[1] == 128


def test_a_short_run_has_fewer(demo):
    assert [len(previewed(demo, 16, **QUICK | dict(num_inference_steps=n))[1]) for n in (1, 3)] == [0, 2]


def test_refusals(demo, engine):
    with pytest.raises(RequestError, match=r"previews: .*listener"):
        demo.submit(**QUICK, previews=1)
    with pytest.raises(RequestError, match=r"previews: .* 16"):
        previewed(demo, 17, **QUICK)
    with pytest.raises(RequestError, match=r"previews: .*no image"):
        previewed(engine("stableaudio"), 1, diffusers_kwargs=tiny.CALLS["stableaudio"])
