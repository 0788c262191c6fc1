"""Each field of a request is either applied as given, or refused by name."""

import ctypes
import math

import pytest

from impasto import Engine, GenerationError, ImpastoWarning, RequestError

import tiny
from helpers import PROMPT, QUICK, arrays, close, same, stock, stock_pipeline, watching
from loading import own_pipeline


def test_zero_and_empty_reach_the_pipeline(engine, folder):
    call = tiny.CALLS["flux"] | dict(guidance_scale=0, negative_prompt="", true_cfg_scale=2)
    with watching(engine("flux")) as calls:
        result = engine("flux").generate(seed=0, **call)
    assert [call["guidance"].item() for call in calls] == [0] * 8
    assert result.seeds == [0]
    assert same(arrays(result), stock(stock_pipeline(folder("flux")), 0, **call))


def test_an_empty_prompt_and_one_frame(engine, folder):
    call = tiny.CALLS["wan21"] | dict(prompt="", num_frames=1)
    result = engine("wan21").generate(seed=0, **call)
    assert result.frames[0].shape == (1, 64, 64, 3)
    assert same(arrays(result), stock(stock_pipeline(folder("wan21")), 0, **call))


def test_the_pipelines_own_defaults_are_used_and_echoed(engine, folder):
    result = engine("sd3").generate(prompt="a fox")
    assert same(arrays(result), stock(stock_pipeline(folder("sd3")), result.seeds[0], prompt="a fox"))
    echoed = result.request
    assert (echoed.num_inference_steps, echoed.guidance_scale, echoed.height, echoed.width) == (28, 7.0, 64, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(num_inference_steps=0), "num_inference_steps: .* 1, not 0"),
        (dict(width=0), "width: "),
        (dict(width=True), "width: must be a number"),
        (dict(width=64.5), "width: "),
        (dict(width=-32, height=64), "width: .* 1, not -32"),
        (dict(width=99999, height=99999), "height: .* 8192"),
        (dict(width=8192, height=8192, num_frames=999), "limit of 4,294,967,296"),
        (dict(seed=2**64), "seed: .* 9223372036854775807"),
        (dict(seed=2**63 - 1, num_outputs_per_prompt=2), "seed: plus the number of outputs"),
        (dict(image_path=[tiny.GRADIENT] * 2), "image_path: FluxImg2ImgPipeline starts from one image"),
        (dict(seed=-1), "seed: "),
        (dict(audio_length=1e-6), "audio_length: .* 0.01"),
        (dict(guidance_scale=math.nan), "guidance_scale: .*finite"),
        (dict(num_outputs_per_prompt=10**6), "num_outputs_per_prompt: .* 100"),
        (dict(prompt=None), "prompt: is required"),
        (dict(prompt=[]), "prompt: is an empty list"),
        (dict(prompt="\udcff"), "prompt: .*UTF-8"),
        (dict(guidence_scale=2), "guidence_scale: no such option; did you mean guidance_scale"),
        (dict(num_frames=9), "num_frames: FluxPipeline does not take it"),
        (dict(fps=24), "fps: FluxPipeline does not take it"),
        (dict(audio_length=3), "audio_length: "),
        (dict(guidance_scale_2=3), "guidance_scale_2: "),
        (dict(strength=0.5), "strength: .*add image_path"),
        (dict(mask_path=tiny.GRADIENT), "mask_path: needs an image"),
        (dict(negative_prompt="blurry", true_cfg_scale=1), "negative_prompt: has no effect"),
        (dict(generator_device="cuda"), "generator_device: "),
        (dict(speedup=0.5), "speedup: "),
        (dict(cache_config={}, cache_dit_config={}), "cache_config: cannot be given with cache_dit_config"),
        (dict(diffusers_kwargs={"sigma": [1]}), "no argument sigma; did you mean sigmas"),
        (dict(diffusers_kwargs={"sigmas": [1, 0.5]}), "num_inference_steps: is 3, but sigmas lists 2"),
        (dict(diffusers_kwargs={"sigmas": [1, math.inf, 0.1]}), "sigmas must be finite"),
        (dict(diffusers_kwargs={"num_inference_steps": 3}), "num_inference_steps: is given twice"),
        (dict(diffusers_kwargs={"height": 99999}), "height: .* 8192"),
        (dict(diffusers_kwargs={"num_images_per_prompt": 10**6}), "num_outputs_per_prompt: .* 100"),
        (dict(diffusers_kwargs={"generator": 1}), "generator: should be one torch.Generator"),
    ],
)
def test_refused_at_submission(options, message, demo):
    with pytest.raises(RequestError, match=message):
        demo.submit(**QUICK | options)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("ddpm", dict(prompt="a cat"), "prompt: DDPMPipeline does not take it"),
        ("ddpm", dict(height=32), "height: DDPMPipeline does not take it"),
        ("ddpm", dict(flow_shift=2), "flow_shift: this model's DDPMScheduler has no flow shift"),
        ("wan21", dict(prompt="a", image_path=tiny.GRADIENT), "image_path: WanPipeline does not take it"),
        ("stableaudio", dict(prompt="a", audio_length=1, diffusers_kwargs={"audio_start_in_s": "0"}), "a number"),
        ("wan22-i2v", dict(prompt="a"), "image_path: is required"),
        ("wan22-i2v", dict(prompt="a", image_path=tiny.GRADIENT, mask_path=tiny.GRADIENT), "mask_path: "),
        ("sd", dict(prompt="a", diffusers_kwargs={"swallowed": 1}), "no argument swallowed"),
        ("flux", dict(prompt="a", true_cfg_scale=4), "true_cfg_scale: has no effect without a negative prompt"),
    ],
)
def test_refused_by_the_model(family, options, message, engine):
    with pytest.raises(RequestError, match=message):
        engine(family).submit(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(dit_precison="fp32"), "did you mean dit_precision"),
        (dict(seed=1), "seed: belongs to a request"),
        (dict(revision="v1"), "revision: applies to hub ids"),
        (dict(num_gpus=0), "num_gpus: "),
        (dict(speedup=0), "speedup: "),
    ],
)
def test_load_options_are_checked_before_loading(options, message, no_weights):
    with pytest.raises(RequestError, match=message):
        Engine.from_pretrained("demo", **options)


def test_a_guidance_scale_that_the_weights_ignore_is_reported(demo):
    with pytest.warns(ImpastoWarning, match="guidance_scale.*true_cfg_scale"):
        demo.generate(guidance_scale=0, **QUICK)


def test_an_adjusted_size_is_stated(demo):
    with pytest.warns(ImpastoWarning):
        result = demo.generate(height=70, width=48, **QUICK)
    assert result.images[0].size == (result.request.width, result.request.height) == (48, 64)
    assert "height: 70 was asked for, and the model adjusted it to 64" in result.warnings


def test_an_adjusted_frame_count_is_stated(engine):
    with pytest.warns(ImpastoWarning):
        result = engine("wan21").generate(**tiny.CALLS["wan21"] | dict(num_frames=7))
    assert len(result.frames[0]) == result.request.num_frames == 5
    assert "num_frames: 7 was asked for, and the model adjusted it to 5" in result.warnings


def test_a_refused_size_comes_with_the_nearest(engine):
    with pytest.raises(RequestError, match=r"try height 64 or 80$"):
        engine("wan21").generate(**tiny.CALLS["wan21"] | dict(height=70))


def test_a_failure_inside_the_pipeline_is_one_line(demo):
    with pytest.raises(GenerationError, match=r"^FluxPipeline failed .* width given; try height 8 and width 8$"):
        demo.generate(height=1, width=1, **QUICK)


def test_the_backtrace_of_a_torch_error_stays_on_the_runs_own_stack(demo):
    """The frames below a greenlet's own are stale, and a backtrace that walks them sometimes crashes."""
    libc, frames, names = ctypes.CDLL(None), (ctypes.c_void_p * 65)(), []  # as many as torch asks for
    libc.backtrace_symbols.restype = ctypes.POINTER(ctypes.c_char_p)

    def walk(*_):
        count = libc.backtrace(frames, len(frames))
        names.extend(libc.backtrace_symbols(frames, count)[:count])

    with demo._model.pipeline.vae.decoder.register_forward_pre_hook(walk):
        demo.generate(**QUICK)
    assert names and not [name for name in names if b"_greenlet" in name]


def test_any_output_can_be_reproduced_alone(demo):
    prompts = [PROMPT, "a small blue square on grass"]
    result = demo.generate(**QUICK | dict(prompt=prompts, num_outputs_per_prompt=2, seed=10))
    assert result.seeds == [10, 11, 12, 13]
    assert len({image.tobytes() for image in result.images}) == 4
    assert close(arrays(result, 2), arrays(demo.generate(**QUICK | dict(prompt=prompts[1], seed=12))))


def test_no_seed_is_a_random_one_that_is_reported(demo):
    first, second = (demo.generate(**QUICK | dict(seed=None)) for _ in range(2))
    assert first.seeds != second.seeds
    assert same(arrays(first), arrays(demo.generate(**QUICK | dict(seed=first.request.seed))))


def test_every_video_and_its_audio_is_returned(engine, folder):
    result = engine("ltx2").generate(seed=4, num_outputs_per_prompt=3, diffusers_kwargs=tiny.CALLS["ltx2"])
    assert len(result.frames) == len(result.audio) == 3
    assert close(arrays(result, 2), stock(stock_pipeline(folder("ltx2")), 6, **tiny.CALLS["ltx2"]))


def test_each_request_may_move_the_boundary_between_two_transformers(engine, folder):
    call = tiny.CALLS["wan22"]
    moved, own = (arrays(engine("wan22").generate(seed=1, boundary_ratio=ratio, **call)) for ratio in (0, None))
    assert same(moved, stock(own_pipeline(folder("wan22"), boundary_ratio=0.0), 1, **call))
    assert same(own, stock(stock_pipeline(folder("wan22")), 1, **call)) and not same(own, moved)
    with pytest.raises(RequestError, match="boundary_ratio: this model has one transformer"):
        engine("wan21").submit(boundary_ratio=0.5, **call)
