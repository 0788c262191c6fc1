"""The forecast that follows a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.forecast import ComputedStep, Forecast, basis, weighted_sum
from impasto.accelerators.forecast.plan import Plan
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
        gaps = [term for gap_weights, past in pairs for term in zip(gap_weights, past.cfg_gaps, strict=False)]
        factors = [*weights.outputs, *weights.latents, *(factor for factor, _ in gaps)]
        return weighted_sum(factors, [*basis(step, history), *(gap for _, gap in gaps)])
