"""Recording full runs, fitting a plan's weights to them, and choosing its steps."""

import functools
import gc
import itertools
import json
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

from impasto import Engine, ImpastoWarning, Plan, RequestError
from impasto.accelerators.base import DenoiserInput
from impasto.accelerators.forecast.timestep import timestep_of, with_timestep_shift
from impasto.engine.pipeline.run import Run
from impasto.tune.fit import Fit, fit
from impasto.tune.placement import best_fit, first_guess
from impasto.tune.trajectory import Trajectory, record

import tiny
from helpers import PROMPT, STANDARD_CALL, arrays, psnr, stock

PROMPTS = (Path(__file__).parents[2] / "examples/prompts.txt").read_text().splitlines()


class Runs:
    """The full runs of some requests, recorded and passed through their stored form."""

    def __init__(self, engine, *rows, **values):
        self.engine, self.accelerators = engine, engine.processor.accelerators
        admitted = [engine.processor.admit(dict(seed=0, speedup=1) | values | row) for row in rows or [{}]]
        self.requests = [replace(each, request=output) for each in admitted for output in each.request.outputs()]
        jobs = [engine.submit_work(functools.partial(record, each, self.accelerators)) for each in self.requests]
        self.trajectories = [Trajectory.from_bytes(job.result().to_bytes()) for job in jobs]
        self.steps = self.trajectories[0].steps

    def template(self, computed, **techniques):
        computed = first_guess(computed, self.trajectories) if isinstance(computed, int) else computed
        target, first_loop = self.engine.processor.target(self.requests[0]), self.trajectories[0].first_loop
        return Plan(fitted_for=target, steps=self.steps, first_loop=first_loop, computed=computed, **techniques)

    def fit(self, computed, **techniques):
        return self.fit_template(self.template(computed, **techniques))

    def fit_template(self, template):
        planned = [replace(each, request=each.request.but(cache_plan=template, speedup=None)) for each in self.requests]
        work = functools.partial(fit, list(zip(planned, self.trajectories, strict=True)), self.accelerators)
        return Fit.model_validate_json(self.engine.submit_work(work).result().model_dump_json())

    @functools.cached_property
    def full_outputs(self):
        return [arrays(self.engine.generate(**each.request.given())) for each in self.requests]

    def closeness(self, plan):
        """Return what a fit's closeness should be, from ordinary requests."""
        scores = []
        for each, full in zip(self.requests, self.full_outputs, strict=True):
            result = self.engine.generate(**each.request.given() | dict(speedup=None, cache_plan=plan))
            assert not [warning for warning in result.warnings if "unfitted" in warning]
            scores += [min(120, psnr(ours, theirs, peak=1)) for ours, theirs in zip(arrays(result), full, strict=True)]
        return np.mean(scores)


@pytest.mark.parametrize(
    ("family", "scheduler", "settings"),
    [
        ("flux", None, {}),  # one call a step
        ("sd3", None, {}),  # batched CFG
        ("wan22-i2v", None, {}),  # two calls, two transformers, a multistep sampler, more channels in than out
        ("ltx2", None, {}),  # three calls, tuple outputs, two schedulers, rescaled CFG
        ("stableaudio-sde", None, {}),  # Brownian noise
        ("ddpm-variance", None, {}),  # a UNet, fresh noise, clipping, a learned variance
        ("flux", "FlowMatchEulerDiscreteScheduler", dict(stochastic_sampling=True)),
        ("sd", "HeunDiscreteScheduler", dict(steps_offset=1)),
        ("sd", "PNDMScheduler", dict(steps_offset=1)),
        ("sd", "DPMSolverMultistepScheduler", dict(steps_offset=1)),  # a setting of -inf, which JSON lacks
    ],
)
def test_a_plan_replays_what_was_fitted(family, scheduler, settings, engine, tmp_path):
    """On the run that it was fitted to, a saved plan ends where the fit did, and closer than the unfitted rule."""
    model = engine(family, scheduler, **settings) if scheduler else engine(family)
    call = tiny.CALLS[family] | {"num_inference_steps": 12}
    outputs = dict(prompt=[call.pop("prompt"), "two boats"]) if "prompt" in call else dict(num_outputs_per_prompt=2)
    runs = Runs(model, diffusers_kwargs=call, **outputs)
    fit = runs.fit(runs.steps // 3)
    fit.plan.save(tmp_path / "plan.json")

    assert len(fit.plan.computed) == runs.steps // 3
    assert runs.closeness(tmp_path / "plan.json") == pytest.approx(fit.closeness, abs=0.05)
    assert fit.closeness > runs.closeness(runs.template(fit.plan.computed))


@pytest.mark.parametrize(
    ("family", "guidance", "gaps"),
    [("flux", {}, 0), ("wan21", dict(guidance_scale=4), 1), ("sd3", dict(guidance_scale=4), 1), ("ltx2", {}, 2)],
)
def test_each_cfg_branch_but_the_last_is_weighted(family, guidance, gaps, engine):
    call = tiny.CALLS[family] | guidance | {"num_inference_steps": 6}
    runs = Runs(engine(family), prompt=[call.pop("prompt"), "two boats"], diffusers_kwargs=call)
    for weights in runs.fit([0, 3]).plan.weights[3]:
        assert [np.count_nonzero(own) for own in weights.branches] == ([gaps] * 2 if gaps else [])


def test_weights_for_branches_are_ignored_when_cfg_is_off(demo):
    runs = Runs(demo, prompt=PROMPTS[:2], num_inference_steps=8)
    plan = runs.fit(4).plan
    with pytest.warns(ImpastoWarning):
        guided, unguided = (
            demo.generate(prompt=PROMPT, num_inference_steps=8, cache_plan=plan, true_cfg_scale=scale)
            for scale in (3, 1)
        )
    assert not guided.warnings
    assert sum("went on unfitted" in warning for warning in unguided.warnings) == 1


def test_a_plan_is_the_sum_that_its_file_states(demo, folder, tmp_path):
    """The oracle: the stock pipeline, with the documented sum put into its scheduler."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder("demo"), dtype=torch.float32)
    runs, plan = Runs(demo, prompt=PROMPTS[:2], num_inference_steps=8), tmp_path / "plan.json"
    runs.fit([0, 3, 5, 7], first_timestep_shift=-0.05).plan.save(plan)
    data, answers, history, step = json.loads(plan.read_text()), [], [], pipe.scheduler.step
    pipe.transformer.register_forward_hook(lambda module, args, output: answers.append(output[0]))

    def shifted(module, args, kwargs):
        shift = data["first_timestep_shift"] if len(answers) < 2 else 0
        return args, kwargs | {"timestep": kwargs["timestep"] + shift}

    def planned(output, timestep, latent, **more):
        index = len(answers) // 2 - 1
        if index in data["computed"]:
            history.insert(0, (output, latent, answers[-2] - output))
        (weights,) = data["weights"][index]
        total = weights["latents"][0] * latent
        terms = zip(weights["outputs"], weights["latents"][1:], weights["branches"], history, strict=False)
        for a, b, (c,), then in terms:
            total += a * then[0] + b * then[1] + c * then[2]
        outputs, latents, gaps = zip(*history[:3], strict=True)
        for weight, tensor in zip(weights["means"], [*outputs, latent, *latents, *gaps], strict=True):
            total += weight * tensor.mean(1, keepdim=True)
        return step(total, timestep, latent, **more)

    assert data["first_timestep_shift"] < 0
    pipe.transformer.register_forward_pre_hook(shifted, with_kwargs=True)
    pipe.scheduler.step = planned
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=8)
    assert psnr(demo.generate(seed=1, cache_plan=plan, **call).images[0], stock(pipe, 1, **call)[0]) > 65


@pytest.fixture(scope="module")
def demo_runs(demo):
    return Runs(demo, prompt=PROMPTS[:4], num_inference_steps=12)


def test_a_fit_is_made_under_the_plans_other_techniques(demo_runs):
    fit = demo_runs.fit(4, accelerators={"cfg_truncation": {"after": 0.2}})
    assert demo_runs.closeness(fit.plan) == pytest.approx(fit.closeness, abs=0.05)
    assert abs(demo_runs.closeness(fit.plan.model_copy(update={"accelerators": {}})) - fit.closeness) > 0.5


def test_runs_that_are_fitted_one_at_a_time_all_count(demo_runs, monkeypatch):
    together = demo_runs.fit(4)
    monkeypatch.setattr("impasto.tune.fit._VALUES_PER_GROUP", 1)
    assert demo_runs.closeness(demo_runs.fit(4).plan) == pytest.approx(together.closeness, abs=0.5)


def test_runs_may_differ_in_size_but_not_in_steps(engine):
    call = tiny.CALLS["flux"] | dict(num_inference_steps=8)
    runs = Runs(engine("flux"), {}, dict(height=64, width=48), **call)
    fit = runs.fit(3)
    with pytest.warns(ImpastoWarning, match="fitted for"):
        assert runs.closeness(fit.plan) == pytest.approx(fit.closeness, abs=0.05)
    with pytest.raises(RequestError, match="differ in their steps"):
        Runs(engine("flux"), {}, dict(num_inference_steps=6), **call).fit(3)


def test_a_step_that_must_be_computed_is_in_the_first_guess_and_in_any_fit(engine):
    runs = Runs(engine("wan22"), **tiny.CALLS["wan22"] | dict(num_inference_steps=20, height=32, width=32))
    assert first_guess(2, runs.trajectories) == [0, 7]  # the second transformer takes over there
    noisy = [replace(each, is_stochastic=True) for each in runs.trajectories]
    assert first_guess(4, noisy) == [0, 7, 10, 15]
    assert runs.fit([0, 5, 10, 15]).plan.computed == [0, 5, 7, 14]


def test_one_batch_of_runs_is_alive_at_a_time_and_no_call_is_repeated(folder, monkeypatch):
    alive, most, work = set(), [], Run.work

    def counted(run, *args):
        alive.add(run)
        most.append(len(alive))
        try:
            return (yield from work(run, *args))
        finally:
            alive.remove(run)
            calls.append(len(rows))

    with Engine.from_pretrained(folder("flux"), device="cpu", batching_max_size=1) as engine:
        runs = Runs(engine, **tiny.CALLS["flux"] | dict(prompt=list("abcde"), num_inference_steps=6))
        rows, calls = [], []
        engine._model.pipeline.transformer.register_forward_hook(lambda module, args, output: rows.append(output))
        monkeypatch.setattr(Run, "work", counted)
        runs.fit(3)
    assert (most, calls) == ([1] * 5, [3, 6, 9, 12, 15])


@pytest.mark.gpu
def test_device_memory_does_not_grow_with_the_runs(device, folder):
    def peak(count):
        runs = Runs(engine, **tiny.CALLS["flux"] | dict(prompt=list("abcdef")[:count], num_inference_steps=6))
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        runs.fit(3)
        return torch.cuda.max_memory_allocated() - before

    with Engine.from_pretrained(folder("flux"), device=device, batching_max_size=1) as engine:
        one = peak(1)
        assert 0 < peak(6) < 1.05 * one


def test_a_trajectory_does_not_grow_with_the_latent(engine, monkeypatch):
    monkeypatch.setattr("impasto.tune.trajectory._VALUES_PER_RUN", 1)
    monkeypatch.setattr("impasto.tune.trajectory._VALUES_PER_TRACK", 4096)
    call = tiny.CALLS["wan21"] | dict(num_frames=5, guidance_scale=1, num_inference_steps=6)
    runs = Runs(engine("wan21"), dict(height=128, width=128), dict(height=96, width=96), **call)
    assert [each.latent_values for each in runs.trajectories] == [2048, 1152]
    assert len({len(each.to_bytes()) for each in runs.trajectories}) == 1
    with pytest.warns(ImpastoWarning, match="fitted for"):
        assert runs.closeness(runs.fit([0, 3]).plan) > runs.closeness(runs.template([0, 3]))
    with pytest.raises(ValueError, match="not a trajectory"):
        Trajectory.from_bytes(runs.trajectories[0].to_bytes()[:-1])


def jumping_trajectory(changes, steps=30):
    """Return an Euler run whose output is constant, except that it changes to an unrelated one at some steps."""
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(256, generator=generator)
    found = Trajectory(origins={(0, 0): latent}, starts=[0], first_loop=steps, timesteps=[*range(steps, 0, -1)])
    for step in range(steps):
        if step == 0 or step in changes:
            output = torch.randn(256, generator=generator)
        latent = latent + output / steps
        found.latents[step, 0], found.outputs[step, 0] = latent, output
    return found


@pytest.mark.parametrize("changes", [(3, 4, 17), (9,), (2, 11, 12, 13, 19)])
def test_the_first_guess_computes_the_steps_at_which_the_output_changes(changes):
    assert first_guess(len(changes) + 1, [jumping_trajectory(changes)]) == [0, *changes]


def test_the_first_guess_for_a_short_run_is_even():
    assert first_guess(4, [jumping_trajectory((1, 2, 3), steps=8)]) == [0, 2, 4, 6]


def test_the_search_keeps_only_a_clear_gain_and_stops_with_its_allowance(demo_runs):
    def search(scores, allowance):
        tried = []

        def fit(plan):
            tried.append(plan)
            return Fit(plan=plan, scores=scores(len(tried))) if len(tried) <= allowance else None

        return best_fit(demo_runs.template(3), 3, demo_runs.trajectories, fit).plan, tried

    best, tried = search(lambda number: [number, number + 1], allowance=3)
    assert (len(tried), best, tried[0]) == (4, tried[2], demo_runs.template(3))
    best, tried = search(lambda number: [0, 0] if number == 1 else [3, -2], allowance=99)
    assert best == tried[0] and all(a != b for a, b in itertools.combinations(tried, 2))


class TakesTimesteps(torch.nn.Module):
    def forward(self, sample, timestep, timestep_cond=None, audio_timestep=None): ...


@pytest.mark.parametrize(
    ("given", "shift", "expected"),
    [
        (981, -80.0, 901),
        (torch.tensor(981), -80.0, torch.tensor(901)),
        (torch.tensor([[0.0, 1.0, 1.0]]), -0.25, torch.tensor([[0.0, 0.75, 0.75]])),  # an input image's tokens
        (torch.zeros(2, dtype=torch.bfloat16), 0.25, torch.full((2,), 0.25, dtype=torch.bfloat16)),  # counts up
    ],
)
def test_shifting_a_timestep(given, shift, expected):
    kwargs = dict(timestep_cond=given, audio_timestep=given)
    call = with_timestep_shift(DenoiserInput(TakesTimesteps(), "unet", (given, given), kwargs, 1, 0, 0, None), shift)
    wanted = (given, expected), dict(timestep_cond=given, audio_timestep=expected)
    torch.testing.assert_close((call.args, call.kwargs), wanted)
    assert timestep_of(call) == torch.as_tensor(expected).max()


def test_a_plan_with_too_few_weights_for_the_means_is_refused(demo_runs):
    data = demo_runs.fit(2).plan.model_dump()
    data["weights"][3][0]["means"].pop()
    with pytest.raises(RequestError, match="means must be empty, or have a weight for each"):
        Plan.load(data)
