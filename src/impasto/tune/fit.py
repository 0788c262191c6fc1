"""Fits a plan's weights to the trajectories of full runs.

A group of runs advances in lockstep, and each step is solved as they reach it. A group is at most one batch. When it
has finished, only a small matrix for each run and step is kept, with which the next group solves for all runs so far.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch

from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.forecast import ComputedStep, Forecast, basis, line_weights
from impasto.accelerators.forecast.plan import Plan, Weights
from impasto.accelerators.forecast.planned import PlannedForecast, planned_sum
from impasto.accelerators.registry import AcceleratorRegistry
from impasto.engine.job import Progress, T
from impasto.engine.job_state import JobState, Work
from impasto.engine.pipeline.denoiser_call import DenoiserCall, pause
from impasto.errors import GenerationError, RequestError
from impasto.models.model import Model
from impasto.models.outputs import Media, NotFiniteError
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.tune.solve import Quadratic, StepProblem, solve
from impasto.tune.trajectory import Trajectory, run_with, sample_tracks
from impasto.utils.schema import Schema

_DEPTH = 3
LONG_RUN = 30  # steps. With fewer, each changes too much for a first guess to depart from the plain choice
_VALUES_PER_GROUP = 2**15  # of latents. One run of a large model has more, and gains nothing from a batch
_FIRST_TIMESTEP = 0.4  # how far towards the second computed step the first is evaluated
_UNEVEN = "the runs differ in their steps, so no one plan fits them; fix the size and length with flags"
_DIVERGED_DB = -1000.0

_Position = tuple[int, int, tuple[int, ...]]  # a step, a stream, and the number of CFG gaps of each remembered step


class Fit(Schema):
    """A plan with fitted weights, and how well they did on the runs that they were fitted to."""

    plan: Plan
    scores: list[float]  # each run's mean squared error in what came out, in dB below 1; only for ranking fits

    @property
    def closeness(self) -> float:
        return statistics.fmean(self.scores)


class _FittingForecast(PlannedForecast):
    """A forecast that pauses its run at every step, to ask for that step's weights."""

    def __init__(self, template: Plan, trajectory: Trajectory) -> None:
        super().__init__(template)
        self.depth, self.uses_cfg_gaps = _DEPTH, True
        self._targets = trajectory.latents

    def _reschedule(self, index: int) -> None:
        self._to_compute = {step for step in self._to_compute if step < self._loop_end}
        Forecast._reschedule(self, index)

    def _predict(self, step: SchedulerStep, history: Sequence[ComputedStep]) -> torch.Tensor:
        if (target := self._targets.get((step.index, step.stream))) is None:
            raise RequestError(_UNEVEN)
        tensors = [*basis(step, history), *(gap for past in history for gap in past.cfg_gaps)]
        position = step.index, step.stream, tuple(len(past.cfg_gaps) for past in history)
        return planned_sum(pause((position, StepProblem(step, tensors, line_weights(step, history), target))), tensors)


def fit(
    runs: Sequence[tuple[ResolvedRequest, Trajectory]],
    accelerators: AcceleratorRegistry,
    model: Model,
    job: JobState[Fit],
) -> Work[Fit]:
    """Fit weights for the unfitted plan that every run's request has, under all the techniques that it holds."""
    template, trajectories = runs[0][0].request.cache_plan, [trajectory for _, trajectory in runs]
    assert isinstance(template, Plan)
    if any((each.steps, each.first_loop) != (template.steps, template.first_loop) for each in trajectories):
        raise RequestError(_UNEVEN)
    if template.first_timestep_shift is None:
        shift = timestep_shift(first_timestep(template.computed, trajectories), trajectories)
        template = template.model_copy(update={"first_timestep_shift": shift})
    size = _VALUES_PER_GROUP // max(each.latent_values for each in trajectories)
    size = max(1, min(size, model.checkpoint.options.batching_max_size))
    errors: dict[_Position, list[Quadratic]] = {}
    answers: dict[_Position, list[float]] = {}
    scores: list[float] = []
    for done in range(0, len(runs), size):
        group = runs[done : done + size]
        forecasts = [_FittingForecast(template, trajectory) for _, trajectory in group]
        with ExitStack() as stack:
            works = [
                stack.enter_context(closing(run_with(forecast, resolved, accelerators, model).work()))
                for (resolved, _), forecast in zip(group, forecasts, strict=True)
            ]
            reasons = yield from _until_paused(works, None)
            while positions := {reason[0] for reason in reasons if not isinstance(reason, Media)}:
                position = positions.pop()
                earlier = errors.setdefault(position, [])
                if positions or len(earlier) != done or any(isinstance(reason, Media) for reason in reasons):
                    raise RequestError(_UNEVEN)
                answers[position], measured = solve([problem for _, problem in reasons], earlier)
                earlier += measured
                steps_done = done * template.steps + len(group) * (position[0] + 1)
                job.report(Progress(step=steps_done, steps=len(runs) * template.steps))
                reasons = yield from _until_paused(works, answers[position])
        scores += [_score(media, trajectory) for media, (_, trajectory) in zip(reasons, group, strict=True)]
    plan = template.model_copy(update={"computed": forecasts[0].computed, "weights": _rows(answers, template.steps)})
    return Fit(plan=plan, scores=scores)


def first_timestep(computed: Sequence[int], trajectories: Sequence[Trajectory]) -> int:
    """Return the step whose timestep the denoiser should get at step 0, for want of a search.

    The latent hardly changes over the first steps, unless fresh noise is added. So the first call can be made as if
    a little before the middle of the steps that it stands for. In a short run, only a search may choose that.
    """
    first = trajectories[0]
    span = [*computed, first.steps][1]
    return 0 if first.is_stochastic or first.steps < LONG_RUN else math.floor(_FIRST_TIMESTEP * span)


def timestep_shift(step: int, trajectories: Sequence[Trajectory]) -> float:
    """Return the shift that gives step 0 the timestep of a later step of the same loop and denoiser."""
    step = min(step, [*trajectories[0].starts, trajectories[0].steps][1] - 1)
    shifts = [each.timesteps[step] - each.timesteps[0] if step < len(each.timesteps) else 0 for each in trajectories]
    return statistics.median_low(shifts)  # a schedule may depend on the size


def _score(media: Media, trajectory: Trajectory) -> float:
    tracks = sample_tracks(media)
    if tracks.keys() != trajectory.tracks.keys():
        return _DIVERGED_DB
    errors = [float((track - trajectory.tracks[key]).square().mean()) for key, track in tracks.items()]
    return statistics.fmean(-10 * math.log10(max(error, 1e-12)) for error in errors)


def _rows(answers: dict[_Position, list[float]], steps: int) -> list[list[Weights | None]]:
    rows: list[list[Weights | None]] = [[] for _ in range(steps)]
    for (index, stream, gaps), answer in answers.items():
        values, sizes = iter(answer), (len(gaps), len(gaps) + 1, *gaps)
        outputs, latents, *branches = (list(itertools.islice(values, size)) for size in sizes)
        means = list(values)
        rows[index] += [None] * (stream + 1 - len(rows[index]))
        rows[index][stream] = Weights(outputs=outputs, latents=latents, branches=branches * any(gaps), means=means)
    return rows


def _until_paused(works: Sequence[Generator[object, object, Media]], answer: object) -> Work[list[Any]]:
    """Pass the runs' denoiser calls on to the engine, until each run asks for weights or has returned its media."""
    reasons = [_resume(work.send, answer) for work in works]
    while waiting := [number for number, reason in enumerate(reasons) if isinstance(reason, DenoiserCall)]:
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
    except StopIteration as stop:
        return stop.value
    except GenerationError as error:
        if not isinstance(error.__cause__, NotFiniteError):
            raise
        return Media()  # these steps are a bad choice, and the search goes on
