"""The block cache's policy: when a residual may be reused, and what is added then. It knows nothing of models."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from impasto.accelerators.block_cache.notes import HistoryCounts
from impasto.accelerators.block_cache.settings import BlockSettings


class TokenShards:
    """How a call's tokens are divided among ranks, which must reach one decision. This base class is for one rank."""

    def relative_change(self, before: torch.Tensor, signal: torch.Tensor) -> float:
        return float((signal - before).abs_().mean() / before.abs().mean())

    def local_part(self, whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Return this rank's tokens of a stream that has not been divided yet."""
        return whole


class Residual:
    """What a segment added to a stream, with its finite differences over steps (TaylorSeer, Liu et al. 2025)."""

    def __init__(self, order: int, step: int) -> None:
        self._order = order
        self.first_step = self._step = step
        self._terms: list[torch.Tensor] = []

    def update(self, value: torch.Tensor, step: int) -> None:
        terms = [value]
        if step - self.first_step > 2:  # the first steps change too fast to give a slope
            for earlier in self._terms[: self._order]:
                terms.append((terms[-1] - earlier) / (step - self._step))
        self._terms, self._step = terms, step

    def at(self, step: int) -> torch.Tensor:
        value = self._terms[0]
        for order, term in enumerate(self._terms[1:], start=1):
            value = value.add(term, alpha=(step - self._step) ** order / math.factorial(order))
        return value


@dataclass
class Segment:
    """Consecutive blocks that are run or skipped together, as they were when they last ran."""

    signal: torch.Tensor | None = None  # the tensor whose change since then decides whether to skip
    residuals: dict[str, Residual] = field(default_factory=dict)  # by stream
    output_names: tuple[str | None, ...] = ()  # the stream at each position of the last block's output


class BranchHistory:
    """The history of one CFG branch in one stack of blocks. Steps count from the transformer's first."""

    def __init__(self, settings: BlockSettings) -> None:
        self.segments: dict[int, Segment] = {}  # by their first block
        self._settings = settings
        self._step = self._previous_step = -1
        self._cached_steps = self._cached_in_a_row = 0
        self._last_cached_step: int | None = None
        self._total_change = 0.0  # the sum of the first change measured in each step
        self._last_measured_step: int | None = None
        self._step_changes: tuple[float, ...] = ()  # those measured so far in this step, one for each segment

    def copy(self) -> Self:
        """Return a copy that shares the tensors, which are never written into."""
        copied = copy.copy(self)
        copied.segments = {
            first: replace(segment, residuals={name: copy.copy(each) for name, each in segment.residuals.items()})
            for first, segment in self.segments.items()
        }
        return copied

    def counts(self) -> HistoryCounts:
        first_step = next((residual.first_step for residual in self._residuals()), None)
        cached = self._cached_steps, self._cached_in_a_row, self._last_cached_step
        return HistoryCounts(*cached, self._total_change, self._last_measured_step, first_step)

    def set_counts(self, counts: HistoryCounts) -> None:
        self._cached_steps, self._cached_in_a_row, self._last_cached_step = counts[:3]
        self._total_change, self._last_measured_step = counts.total_change, counts.last_measured_step
        if counts.first_step is not None:
            for residual in self._residuals():
                residual.first_step = counts.first_step

    def forget_signals(self) -> None:
        """Make the coming call compute every segment."""
        for segment in self.segments.values():
            segment.signal = None

    def begin_step(self, step: int) -> None:
        """Move on to `step`. Other accelerators may have hidden the steps since this branch's last one."""
        if step != self._step:
            self._previous_step, self._step, self._step_changes = self._step, step, ()
        if self._last_cached_step not in (self._previous_step, step):
            self._cached_in_a_row = 0

    def decide_reuse(self, segment: Segment, signal: torch.Tensor, mask: list[int] | None, shards: TokenShards) -> bool:
        """Return whether to skip the segment at this step, and count the step as cached if so."""
        if segment.signal is None or not self._allows(segment.signal, signal, mask, shards):
            return False
        if self._last_cached_step != self._step:
            self._last_cached_step = self._step
            self._cached_steps += 1
            self._cached_in_a_row += 1
        return True

    def _residuals(self) -> list[Residual]:
        return [residual for segment in self.segments.values() for residual in segment.residuals.values()]

    def _allows(self, before: torch.Tensor, signal: torch.Tensor, mask: list[int] | None, shards: TokenShards) -> bool:
        settings, step = self._settings, self._step
        warm_up = settings.max_warmup_steps
        if mask is not None and 0 in mask:
            warm_up = min(warm_up, mask.index(0))
        if before.shape != signal.shape or (step < warm_up and step % settings.warmup_interval == 0):
            return False
        if mask is not None:
            if 1 in mask[self._previous_step + 1 : step + 1]:
                return False
            if settings.steps_computation_policy == "static":
                return True
        if 0 <= settings.max_cached_steps <= self._cached_steps:
            return False
        if 0 <= settings.max_continuous_cached_steps <= self._cached_in_a_row - (self._last_cached_step == step):
            return False
        if 0 < (settings.max_accumulated_residual_diff_threshold or 0) <= self._total_change:
            return False
        threshold = settings.residual_diff_threshold
        if not 0 < threshold < 1:
            return threshold >= 1
        change = shards.relative_change(before, signal)
        if self._last_measured_step != step:
            self._total_change, self._last_measured_step = self._total_change + change, step
        if settings.enable_dynamic_prune_threshold:
            threshold = self._relaxed(threshold)
            self._step_changes += (change,)
        return change < threshold

    def _relaxed(self, threshold: float) -> float:
        """Raise DBPrune's threshold to a multiple of the mean change in this step's first five blocks."""
        if not (changes := [change for change in self._step_changes[:5] if change > 0]):
            return threshold
        relaxed = sum(changes) / len(changes) * self._settings.dynamic_prune_threshold_relax_ratio
        most = self._settings.max_dynamic_prune_threshold
        return relaxed if threshold < relaxed < (2 * threshold if most is None else most) else threshold
