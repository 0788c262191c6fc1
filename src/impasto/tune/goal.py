"""The goal of a tuning, and how candidates rank under it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from impasto.tune.metrics import Metric

# A test passes only with far fewer misses than the coverage allows, so candidates are chosen for this share of them.
_MISSES_AIMED_FOR = 0.25
_RAISE_DB = (3.0, 9.0)  # the least and the most by which a failed test raises the next plan's mean
MIN_GAIN = 1.03  # a smaller gain in time is within the noise of its measurement


@dataclass(frozen=True)
class Estimate:
    """A plan's fidelity and speed, measured or predicted."""

    level: float  # in dB; see `Goal.level`
    speed: float  # the full run's time over the plan's
    cut: float  # the full run's denoiser work over the plan's


@dataclass(frozen=True)
class Goal:
    """The highest fidelity at a `speedup`, or the highest speed at a `floor`."""

    metric: Metric
    speedup: float | None = None
    floor: float | None = None
    coverage: float | None = None  # the share of outputs that must reach the floor; without it, their mean must
    confidence: float = 0.95
    min_mean: float | None = None  # in dB; after a failed test of the coverage, plans are chosen by this instead

    def level(self, scores: Sequence[float]) -> float:
        """Return the figure in dB that the goal judges: the mean score, or with a coverage a low quantile."""
        if self.coverage is None or self.min_mean is not None:
            return self.metric.decibels(statistics.fmean(scores))
        values, share = [self.metric.decibels(score) for score in scores], (1 - self.coverage) * _MISSES_AIMED_FOR
        # A few runs seldom include the quantile, so a normal distribution's prediction for a new run bounds it too.
        spread = statistics.stdev(values) * math.sqrt(1 + 1 / len(values)) if len(values) > 1 else 0
        normal = statistics.fmean(values) + statistics.NormalDist().inv_cdf(share) * spread
        return min(normal, float(np.quantile(values, share, method="lower")))

    @property
    def target(self) -> float:
        """The level that a floor asks for."""
        assert self.floor is not None
        return self.metric.decibels(self.floor) if self.min_mean is None else self.min_mean

    def after_failure(self, mean: float, share_missed: float) -> "Goal":
        """Return the goal for the next plan, after one with this mean level has failed its test.

        The validation runs have then hidden how bad the worst outputs are, so only their mean is relied on. The more
        runs missed, the more it must rise.
        """
        assert self.coverage is not None
        excess = share_missed / ((1 - self.coverage) * _MISSES_AIMED_FOR)
        return replace(self, min_mean=mean + float(np.clip(10 * math.log10(excess), *_RAISE_DB)))

    def is_met(self, estimate: Estimate) -> bool:
        if self.speedup:
            return max(estimate.cut, estimate.speed) >= self.speedup - 1e-6
        return estimate.level >= self.target and (estimate.cut > 1 or estimate.speed > MIN_GAIN)

    def value(self, estimate: Estimate) -> float:
        """Return what is maximized among the plans that meet the goal."""
        return estimate.level if self.speedup else estimate.speed

    def is_clearly_better(self, estimate: Estimate, other: Estimate) -> bool:
        """Return whether a predicted gain is worth measuring."""
        return estimate.level > other.level + 0.5 if self.speedup else estimate.speed > other.speed * MIN_GAIN
