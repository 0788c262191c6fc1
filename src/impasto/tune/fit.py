"""Fitting a plan in closed loop: all runs advance together, and each step's weights are solved as it is reached."""

import itertools
import math
import statistics
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch

from impasto.accelerators.forecast.forecast import Forecast, Point, Step, basis, line_weights, weighted_sum
from impasto.accelerators.forecast.plan import Weights
from impasto.accelerators.forecast.schedule import Bend
from impasto.engine.job import Job, Progress, Work
from impasto.engine.metrics import RunMetrics
from impasto.engine.pipeline.denoiser_call import wait_for
from impasto.engine.pipeline.run import Run
from impasto.errors import RequestError
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.tune.solve import Probe, solve
from impasto.tune.trajectory import Trajectory, sketch

_UNEVEN = "the runs differ in their steps, so no one plan fits them; fix the size and length with flags"


@dataclass(frozen=True)
class Fit:
    computed: list[int]
    weights: list[list[Weights | None]]
    closeness: float  # of the last latents to the full runs', in dB; only for ranking fits

    @property
    def has_branches(self) -> bool:
        return any(weights and weights.branches for row in self.weights for weights in row)


class _Fitting(Forecast):
    depth = 3

    def __init__(self, speedup: float, bend: Bend, branches: bool, trajectory: Trajectory) -> None:
        super().__init__(speedup, bend)
        self.reads_branches = branches
        self.errors: dict[int, float] = {}
        self._targets = trajectory.latents
        self._last = max(trajectory.latents)

    def observe(self, step: Step, next_latent: torch.Tensor) -> None:
        target = self._target(step)
        self.errors[step.stream] = float((sketch(next_latent, len(target)) - target).square().mean())
        if (step.index, step.stream) == self._last:
            wait_for(None)  # never answered: there is no need to decode

    def _predict(self, step: Step, history: Sequence[Point]) -> torch.Tensor:
        vectors = [*basis(step, history), *(gap for point in history for gap in point.gaps)]
        start = line_weights(step, history) + [0.0] * (len(vectors) - len(history))
        gaps = tuple(len(point.gaps) for point in history)
        return weighted_sum(wait_for(Probe(step, vectors, start, self._target(step), gaps)), vectors)

    def _target(self, step: Step) -> torch.Tensor:
        if (step.index, step.stream) not in self._targets:
            raise RequestError(_UNEVEN)
        return self._targets[step.index, step.stream]


def fit(
    call: ResolvedRequest,
    trajectories: Sequence[Trajectory],
    speedup: float,
    bend: Bend,
    branches: bool,
    model: Model,
    job: Job[Fit],
) -> Work[Fit]:
    steps = trajectories[0].steps
    forecasts = [_Fitting(speedup, bend, branches, trajectory) for trajectory in trajectories]
    rows: list[list[Weights | None]] = [[] for _ in range(steps)]
    with ExitStack() as stack:
        runs = [
            Run(model, call, t.request, f, RunMetrics(model.device))
            for t, f in zip(trajectories, forecasts, strict=True)
        ]
        works = [stack.enter_context(closing(run.work())) for run in runs]
        answer = None
        while True:
            paused = yield from _until_paused(works, answer)
            places = {(p.step.index, p.step.stream, p.gaps) if p else None for p in paused}
            if len(places) > 1:
                raise RequestError(_UNEVEN)
            if (place := places.pop()) is None:
                break
            index, stream, gaps = place
            answer = solve([probe for probe in paused if probe])
            rows[index] += [None] * (stream + 1 - len(rows[index]))
            rows[index][stream] = _weights(answer, gaps)
            job.progress = Progress(step=index + 1, steps=steps)
    closeness = statistics.fmean(-10 * math.log10(error + 1e-12) for f in forecasts for error in f.errors.values())
    return Fit(forecasts[0].computed, rows, closeness if math.isfinite(closeness) else -math.inf)


def _weights(answer: list[float], gaps: Sequence[int]) -> Weights:
    values = iter(answer)
    outputs, latents, *branches = (list(itertools.islice(values, size)) for size in (len(gaps), len(gaps) + 1, *gaps))
    return Weights(outputs=outputs, latents=latents, branches=branches if any(gaps) else [])


def _until_paused(works: Sequence[Generator[Any, Any, Any]], answer: Any) -> Work[list[Probe | None]]:
    """Pass the runs' denoiser calls on to the device loop until each asks for weights, or has none left to ask for."""
    questions = [_resume(work.send, answer) for work in works]
    while waiting := [number for number, question in enumerate(questions) if not isinstance(question, Probe | None)]:
        first, *others = waiting
        # As guesses, the other runs' calls share the first's batch wherever that is safe and pays.
        questions[first].guesses = [*questions[first].guesses, *(questions[number] for number in others)]
        try:
            output = yield questions[first]
        except Exception as error:
            questions[first] = _resume(works[first].throw, error)
        else:
            questions[first] = _resume(works[first].send, output)
        for number in others:
            if (output := questions[number].output) is not None:
                questions[number] = _resume(works[number].send, output)
    return questions


def _resume(how: Callable[[Any], Any], value: Any) -> Any:
    try:
        return how(value)
    except StopIteration:
        return None
