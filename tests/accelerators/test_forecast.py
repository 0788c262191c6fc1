"""`speedup`: forecasting with no fitting."""

import diffusers
import numpy as np
import pytest
import torch
from forecasting import forecast_in

from impasto import Engine, ImpastoWarning
from impasto.accelerators.forecast.forecast import spread
from impasto.accelerators.forecast.speedup import spread_from_ends

import tiny
from helpers import CIFAR, PROMPT, QUICK, STANDARD_CALL, arrays, psnr, same, stock, stock_pipeline, watching
from loading import own_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")
CALL = STANDARD_CALL | dict(prompt=PROMPT)


@pytest.mark.parametrize("family", tiny.ALL_CALLS)
@pytest.mark.long
def test_every_family_makes_half_of_its_calls(family, engine):
    call = dict(seed=0, diffusers_kwargs=tiny.call_of(family, steps=16))
    with watching(engine(family)) as full_calls:
        full = engine(family).generate(**call)
    with watching(engine(family)) as calls:
        fast = engine(family).generate(speedup=2, **call)
    prefills = family == "glm-edit"
    assert 2 * (len(calls) - prefills) == len(full_calls) - prefills
    assert (fast.metrics["denoiser_calls_computed"], fast.metrics["denoiser_calls_total"]) == (
        len(calls),
        len(full_calls),
    )
    assert [a.shape for a in arrays(fast)] == [a.shape for a in arrays(full)]
    assert not fast.warnings


def test_it_is_a_damped_line_through_the_last_two_computed_outputs(demo, folder):
    pipe = own_pipeline(folder("demo"))
    shares = forecast_in(pipe, [0, 2, 4, 7, 10, 13, 16, 18], CALL["true_cfg_scale"])
    call = CALL | dict(num_inference_steps=20)
    result = demo.generate(seed=1, speedup=2.5, **call)
    assert psnr(result.images[0], stock(pipe, 1, **call)[0]) > 70
    assert min(shares) < 0.9 and max(shares) == 1 and not result.warnings


@pytest.mark.parametrize(
    ("scheduler", "steps", "gains"),
    [("euler", 20, {5: 0, 3: 0, 2: 2, 1.5: 2}), ("euler", 8, {1.5: 0}), ("uni_pc", 20, {5: 0, 2.5: 1})],
)
def test_it_never_loses_to_fewer_steps(scheduler, steps, gains, demo, folder):
    """`gains` has the least gain in mean PSNR for each speedup."""
    pipe = own_pipeline(folder("demo"))
    if scheduler == "uni_pc":
        flow = dict(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=pipe.scheduler.config.shift)
        pipe.scheduler = diffusers.UniPCMultistepScheduler(**flow)
    prompts = [PROMPT, "a small blue square on grass", "a large white cross on water", "a small pink circle on stone"]
    call = STANDARD_CALL | dict(prompt=prompts)

    def stock_images(steps):
        batch = dict(generator=[torch.Generator().manual_seed(seed) for seed in range(4)], negative_prompt=[""] * 4)
        return pipe(**call | batch | dict(num_inference_steps=steps)).images

    def fidelity(images):
        return np.mean(list(map(psnr, images, full)))

    full = stock_images(steps)
    for speedup, gain in gains.items():
        result = demo.generate(seed=0, speedup=speedup, scheduler=scheduler, **call | dict(num_inference_steps=steps))
        count = int(steps / speedup)
        assert result.metrics["denoiser_calls_computed"] == 2 * count * len(prompts)
        rounding = 0.05  # of batches
        assert fidelity(result.images) > fidelity(stock_images(count)) + gain - rounding, speedup


def test_with_few_computed_steps_it_is_fewer_steps_and_says_so(demo, folder):
    heard = []
    with pytest.warns(ImpastoWarning, match="ran as 4 steps in place of 20"):
        result = demo.submit(seed=1, speedup=5, listener=heard.append, **CALL | dict(num_inference_steps=20)).result()
    assert same(arrays(result), stock(stock_pipeline(folder("demo")), 1, **CALL | dict(num_inference_steps=4)))
    assert (result.metrics["denoiser_calls_total"], result.metrics["steps_skipped"]) == (8, [[]])
    assert (heard[-1].step, heard[-1].steps, len(result.warnings)) == (4, 4, 1)
    (record,) = result.requests
    assert (record.num_inference_steps, record.speedup) == (20, 5)
    assert same(arrays(demo.generate(**record.given())), arrays(result))


def test_with_its_own_sigmas_it_equals_a_run_with_fewer_of_them(demo, folder):
    sigmas = np.linspace(1, 0.2, 12).tolist()
    call = {key: value for key, value in CALL.items() if key != "num_inference_steps"}
    result = demo.generate(seed=1, speedup=3, diffusers_kwargs=dict(sigmas=sigmas), **call)
    assert psnr(result.images[0], stock(stock_pipeline(folder("demo")), 1, sigmas=sigmas[::3], **call)[0]) > 70
    assert not result.warnings


@pytest.mark.parametrize(
    ("more", "fewer"),
    [
        ({}, 5),
        (dict(num_inference_steps=50, speedup=7), 7),
        (dict(num_inference_steps=50, speedup=6), None),
        (dict(num_inference_steps=15, speedup=1.5), 10),
        (dict(num_inference_steps=16, speedup=1.5), None),
        (dict(scheduler="dpmpp_2m"), 5),
        (dict(scheduler="lcm"), 5),
        (dict(scheduler="heun", speedup=2), 10),
        (dict(scheduler="ddpm"), None),
        (dict(scheduler="euler_ancestral"), None),
        (dict(scheduler="dpmpp_2m_sde"), None),
        (dict(image_path=tiny.GRADIENT, strength=0.6, speedup=2), 10),
        (dict(image_path=tiny.GRADIENT, strength=0.6, speedup=3), None),  # 4 of 7 steps would start with less noise
        (dict(image_path=tiny.GRADIENT, strength=0.2), None),  # it runs in full
    ],
    ids=lambda value: str({k: v for k, v in value.items() if k != "image_path"}) if isinstance(value, dict) else None,
)
def test_which_requests_become_fewer_steps(more, fewer, engine):
    request = dict(prompt="a fox", num_inference_steps=20, speedup=4) | more
    resolved = engine("sd").processor.admit(request)
    assert resolved.arguments["num_inference_steps"] == (fewer or request["num_inference_steps"])
    assert len(resolved.warnings) == bool(fewer)


@pytest.mark.parametrize(
    ("family", "more"),
    [("flux", dict(cache_backend="cache_dit")), ("sdxl", dict(diffusers_kwargs=dict(denoising_end=0.5)))],
)
def test_a_setting_that_refers_to_the_steps_keeps_them(family, more, engine):
    resolved = engine(family).processor.admit(dict(prompt="a fox", num_inference_steps=20, speedup=4) | more)
    assert resolved.arguments["num_inference_steps"] == 20


@pytest.mark.parametrize(
    ("scheduler", "settings", "steps"),
    [
        ("DDIMScheduler", dict(steps_offset=1), 18),
        ("PNDMScheduler", dict(steps_offset=1, skip_prk_steps=True), 19),
        ("HeunDiscreteScheduler", dict(steps_offset=1), 35),
        ("DPMSolverMultistepScheduler", dict(steps_offset=1, use_karras_sigmas=True), 18),
        ("DPMSolverSDEScheduler", dict(steps_offset=1), 35),
        ("EulerAncestralDiscreteScheduler", dict(steps_offset=1), 18),
        ("LMSDiscreteScheduler", dict(steps_offset=1), 18),
    ],
)
@pytest.mark.parametrize("image", [None, tiny.GRADIENT], ids=["text", "image"])
def test_steps_are_counted_at_the_sampler(scheduler, settings, steps, image, engine):
    call = dict(prompt="a fox", num_inference_steps=18, image_path=image, strength=image and 0.6)
    model = engine("sd", scheduler, **settings)
    metrics = model.generate(speedup=2, **call).metrics
    if image is None and steps == 35:  # it runs as 9 steps
        assert metrics["denoiser_calls_computed"] == metrics["denoiser_calls_total"] == steps // 2
        return
    assert metrics["denoiser_calls_total"] == steps if image is None else metrics["denoiser_calls_total"] < steps
    assert metrics["denoiser_calls_computed"] == metrics["denoiser_calls_total"] // 2


def test_both_transformers_of_a_pair_run(engine):
    call = tiny.CALLS["wan22"] | dict(num_inference_steps=20, guidance_scale=1)
    with watching(engine("wan22")) as full:
        engine("wan22").generate(**call)
    switch = next(c["timestep"] for c in full if c["timestep"] < 875)
    with watching(engine("wan22")) as calls:
        engine("wan22").generate(speedup=2.5, **call)
    assert len(calls) == 8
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


def test_the_longer_gaps_are_in_the_middle():
    for length in range(1, 30):
        for count in range(1, length + 1):
            gaps = np.diff([*spread_from_ends(count, length), length])
            assert (len(gaps), gaps.sum()) == (count, length) and 1 <= gaps.min() >= gaps.max() - 1
            longer = np.flatnonzero(gaps > gaps.min())
            assert not len(longer) or (
                np.ptp(longer) + 1 == len(longer) and count - 1 <= longer[0] + longer[-1] <= count
            )


def test_the_users_own_code_sees_the_steps_that_were_asked_for(demo, tmp_path):
    seen, call = [], CALL | dict(num_inference_steps=12, speedup=4)
    callback = lambda pipe, step, timestep, values: seen.append(step) or values  # noqa: E731
    demo.generate(**call, diffusers_kwargs=dict(callback_on_step_end=callback))
    assert seen == [*range(12)]

    (file := tmp_path / "mine.py").write_text(
        "from impasto.accelerators import Accelerator\nclass Mine(Accelerator):\n    name = 'mine'\n"
        "    def warnings(self, steps): return [f'{steps} steps']\n"
    )
    with Engine.from_pretrained("demo", device="cpu", accelerator_path=file) as model:
        assert model.generate(**call, accelerators={"mine": {}}).warnings == ["12 steps"]
        assert model.processor.admit(call).runs_fewer_steps
