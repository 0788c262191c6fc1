"""Chooses the steps of a sampling loop at which the forecast runs the denoiser."""

import math

MIN_COMPUTED = 2  # a line needs two points
MIN_STEPS = 5  # shorter runs are distilled: every step changes too much to be forecast

Bend = tuple[float, float]
EVEN: Bend = (0.0, 0.0)


def budget(length: int, speedup: float) -> int:
    """Return how many of `length` steps to compute."""
    return length if length < MIN_STEPS else max(MIN_COMPUTED, math.floor(length / speedup + 1e-9))


def spread(count: int, length: int, bend: Bend = EVEN) -> list[int]:
    """Return `count` step indices below `length`, starting at 0 and evenly spaced unless `bend` shifts them.

    The first number of `bend` widens the spacing at the start and narrows it at the end, by that fraction.
    The second widens it at both ends.
    """
    steps: list[int] = []
    for k in range(count):
        angle = math.pi * k / count
        place = (angle + bend[0] * math.sin(angle) + bend[1] * math.sin(2 * angle) / 2) / math.pi
        lowest = steps[-1] + 1 if steps else 0
        steps.append(min(max(round(place * length + 1e-6), lowest), length - count + k))
    return steps
