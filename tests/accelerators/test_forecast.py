"""`speedup`: forecasting with no fitting."""

import diffusers
import numpy as np
import pytest
import torch

from impasto import Engine, ImpastoWarning
from impasto.accelerators.forecast.forecast import spread

import tiny
from helpers import CIFAR, PROMPT, QUICK, STANDARD_CALL, arrays, psnr, same, stock, watching


@pytest.mark.parametrize("family", tiny.ALL_CALLS)
@pytest.mark.long
def test_every_family_makes_a_third_of_its_calls(family, engine):
    call = dict(seed=0, diffusers_kwargs=tiny.call_of(family, steps=12))
    with watching(engine(family)) as full_calls:
        full = engine(family).generate(**call)
    with watching(engine(family)) as calls:
        fast = engine(family).generate(speedup=3, **call)
    prefills = family == "glm-edit"
    assert 3 * (len(calls) - prefills) == len(full_calls) - prefills
    assert (fast.metrics["denoiser_calls_computed"], fast.metrics["denoiser_calls_total"]) == (
        len(calls),
        len(full_calls),
    )
    assert [a.shape for a in arrays(fast)] == [a.shape for a in arrays(full)]
    assert not fast.warnings


def test_it_is_a_straight_line_through_the_last_two_real_outputs(demo, folder):
    """The oracle: the stock pipeline, with each guidance branch's output replaced inside the transformer."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder("demo"), dtype=torch.float32)
    real, calls = ([], []), iter(range(24))

    def extrapolate(module, args, output):
        step, branch = divmod(next(calls), 2)
        if step % 3 == 0:
            real[branch].append(output[0])
        new, old = real[branch][-1], real[branch][-2:][0]
        return (new + (new - old) * (step % 3) / 3,)

    pipe.transformer.register_forward_hook(extrapolate)
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=12)
    assert psnr(demo.generate(seed=1, speedup=3, **call).images[0], stock(pipe, 1, **call)[0]) > 70


@pytest.mark.parametrize(
    ("scheduler", "settings", "steps"),
    [
        ("DDIMScheduler", dict(steps_offset=1), 12),
        ("PNDMScheduler", dict(steps_offset=1, skip_prk_steps=True), 13),
        ("HeunDiscreteScheduler", dict(steps_offset=1), 23),
        ("DPMSolverMultistepScheduler", dict(steps_offset=1, use_karras_sigmas=True), 12),
        ("DPMSolverSDEScheduler", dict(steps_offset=1), 23),
        ("EulerAncestralDiscreteScheduler", dict(steps_offset=1), 12),
        ("LMSDiscreteScheduler", dict(steps_offset=1), 12),
    ],
)
@pytest.mark.parametrize("image", [None, tiny.GRADIENT], ids=["text", "image"])
def test_steps_are_counted_at_the_sampler(scheduler, settings, steps, image, engine):
    call = dict(prompt="a fox", num_inference_steps=12, image_path=image, strength=image and 0.5)
    metrics = engine("sd", scheduler, **settings).generate(speedup=2, **call).metrics
    assert metrics["denoiser_calls_total"] == steps if image is None else metrics["denoiser_calls_total"] < steps
    assert metrics["denoiser_calls_computed"] == metrics["denoiser_calls_total"] // 2


def test_both_transformers_of_a_pair_run(engine):
    call = tiny.CALLS["wan22"] | dict(num_inference_steps=20, guidance_scale=1)
    with watching(engine("wan22")) as full:
        engine("wan22").generate(**call)
    switch = next(c["timestep"] for c in full if c["timestep"] < 875)
    with watching(engine("wan22")) as calls:
        engine("wan22").generate(speedup=4, **call)
    assert len(calls) == 5
    assert switch in [c["timestep"] for c in calls]


def test_calls_that_begin_midway(engine):
    extra = dict(skip_guidance_layers=[1], skip_layer_guidance_start=0.2, skip_layer_guidance_stop=0.7)
    call = dict(seed=0, diffusers_kwargs=tiny.CALLS["sd3"] | extra | {"num_inference_steps": 16})
    full, fast = engine("sd3").generate(**call), engine("sd3").generate(speedup=2, **call)
    assert fast.metrics["denoiser_calls_computed"] <= full.metrics["denoiser_calls_total"] // 2 + 1
    assert psnr(fast.images[0], full.images[0]) > 30


def test_fresh_noise_is_not_left_in_the_image():
    with Engine.from_pretrained(**CIFAR, device="cpu") as engine:
        full, fast = (engine.generate(seed=0, num_inference_steps=30, speedup=speedup) for speedup in (1, 3))

    def roughness(result):
        return np.abs(np.diff(arrays(result)[0].astype(float), axis=0)).mean()

    assert roughness(fast) < 1.5 * roughness(full)
    assert psnr(fast.images[0], full.images[0]) > 18


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_short_run_says_so_and_runs_in_full(steps, demo):
    call = QUICK | dict(num_inference_steps=steps)
    with pytest.warns(ImpastoWarning, match=f"{steps} steps is too short for 3x, and ran in full"):
        assert same(arrays(demo.generate(speedup=3, **call)), arrays(demo.generate(**call)))


def test_a_cut_that_is_out_of_reach_says_what_it_gave(demo):
    with pytest.warns(ImpastoWarning, match="too short for 10x, and was cut by 3x"):
        demo.generate(speedup=10, **QUICK | dict(num_inference_steps=6))


def test_the_request_overrides_the_engine():
    with Engine.from_pretrained("demo", speedup=3, device="cpu") as engine:
        results = [engine.generate(speedup=s, **QUICK | dict(num_inference_steps=6)) for s in (None, 2, 1)]
    assert [result.metrics["denoiser_calls_computed"] for result in results] == [4, 6, 12]


@pytest.mark.parametrize("bend", [(0, 0), (0.8, 0.8), (-0.8, -0.8), (0.8, -0.8)])
def test_any_count_of_steps_fits_any_length(bend):
    for length in range(1, 30):
        for count in range(1, length + 1):
            steps = spread(count, length, bend)
            assert steps == sorted(set(steps)) and (len(steps), steps[0]) == (count, 0) and steps[-1] < length
