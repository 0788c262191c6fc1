"""When the block cache may reuse a residual, and what it then adds. No model and no hook is known here."""

import copy
import math
from dataclasses import dataclass, field
from typing import Self

import torch

from impasto.accelerators.block_cache.settings import BlockSettings


class TokenShards:
    """Where a call's tokens lie: here, all in this process. Ranks that share them must come to one decision."""

    def change(self, before: torch.Tensor, signal: torch.Tensor) -> float:
        return float((signal - before).abs_().mean() / before.abs().mean())

    def own(self, whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """This process's tokens of a stream that was not divided yet."""
        return whole


class Residual:
    """What some blocks added to a stream, with its finite differences over steps (TaylorSeer, Liu et al. 2025)."""

    def __init__(self, order: int, step: int) -> None:
        self._order = order
        self._first = self._step = step
        self._terms: list[torch.Tensor] = []

    def update(self, value: torch.Tensor, step: int) -> None:
        terms = [value]
        if step - self._first > 2:  # the first steps change too fast to give a slope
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
    """Blocks that are run or skipped together, as they were last run."""

    signal: torch.Tensor | None = None
    residuals: dict[str, Residual] = field(default_factory=dict)
    outputs: tuple[str | None, ...] = ()  # the stream at each place of the last block's output


class Branch:
    """One guidance branch's history in one stack of blocks. Steps count from the transformer's first."""

    def __init__(self, settings: BlockSettings) -> None:
        self._settings = settings
        self.segments: dict[int, Segment] = {}
        self._cached = self._in_a_row = 0  # steps
        self._last_cached: int | None = None
        self._changes = 0.0  # the sum of each step's first
        self._last_changed: int | None = None

    def copy(self) -> Self:
        """Tensors are never written into, so the copy shares them."""
        twin = copy.copy(self)
        twin.segments = {
            place: Segment(segment.signal, {k: copy.copy(v) for k, v in segment.residuals.items()}, segment.outputs)
            for place, segment in self.segments.items()
        }
        return twin

    def reuses(
        self, segment: Segment, signal: torch.Tensor, step: int, mask: list[int] | None, spread: TokenShards
    ) -> bool:
        """Decide, and count the step as cached if so."""
        if self._last_cached not in (step - 1, step):
            self._in_a_row = 0
        if segment.signal is None or not self._allows(segment.signal, signal, step, mask, spread):
            return False
        if self._last_cached != step:
            self._last_cached = step
            self._cached += 1
            self._in_a_row += 1
        return True

    def _allows(
        self, before: torch.Tensor, signal: torch.Tensor, step: int, mask: list[int] | None, spread: TokenShards
    ) -> bool:
        settings = self._settings
        warm_up = settings.max_warmup_steps
        if mask is not None and 0 in mask:
            warm_up = min(warm_up, mask.index(0))
        if before.shape != signal.shape or (step < warm_up and step % settings.warmup_interval == 0):
            return False
        if mask is not None:
            if mask[step : step + 1] == [1]:
                return False
            if settings.steps_computation_policy == "static":
                return True
        earlier_in_a_row = self._in_a_row - (self._last_cached == step)
        if 0 <= settings.max_cached_steps <= self._cached:
            return False
        if 0 <= settings.max_continuous_cached_steps <= earlier_in_a_row:
            return False
        if 0 < (settings.max_accumulated_residual_diff_threshold or 0) <= self._changes:
            return False
        threshold = settings.residual_diff_threshold
        if not 0 < threshold < 1:
            return threshold >= 1
        change = spread.change(before, signal)
        if self._last_changed != step:
            self._changes, self._last_changed = self._changes + change, step
        return change < threshold
