"""The binomial test behind `--coverage`."""

import itertools
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class CoverageTest:
    """A claim passes if at most `misses` of `runs` fresh runs fall below the floor."""

    runs: int
    misses: int

    @classmethod
    def for_attempt(cls, attempt: int, coverage: float, confidence: float, misses: int) -> "CoverageTest":
        """Return the smallest test for an attempt, counted from 0.

        Each attempt may pass a false claim half as often as the one before, so that all together stay within the
        confidence, however many there are.
        """
        risk = (1 - confidence) / 2 ** (attempt + 1)
        fewest = max(misses + 1, math.floor(math.log(risk) / math.log(coverage)))
        runs = next(n for n in itertools.count(fewest) if chance_of_passing(n, misses, coverage) <= risk)
        return cls(runs, misses)


def chance_of_passing(runs: int, misses: int, coverage: float) -> float:
    """Return the chance of at most `misses` misses, if a share `coverage` of all outputs reach the floor."""
    return sum(math.comb(runs, k) * (1 - coverage) ** k * coverage ** (runs - k) for k in range(misses + 1))
