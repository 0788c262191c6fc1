"""The forecast that follows a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from impasto.accelerators.base import DenoiserInput, SchedulerStep
from impasto.accelerators.forecast.forecast import ComputedStep, Forecast, basis, weighted_sum
from impasto.accelerators.forecast.plan import Plan
from impasto.accelerators.forecast.timestep import with_timestep_shift
from impasto.errors import RequestError

if TYPE_CHECKING:
    from impasto.models.checkpoint import Checkpoint
    from impasto.request import Request


class PlannedForecast(Forecast):
    """The forecast of `--cache-plan`: a plan gives the steps to compute, and fitted weights for every step."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.steps / len(plan.computed))
        self._plan = plan
        self._weights = plan.weights
        entries = [weights for row in plan.weights for weights in row if weights]
        self.depth = max([self.depth, *(len(weights.outputs) for weights in entries)])
        self.uses_cfg_gaps = any(weights.branches for weights in entries)

    @classmethod
    def from_request(cls, request: Request, checkpoint: Checkpoint) -> PlannedForecast | None:
        return cls(request.cache_plan) if request.cache_plan is not None and request.cache_plan.skips_steps else None

    def denoise(self, call: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> object:
        if call.step == 0 and self._plan.first_timestep_shift:
            call = with_timestep_shift(call, self._plan.first_timestep_shift)
        return super().denoise(call, proceed)

    def _schedule(self, first_step: int, length: int) -> None:
        if first_step == 0 and length != self._plan.first_loop:
            raise RequestError(
                f"it was fitted for a step count of {self._plan.first_loop}, and this request runs {length}; "
                "give the strength and schedule that it was tuned with, or tune again",
                "cache_plan",
            )
        self._loop_end = min(first_step + length, self._plan.steps)
        self._to_compute = set(self._plan.computed)

    def _reschedule(self, index: int) -> None:
        self._weights = []
        self._warnings.append(f"cache_plan: the run left the plan at step {index}, and went on unfitted; tune again")

    def _predict(self, step: SchedulerStep, history: Sequence[ComputedStep]) -> torch.Tensor:
        row = self._weights[step.index] if step.index < len(self._weights) else []
        weights = row[step.stream] if step.stream < len(row) else None
        pairs = list(zip(weights.branches if weights else (), history, strict=False))
        if any(any(gap_weights[len(past.cfg_gaps) :]) for gap_weights, past in pairs):
            # A missing gap cannot count as zero, since the pipeline may negate or scale its outputs.
            self._weights, weights = [], None
            self._warnings.append("cache_plan: it weighs CFG branches that this run lacks, so it went on unfitted")
        if not weights or len(weights.outputs) != len(history):
            return super()._predict(step, history)
        factors, tensors = [*weights.outputs, *weights.latents], basis(step, history)
        for gap_weights, past in pairs:
            factors += gap_weights
            # A gap that this run lacks has a weight of zero, so any tensor can take its place.
            tensors += [*past.cfg_gaps, *[past.output] * len(gap_weights)][: len(gap_weights)]
        return planned_sum([*factors, *weights.means], tensors)


def planned_sum(weights: Sequence[float], tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the weighted sum of some tensors. Any weights beyond one for each are for their channel means."""
    total = weighted_sum(weights[: len(tensors)], tensors)
    if any(means := weights[len(tensors) :]):
        total += channel_means(weighted_sum(means, tensors))
    return total


def channel_means(tensor: torch.Tensor) -> torch.Tensor:
    """Return the mean over positions: the tokens of a sequence, or the axes that follow an image's channels."""
    axes = tuple(range(2, tensor.ndim)) if tensor.ndim > 3 else max(0, tensor.ndim - 2)
    return tensor.mean(axes, keepdim=True, dtype=torch.float32).expand_as(tensor)
