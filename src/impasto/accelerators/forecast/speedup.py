"""The forecast of `--speedup`, which needs no fitting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.forecast import ComputedStep, Forecast, sample_sums

if TYPE_CHECKING:
    from impasto.models.checkpoint import Checkpoint
    from impasto.request import Request

_MIN_COMPUTED_FOR_LINE = 8


class SpeedupForecast(Forecast):
    """Extends the line through the last two computed outputs as far as it can be trusted.

    Where the computed steps are too far apart for a line, it repeats the last output. For a first-order noise
    scheduler, that is the same as taking fewer and longer steps.
    """

    depth = 3

    def __init__(self, speedup: float) -> None:
        super().__init__(speedup)
        self._extends_line = True
        self._damping: dict[int, torch.Tensor] = {}  # by stream

    @classmethod
    def from_request(cls, request: Request, checkpoint: Checkpoint) -> SpeedupForecast | None:
        return cls(request.speedup) if request.speedup is not None and request.speedup > 1 else None

    def _schedule(self, first_step: int, length: int) -> None:
        super()._schedule(first_step, length)
        count = len(self._to_compute)
        self._extends_line = line_beats_fewer_steps(count, length)
        if self._extends_line:
            self._to_compute = {first_step + step for step in spread_from_ends(count, length)}

    def _predict(self, step: SchedulerStep, history: Sequence[ComputedStep]) -> torch.Tensor:
        if self._computes_step and len(history) == self.depth:
            self._damping[step.stream] = damping(history)
        return super()._predict(step, history)

    def _extend(self, step: SchedulerStep, history: Sequence[ComputedStep], values: list[torch.Tensor]) -> torch.Tensor:
        last = values[0].to(torch.float32, copy=True)
        if not self._extends_line:
            return last
        line = super()._extend(step, history, values)
        # Fresh noise makes the output turn back with no overshoot.
        if len(history) < self.depth or self._scheduler_adds_noise:
            return line
        return last.lerp_(line, self._damping[step.stream])


def line_beats_fewer_steps(count: int, length: int) -> bool:
    """Return whether `count` computed steps of `length` are close enough together to extend a line through them."""
    # However few are skipped, each leaves a gap as wide as if only every second step were computed.
    return min(count, length // 2) >= _MIN_COMPUTED_FOR_LINE


def spread_from_ends(count: int, length: int) -> list[int]:
    """Return `count` step indices below `length`, starting at 0, whose gaps differ by one at most.

    The longer gaps are in the middle. The first gap has no line yet, and no later step corrects the last one.
    """
    gap, longer = divmod(length, count)
    first_longer = (count - longer + 1) // 2
    return [k * gap + min(max(k - first_longer, 0), longer) for k in range(count)]


def damping(history: Sequence[ComputedStep]) -> torch.Tensor:
    """Return each sample's share of the line's slope to keep, from the angle between its output's last two changes.

    An output that turns back is correcting an overshoot, which a line would amplify. So the share falls from 1 at a
    right angle to 0 at 120 degrees.
    """
    new, old, older = (past.output.float() for past in history)
    last, earlier = new - old, old - older
    lengths = sample_sums(last.square()).sqrt() * sample_sums(earlier.square()).sqrt()
    return (1 + 2 * sample_sums(last * earlier) / lengths.clamp(min=1e-16)).clamp(0, 1)
