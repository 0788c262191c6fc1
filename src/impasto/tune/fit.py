"""Records the latents of full runs, and fits a plan to them: all runs advance together, and are solved step by step."""

import itertools
import math
import statistics
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch

from impasto.accelerators.attention import ApproximateAttention
from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.forecast import Bend, ComputedStep, Forecast, basis, line_weights, weighted_sum
from impasto.accelerators.forecast.plan import Weights
from impasto.engine.job import Progress, T
from impasto.engine.job_state import JobState, Work
from impasto.engine.pipeline.denoiser_call import pause
from impasto.engine.pipeline.run import Run
from impasto.errors import RequestError
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import Request
from impasto.tune.solve import StepProblem, solve, subsample

_VALUES_PER_RUN = 2**20
_MIN_VALUES_PER_STEP = 1024
_UNEVEN = "the runs differ in their steps, so no one plan fits them; fix the size and length with flags"


@dataclass(frozen=True)
class Trajectory:
    """The latents after each step of one run with no acceleration. A sample of each bounds the memory."""

    request: Request
    latents: dict[tuple[int, int], torch.Tensor]  # subsampled, by (step, stream)
    first_loop: int  # its number of steps
    latent_values: int  # the full size of the largest latent

    @property
    def steps(self) -> int:
        return max(self.latents)[0] + 1


class _Recorder(Forecast):
    depth = 1

    def __init__(self) -> None:
        super().__init__(speedup=1)
        self.latents: dict[tuple[int, int], torch.Tensor] = {}
        self.latent_values = 0

    def after_step(self, step: SchedulerStep, next_latent: torch.Tensor, drew_noise: bool) -> None:
        size = max(_MIN_VALUES_PER_STEP, _VALUES_PER_RUN // max(64, self.loop_lengths[0]))
        self.latents[step.index, step.stream] = subsample(next_latent, size)
        self.latent_values = max(self.latent_values, next_latent.numel())


def _run(model: Model, resolved: ResolvedRequest, request: Request, forecast: Forecast) -> Run:
    """Return a run with the model's attention backend, which the plan's users will have too."""
    attention = ApproximateAttention.from_request(request, model.checkpoint)
    return Run(model, resolved, request, [forecast, attention] if attention else [forecast])


def record(resolved: ResolvedRequest, request: Request, model: Model, job: JobState[Trajectory]) -> Work[Trajectory]:
    """Run a request in full, and return its trajectory."""
    recorder = _Recorder()
    run = _run(model, resolved, request, recorder)
    yield from run.work(lambda step, steps: job.report(Progress(step=step, steps=steps)))
    if not recorder.latents:
        raise RequestError(
            f"{resolved.signature.name} passes no denoiser output to a scheduler's step, so no plan fits it"
        )
    return Trajectory(request, recorder.latents, recorder.loop_lengths[0], recorder.latent_values)


@dataclass(frozen=True)
class Fit:
    """The computed steps and the weights that a fit has found."""

    computed: list[int]
    weights: list[list[Weights | None]]
    closeness: float  # of the last latents to the full runs', in dB; only for ranking fits

    @property
    def has_branches(self) -> bool:
        return any(weights and weights.branches for row in self.weights for weights in row)


class _FittingForecast(Forecast):
    """A forecast that pauses its run at every step, to ask for that step's weights."""

    depth = 3

    def __init__(self, speedup: float, bend: Bend, branches: bool, trajectory: Trajectory) -> None:
        super().__init__(speedup, bend)
        self.uses_cfg_gaps = branches
        self.errors: dict[int, float] = {}
        self._targets = trajectory.latents
        self._last = max(trajectory.latents)

    def after_step(self, step: SchedulerStep, next_latent: torch.Tensor, drew_noise: bool) -> None:
        super().after_step(step, next_latent, drew_noise)
        target = self._target(step)
        self.errors[step.stream] = float((subsample(next_latent, len(target)) - target).square().mean())
        if (step.index, step.stream) == self._last:
            pause(None)  # never resumed: there is no need to decode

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
    resolved: ResolvedRequest,
    trajectories: Sequence[Trajectory],
    speedup: float,
    bend: Bend,
    branches: bool,
    model: Model,
    job: JobState[Fit],
) -> Work[Fit]:
    """Fit weights for one choice of computed steps. With `branches`, they also weigh the CFG gaps."""
    steps = trajectories[0].steps
    forecasts = [_FittingForecast(speedup, bend, branches, trajectory) for trajectory in trajectories]
    rows: list[list[Weights | None]] = [[] for _ in range(steps)]
    with ExitStack() as stack:
        runs = [_run(model, resolved, t.request, f) for t, f in zip(trajectories, forecasts, strict=True)]
        works = [stack.enter_context(closing(run.work())) for run in runs]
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
    return Fit(forecasts[0].computed, rows, closeness if math.isfinite(closeness) else -math.inf)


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
