"""With no cache, the output is that of stock diffusers."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from impasto import Engine, RequestError

import tiny
from helpers import CIFAR, PROMPT, QUICK, STANDARD_CALL, arrays, psnr, same, stock, stock_pipeline


@pytest.mark.parametrize("family", tiny.CALLS)
def test_every_family(family, engine, folder):
    call = tiny.CALLS[family]
    result = engine(family).generate(seed=3, diffusers_kwargs=call)
    assert same(arrays(result), stock(stock_pipeline(folder(family)), 3, **call))


def test_the_demo_has_its_standard_call_as_defaults(demo, folder):
    result = demo.generate(prompt=PROMPT, seed=1)
    assert same(arrays(result), stock(stock_pipeline(folder("demo")), 1, prompt=PROMPT, **STANDARD_CALL))
    counts = {key: value for key, value in result.metrics.items() if key.endswith(("_total", "_computed"))}
    assert counts == dict(
        denoiser_calls_total=100, denoiser_calls_computed=100, blocks_total=1600, blocks_computed=1600
    )
    assert (result.frames, result.audio, result.fps, result.sample_rate) == ([], [], None, None)


def test_pretrained_weights_from_the_hub():
    pipe = diffusers.DiffusionPipeline.from_pretrained(CIFAR["model_path"], revision=CIFAR["revision"])
    with Engine.from_pretrained(**CIFAR, device="cpu") as engine:
        result = engine.generate(seed=5, num_inference_steps=5)
    assert same(arrays(result), stock(pipe, 5, num_inference_steps=5))


@pytest.mark.parametrize("masked", [False, True])
def test_an_image_or_mask_picks_the_pipeline_for_it(masked, demo, folder):
    mask = Image.new("L", (64, 64))
    mask.paste(255, (0, 0, 32, 64))
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=4, strength=0.75)
    result = demo.generate(seed=1, image_path=tiny.GRADIENT, mask_path=mask if masked else None, **call)
    pipeline = diffusers.FluxInpaintPipeline if masked else diffusers.FluxImg2ImgPipeline
    inputs = dict(image=tiny.GRADIENT, mask_image=mask) if masked else dict(image=tiny.GRADIENT)
    assert same(arrays(result), stock(stock_pipeline(folder("demo"), pipeline), 1, **call, **inputs))


def test_an_image_starts_a_video_with_audio(engine, folder):
    call = tiny.CALLS["ltx2"]
    result = engine("ltx2").generate(seed=1, image_path=tiny.GRADIENT, fps=12, diffusers_kwargs=call | {"image_crf": 0})
    pipe = stock_pipeline(folder("ltx2"), diffusers.LTX2ImageToVideoPipeline)
    assert same(arrays(result), stock(pipe, 1, image=tiny.GRADIENT, frame_rate=12.0, image_crf=0, **call))
    assert (result.fps, result.sample_rate) == (12, pipe.vocoder.config.output_sampling_rate)


@pytest.mark.parametrize(("family", "key"), [("flux", "shift"), ("wan21", "flow_shift")])
def test_flow_shift(family, key, engine, folder):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder(family))
    plain = stock(pipe, 0, **tiny.CALLS[family])
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, **{key: 7.0})
    shifted = arrays(engine(family).generate(seed=0, flow_shift=7, **tiny.CALLS[family]))
    assert same(shifted, stock(pipe, 0, **tiny.CALLS[family]))
    assert not same(shifted, plain)
    assert same(arrays(engine(family).generate(seed=0, **tiny.CALLS[family])), plain)


def test_flow_shift_overrides_a_shift_that_follows_the_size(engine):
    dynamic = engine("flux", "FlowMatchEulerDiscreteScheduler", use_dynamic_shifting=True)
    call = dict(tiny.CALLS["flux"], seed=0, flow_shift=7)
    assert same(arrays(dynamic.generate(**call)), arrays(engine("flux").generate(**call)))


def test_audio_length(engine):
    result = engine("stableaudio").generate(prompt="rain", num_inference_steps=2, audio_length=0.5)
    assert (result.audio[0].shape, result.audio[0].dtype, result.sample_rate) == ((2, 4000), np.float32, 8000)


def test_a_start_and_an_end_of_audio(engine, folder):
    call = tiny.CALLS["stableaudio"] | dict(audio_start_in_s=0.25, audio_end_in_s=0.5)
    result = engine("stableaudio").generate(seed=0, diffusers_kwargs=call)
    assert same(arrays(result), stock(stock_pipeline(folder("stableaudio")), 0, **call))
    assert result.request.audio_length == 0.25


def test_a_second_named_image_may_be_a_path(engine, folder, tmp_path):
    (last := tiny.GRADIENT.rotate(90)).save(tmp_path / "last.png")
    call = tiny.CALLS["wan22-i2v"]
    result = engine("wan22-i2v").generate(seed=0, diffusers_kwargs=call | {"last_image": str(tmp_path / "last.png")})
    assert same(arrays(result), stock(stock_pipeline(folder("wan22-i2v")), 0, last_image=last, **call))


def test_inpainting_a_crop(demo, folder):
    mask = Image.new("L", (64, 64))
    mask.paste(255, (8, 8, 24, 24))
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=3, image=tiny.GRADIENT, mask_image=mask)
    call |= dict(padding_mask_crop=4)
    expected = stock(stock_pipeline(folder("demo"), diffusers.FluxInpaintPipeline), 0, **call)
    assert same(arrays(demo.generate(seed=0, diffusers_kwargs=call)), expected)


def test_bfloat16_equals_stock(folder):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder("flux"), dtype=torch.bfloat16)
    with Engine.from_pretrained(folder("flux"), device="cpu", dit_precision="bf16") as engine:
        assert same(arrays(engine.generate(seed=0, **tiny.CALLS["flux"])), stock(pipe, 0, **tiny.CALLS["flux"]))


def test_a_pipeline_that_fails_in_bfloat16_is_never_given_it(folder, monkeypatch):
    monkeypatch.setattr("impasto.models.transforms.precision.default_precision", lambda *_: "bf16")  # as on a GPU
    with Engine.from_pretrained(folder("ddpm"), device="cpu") as engine:
        result = engine.generate(seed=0, **tiny.CALLS["ddpm"])
    assert same(arrays(result), stock(stock_pipeline(folder("ddpm")), 0, **tiny.CALLS["ddpm"]))
    with pytest.raises(RequestError, match=r"dit_precision: .* fails in bf16"):
        Engine.from_pretrained(folder("ddpm"), dit_precision="bf16")


def test_the_vae_may_have_its_own_precision(demo):
    call = dict(QUICK, image_path=tiny.GRADIENT, strength=0.7)
    with Engine.from_pretrained("demo", device="cpu", vae_precision="bf16") as engine:
        mixed = engine.generate(**call)
        assert engine._model.pipeline.vae.dtype == torch.bfloat16
    assert 15 < psnr(mixed.images[0], demo.generate(**call).images[0]) < 100


def test_a_pipeline_cannot_recast_a_vae_that_has_its_own_precision():
    with Engine.from_pretrained("demo", device="cpu", dit_precision="bf16", vae_precision="fp32") as engine:
        vae = engine._model.pipeline.vae
        assert vae.to(torch.bfloat16).to(dtype=torch.float16).to("cpu", torch.float16).dtype == torch.float32


def test_a_missing_device_is_refused(no_weights):
    with pytest.raises(RequestError, match="device: cuda:99 is not available"):
        Engine.from_pretrained("demo", device="cuda:99")
