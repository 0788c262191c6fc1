"""Forecasting what the sampler would be given at the steps where the denoiser is skipped.

The forecast is of the output after guidance. So it is the same for one, two or three calls a step, batched
or not, and it has the latent's shape even where the denoiser's input does not.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from impasto.accelerators.forecast.cfg_gaps import branch_gaps
from impasto.accelerators.forecast.plan import Plan
from impasto.accelerators.forecast.schedule import EVEN, Bend, budget, spread
from impasto.errors import RequestError


@dataclass(frozen=True)
class Step:
    """One call of a scheduler."""

    index: int
    stream: int  # video and its audio each have a scheduler
    output: torch.Tensor  # meaningless where not `real`
    latent: torch.Tensor
    real: bool
    trial: Callable[[torch.Tensor], torch.Tensor]  # the next latent for a given output, with no side effect
    answers: Sequence[Any] = ()  # the denoiser's own outputs, before guidance


@dataclass(frozen=True)
class Point:
    index: int
    output: torch.Tensor
    latent: torch.Tensor
    gaps: Sequence[torch.Tensor] = ()  # from the output to its branches


class Forecast:
    """The unfitted rule: evenly spread real steps, and a straight line through the last two."""

    depth = 2
    reads_branches = False

    def __init__(self, speedup: float, bend: Bend = EVEN) -> None:
        self.speedup = speedup
        self.bend = bend
        self.noisy = False  # whether the sampler adds fresh noise
        self.loops: list[int] = []
        self.computed: list[int] = []
        self.warnings: list[str] = []
        self._due: set[int] = set()
        self._end = 0
        self._history: dict[int, deque[Point]] = {}

    def begin_loop(self, index: int, length: int) -> None:
        self.loops.append(length)
        self._history.clear()
        self._schedule(index, length)

    def skips(self, index: int) -> bool:
        return index < self._end and index not in self._due

    def restart(self, index: int) -> None:
        """Step `index` is real whatever the schedule said, and earlier outputs tell nothing about later ones."""
        self._history.clear()
        if self.skips(index):
            self._reschedule(index)

    def output(self, step: Step) -> torch.Tensor:
        """What the scheduler gets at this step."""
        history = self._history.setdefault(step.stream, deque(maxlen=self.depth))
        if history and history[0].latent.shape != step.latent.shape:
            history.clear()
        if step.real:
            gaps = branch_gaps(step.answers, step.output) if self.reads_branches else ()
            history.appendleft(Point(step.index, step.output.clone(), step.latent.clone(), gaps))
            if self.computed[-1:] != [step.index]:
                self.computed.append(step.index)
        return self._predict(step, history).to(step.output.dtype) if history else step.output

    def observe(self, step: Step, next_latent: torch.Tensor) -> None:
        """Called with each step's result."""

    def _schedule(self, index: int, length: int) -> None:
        count = budget(length, self.speedup)
        self._end = index + length
        self._due = {index + step for step in spread(count, length, self.bend)}
        if index == 0 and count * self.speedup > length + 1e-6:
            outcome = "ran in full" if count == length else f"was cut by {length / count:.3g}x"
            self.warnings.append(f"speedup: a run of {length} steps is too short for {self.speedup:g}x, and {outcome}")

    def _reschedule(self, index: int) -> None:
        left = max(1, sum(step > index for step in self._due))
        self._due = {index + step for step in spread(left, self._end - index)}

    def _predict(self, step: Step, history: Sequence[Point]) -> torch.Tensor:
        if step.real:
            return step.output
        line = line_weights(step, history)
        output = weighted_sum(line, [point.output for point in history])
        if self.noisy and len(history) > 1:
            # No line foresees fresh noise. Answer it as the denoiser answered the latent's last change.
            new, old = history[0], history[1]
            moved, answered = new.latent.float() - old.latent, new.output.float() - old.output
            gain = (moved * answered).sum() / moved.square().sum().clamp(min=1e-30)
            output += gain * (step.latent - weighted_sum(line, [point.latent for point in history]))
        return output


class PlannedForecast(Forecast):
    """The steps and weights of a plan."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.steps / len(plan.computed))
        self.plan = plan
        self._weights = plan.weights
        entries = [weights for row in plan.weights for weights in row if weights]
        self.depth = max([self.depth, *(len(weights.outputs) for weights in entries)])
        self.reads_branches = any(weights.branches for weights in entries)

    def _schedule(self, index: int, length: int) -> None:
        if index == 0 and length != self.plan.first_loop:
            raise RequestError(
                f"it was fitted for a step count of {self.plan.first_loop}, and this request runs {length}; "
                "give the strength and schedule that it was tuned with, or tune again",
                "cache_plan",
            )
        self._end = min(index + length, self.plan.steps)
        self._due = set(self.plan.computed)

    def _reschedule(self, index: int) -> None:
        self._weights = []
        self.warnings.append(f"cache_plan: the run left the plan at step {index}, and went on unfitted; tune again")

    def _predict(self, step: Step, history: Sequence[Point]) -> torch.Tensor:
        row = self._weights[step.index] if step.index < len(self._weights) else []
        weights = row[step.stream] if step.stream < len(row) else None
        if weights and any(any(own[len(at.gaps) :]) for own, at in zip(weights.branches, history, strict=False)):
            # A missing gap is no gap of zero where the pipeline negates or scales its outputs.
            self._weights, weights = [], None
            self.warnings.append("cache_plan: it weighs guidance branches that this run lacks, so it went on unfitted")
        if weights and len(weights.outputs) == len(history):
            gaps = [
                term
                for own, point in zip(weights.branches, history, strict=False)
                for term in zip(own, point.gaps, strict=False)
            ]
            factors = [*weights.outputs, *weights.latents, *(factor for factor, _ in gaps)]
            return weighted_sum(factors, [*basis(step, history), *(gap for _, gap in gaps)])
        return super()._predict(step, history)


def line_weights(step: Step, history: Sequence[Point]) -> list[float]:
    """Weights for `history` that extend the line through its two newest outputs.

    Steps are the axis, not timesteps: some samplers repeat those, and it measures no worse.
    """
    weights = [1.0] + [0.0] * (len(history) - 1)
    if len(history) > 1 and (gap := history[0].index - history[1].index):
        beyond = (step.index - history[0].index) / gap
        weights[:2] = 1 + beyond, -beyond
    return weights


def basis(step: Step, history: Sequence[Point]) -> list[torch.Tensor]:
    """The vectors that the `outputs` and `latents` of a plan's weights multiply."""
    return [*(point.output for point in history), step.latent, *(point.latent for point in history)]


def weighted_sum(weights: Sequence[float], vectors: Sequence[torch.Tensor]) -> torch.Tensor:
    # In float32 whatever the model's precision, since the terms largely cancel.
    total = torch.zeros_like(vectors[0], dtype=torch.float32)
    for weight, vector in zip(weights, vectors, strict=True):
        if weight:
            total.add_(vector, alpha=weight)
    return total
