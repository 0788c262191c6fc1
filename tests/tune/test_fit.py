"""Recording full runs, fitting a plan's weights to them, and choosing its steps."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

from impasto import ImpastoWarning, Plan
from impasto.engine.pipeline.scheduler_call import SchedulerCall
from impasto.tune.fit import Fit, fit
from impasto.tune.placement import first_guess
from impasto.tune.trajectory import Trajectory, record

import tiny
from helpers import PROMPT, STANDARD_CALL, psnr, stock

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


def last_latents(engine, **request):
    """Return the last latents from each scheduler of a run."""
    last, run = {}, SchedulerCall.run

    def remembering(call, *args):
        result = run(call, *args)
        last[id(call.scheduler)] = result[0]
        return result

    with mock.patch.object(SchedulerCall, "run", remembering):
        assert not engine.generate(**request).warnings
    return last.values()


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

    def closeness(**cache):
        errors = []
        for resolved in runs.requests:
            request = resolved.request.given() | {"speedup": None}
            pairs = zip(last_latents(model, **request | cache), last_latents(model, **request), strict=True)
            errors += [psnr(ours, full, peak=1) for ours, full in pairs]
        return np.mean(errors)

    assert len(fit.plan.computed) == runs.steps // 3
    assert closeness(cache_plan=tmp_path / "plan.json") == pytest.approx(fit.closeness, abs=0.01)
    assert fit.closeness > closeness(speedup=3)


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
    runs.fit(4).plan.save(plan)
    data, answers, history, step = json.loads(plan.read_text()), [], [], pipe.scheduler.step
    pipe.transformer.register_forward_hook(lambda module, args, output: answers.append(output[0]))

    def planned(output, timestep, latent, **more):
        index = len(answers) // 2 - 1
        if index in data["computed"]:
            history.insert(0, (output, latent, answers[-2] - output))
        (weights,) = data["weights"][index]
        total = weights["latents"][0] * latent
        terms = zip(weights["outputs"], weights["latents"][1:], weights["branches"], history, strict=False)
        for a, b, (c,), then in terms:
            total += a * then[0] + b * then[1] + c * then[2]
        return step(total, timestep, latent, **more)

    pipe.scheduler.step = planned
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=8)
    assert psnr(demo.generate(seed=1, cache_plan=plan, **call).images[0], stock(pipe, 1, **call)[0]) > 65
