"""Fits a plan's weights to the trajectories of full runs: all runs advance together, and are solved step by step."""

import itertools
import math
import statistics
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch

from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.forecast import ComputedStep, Forecast, basis, line_weights, weighted_sum
from impasto.accelerators.forecast.plan import Plan, Weights
from impasto.accelerators.registry import AcceleratorRegistry
from impasto.engine.job import Progress, T
from impasto.engine.job_state import JobState, Work
from impasto.engine.pipeline.denoiser_call import pause
from impasto.errors import RequestError
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.tune.solve import StepProblem, solve
from impasto.tune.trajectory import Trajectory, record, run_with, subsample
from impasto.utils.schema import Schema

__all__ = ["Fit", "Trajectory", "fit", "record"]

_UNEVEN = "the runs differ in their steps, so no one plan fits them; fix the size and length with flags"
_DIVERGED_DB = -1000.0


class Fit(Schema):
    """A plan with fitted weights, and how well they did on the runs that they were fitted to."""

    plan: Plan
    closeness: float  # of the last latents to the full runs', in dB; only for ranking fits


class _FittingForecast(Forecast):
    """A forecast that pauses its run at every step, to ask for that step's weights."""

    depth = 3
    uses_cfg_gaps = True

    def __init__(self, template: Plan, trajectory: Trajectory) -> None:
        super().__init__(template.steps / len(template.computed))
        self._template = template
        self.errors: dict[int, float] = {}
        self._targets = trajectory.latents
        self._last = max(trajectory.latents)

    def after_step(self, step: SchedulerStep, next_latent: torch.Tensor, drew_noise: bool) -> None:
        super().after_step(step, next_latent, drew_noise)
        target = self._target(step)
        self.errors[step.stream] = float((subsample(next_latent, len(target)) - target).square().mean())
        if (step.index, step.stream) == self._last:
            pause(None)  # never resumed: there is no need to decode

    def _schedule(self, first_step: int, length: int) -> None:
        self._loop_end = first_step + length
        self._to_compute = {step for step in self._template.computed if step < self._loop_end}

    def _predict(self, step: SchedulerStep, history: Sequence[ComputedStep]) -> torch.Tensor:
        vectors = [*basis(step, history), *(gap for past in history for gap in past.cfg_gaps)]
        start = line_weights(step, history) + [0.0] * (len(vectors) - len(history))
        gaps = tuple(len(past.cfg_gaps) for past in history)
        return weighted_sum(pause(StepProblem(step, vectors, start, self._target(step), gaps)), vectors)

    def _target(self, step: SchedulerStep) -> torch.Tensor:
        if (step.index, step.stream) not in self._targets:
            raise RequestError(_UNEVEN)
        return self._targets[step.index, step.stream]


def fit(
    runs: Sequence[tuple[ResolvedRequest, Trajectory]],
    accelerators: AcceleratorRegistry,
    model: Model,
    job: JobState[Fit],
) -> Work[Fit]:
    """Fit weights for the unfitted plan that every run's request has, under all the techniques that it holds."""
    template = runs[0][0].request.cache_plan
    assert isinstance(template, Plan)
    steps = template.steps
    if any((each.steps, each.first_loop) != (steps, template.first_loop) for _, each in runs):
        raise RequestError(_UNEVEN)
    forecasts = [_FittingForecast(template, trajectory) for _, trajectory in runs]
    rows: list[list[Weights | None]] = [[] for _ in range(steps)]
    with ExitStack() as stack:
        started = [run_with(f, resolved, accelerators, model) for (resolved, _), f in zip(runs, forecasts, strict=True)]
        works = [stack.enter_context(closing(run.work())) for run in started]
        answer = None
        while True:
            paused = yield from _until_paused(works, answer)
            positions = {(p.step.index, p.step.stream, p.gaps) if p else None for p in paused}
            if len(positions) > 1:
                raise RequestError(_UNEVEN)
            if (position := positions.pop()) is None:
                break
            index, stream, gaps = position
            answer = solve([problem for problem in paused if problem])
            rows[index] += [None] * (stream + 1 - len(rows[index]))
            rows[index][stream] = _weights(answer, gaps)
            job.report(Progress(step=index + 1, steps=steps))
    closeness = statistics.fmean(-10 * math.log10(error + 1e-12) for f in forecasts for error in f.errors.values())
    plan = template.model_copy(update={"computed": forecasts[0].computed, "weights": rows})
    return Fit(plan=plan, closeness=closeness if math.isfinite(closeness) else _DIVERGED_DB)


def _weights(answer: list[float], gaps: Sequence[int]) -> Weights:
    values = iter(answer)
    outputs, latents, *branches = (list(itertools.islice(values, size)) for size in (len(gaps), len(gaps) + 1, *gaps))
    return Weights(outputs=outputs, latents=latents, branches=branches if any(gaps) else [])


def _until_paused(works: Sequence[Generator[object, object, object]], answer: object) -> Work[list[StepProblem | None]]:
    """Pass the runs' denoiser calls on to the engine, until each run asks for weights or has finished."""
    reasons = [_resume(work.send, answer) for work in works]
    while waiting := [number for number, reason in enumerate(reasons) if not isinstance(reason, StepProblem | None)]:
        first, *others = waiting
        # As speculative calls, the other runs' calls share the first's batch wherever that is safe and faster.
        reasons[first].speculative = [*reasons[first].speculative, *(reasons[number] for number in others)]
        try:
            output = yield reasons[first]
        except Exception as error:
            reasons[first] = _resume(works[first].throw, error)
        else:
            reasons[first] = _resume(works[first].send, output)
        for number in others:
            if (output := reasons[number].output) is not None:
                reasons[number] = _resume(works[number].send, output)
    return reasons


def _resume(how: Callable[[T], object], value: T) -> Any:
    try:
        return how(value)
    except StopIteration:
        return None
