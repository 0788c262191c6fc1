"""Predicts a stack's fidelity and speed from those that were measured, so that few need to be.

The errors of different techniques are taken to add, and their gains in time to multiply.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from impasto.tune.goal import Estimate
from impasto.tune.metrics import IDENTICAL_DB
from impasto.tune.techniques import FEWER_STEPS, FORECAST, Setting, Stack

# In dB for a tenfold rise in computed steps over skipped ones, until two counts are measured. Euler's error is
# proportional to the inverse of that ratio, which gives 20. The forecast is of a higher order.
_SLOPES = {FEWER_STEPS: 20.0, FORECAST: 30.0}
_SLOPE_LIMITS = (20.0, 50.0)


@dataclass(frozen=True)
class Timing:
    """The time of a run's stages as shares of the full run's time, and its share of the denoiser's work."""

    encode: float
    denoise: float
    decode: float
    work: float = 1.0

    @property
    def speed(self) -> float:
        return 1 / max(self.encode + self.denoise + self.decode, 1e-9)

    def times(self, factors: "Timing") -> "Timing":
        return Timing(
            self.encode, self.denoise * factors.denoise, self.decode * factors.decode, self.work * factors.work
        )


@dataclass(frozen=True)
class Effect:
    """What a setting does to a plan: the error that it adds, and the factors on its stages."""

    error: float
    factors: Timing


class Predictor:
    """Predictions from the stacks that are `measured`, and the settings' `effects`."""

    def __init__(
        self, full: Timing, measured: Mapping[Stack, tuple[float, Timing]], effects: Mapping[Setting, Effect]
    ) -> None:
        """`measured` has each stack's level in dB, and its timing."""
        self._full, self._measured, self._effects = full, measured, effects
        self.base = functools.cache(self._base)

    def estimate(self, stack: Stack) -> Estimate:
        estimate = self._composed(stack)
        alike = [each for each in self._measured if (each.base, each.settings) == (stack.base, stack.settings)]
        if not (stack.settings and alike):
            return estimate
        # The same combination was measured, so its difference from the prediction carries over.
        nearest = min(alike, key=lambda each: abs(each.count - stack.count))
        (level, timing), predicted = self._measured[nearest], self._composed(nearest)
        return Estimate(
            estimate.level + level - predicted.level,
            estimate.speed * timing.speed / predicted.speed,
            estimate.cut / timing.work / predicted.cut,
        )

    def _composed(self, stack: Stack) -> Estimate:
        error, timing = self.base(stack.base, stack.count, stack.total)
        for setting in stack.settings:
            error, timing = error + self._effects[setting].error, timing.times(self._effects[setting].factors)
        return Estimate(to_decibels(error), timing.speed, 1 / timing.work)

    def _base(self, base: str | None, count: int, total: int) -> tuple[float, Timing]:
        """Return the error and the timing of a choice of steps with no other technique."""
        if base is None:
            return 0.0, self._full
        # The few runs of a fit or a score are noisy, so a stack with settings is not a point of this curve.
        points = sorted((each for each in self._measured if each.base == base and not each.settings), key=_position)
        positions = [_position(each) for each in points]
        # More steps are not worse, though one unlucky run or fit can make them seem so.
        levels = np.maximum.accumulate([self._measured[each][0] for each in points])
        slope = _SLOPES[base]
        if len(points) > 1 and positions[-1] - positions[0] > 0.1:
            slope = float(np.clip(np.polyfit(positions, levels, 1)[0], *_SLOPE_LIMITS))
        position = _position(Stack(base, count, total))
        inside = min(max(position, positions[0]), positions[-1])
        level = float(np.interp(inside, positions, levels)) + slope * (position - inside)
        nearest = min(points, key=lambda each: abs(each.count - count))
        timing, ratio = self._measured[nearest][1], count / nearest.count
        return to_error(level), replace(timing, denoise=timing.denoise * ratio, work=timing.work * ratio)


def _position(stack: Stack) -> float:
    return math.log10(stack.count / max(stack.total - stack.count, 0.5))


def to_error(decibels: float) -> float:
    return float(10 ** (-decibels / 10))


def to_decibels(error: float) -> float:
    return min(IDENTICAL_DB, -10 * math.log10(max(error, 1e-30)))
