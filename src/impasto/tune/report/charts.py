"""The layout of the charts. Positions are percentages, so a chart fits any width and its text does not scale."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from impasto.tune.metrics import IDENTICAL_DB, Metric
from impasto.tune.results import Candidate

Tick = tuple[float, str]  # a position and its label

_MAX_TICKS = 6
_BINS = 16
_IDENTICAL_AT = 96.0


class ScoreAxis:
    """An axis that is linear in a metric's decibels. Identical outputs have no error, and stand apart at its end."""

    def __init__(self, scores: Sequence[float], metric: Metric) -> None:
        self._metric = metric
        finite = [decibels for decibels in map(metric.decibels, scores) if decibels < IDENTICAL_DB]
        self._has_identical, self._has_finite = len(finite) < len(scores), bool(finite)
        low, high = min(finite, default=0), max(finite, default=0)
        margin = max((high - low) / 12, 2.5 - (high - low) / 2)
        self._low, self._high = low - margin, high + margin
        self.length = 78.0 if self._has_identical else 100.0  # of the linear part

    def position(self, score: float) -> float:
        decibels = self._metric.decibels(score)
        if decibels >= IDENTICAL_DB:
            return _IDENTICAL_AT
        return self.length * (decibels - self._low) / (self._high - self._low)

    def ticks(self) -> list[Tick]:
        if self._metric.identical == 1:
            errors = [digit / 10**power for power in range(10) for digit in (5, 2, 1)]
            choices = [[round(1 - error, 10) for error in errors[2::stride]] for stride in (1, 3, 6)]
        else:
            choices = [list(range(-100, 100, step)) for step in (1, 2, 5, 10, 20, 50)]
        inside = [[score for score in scores if 0 <= self.position(score) <= self.length] for scores in choices]
        scores = next((each for each in inside if len(each) <= _MAX_TICKS), inside[-1]) if self._has_finite else []
        ticks = [(self.position(score), f"{score:.10g}") for score in scores]
        return ticks + [(_IDENTICAL_AT, "identical")] * self._has_identical


@dataclass(frozen=True)
class Point:
    """A candidate on the chart of speed and fidelity. `y` counts from the top."""

    candidate: Candidate
    x: float
    y: float
    worst_y: float | None


@dataclass(frozen=True)
class Front:
    """The chart of each candidate's mean score against its measured speed."""

    points: list[Point]
    chosen: Point
    line: list[Point]  # those that no other beats in both speed and score, the fastest first
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    floor: float | None


@dataclass(frozen=True)
class Bar:
    """The runs whose scores fall in one bin."""

    x: float
    width: float
    height: float
    count: int
    under_floor: bool


@dataclass(frozen=True)
class Histogram:
    """The chart of one plan's scores."""

    bars: list[Bar]
    ticks: list[Tick]
    floor: float | None


def series_name(candidate: Candidate) -> str:
    """Return the name under which the legend lists a candidate."""
    if len(candidate.techniques) > 1:
        return "several techniques"
    return candidate.techniques[0] if candidate.techniques else "full run"


def front(
    candidates: Sequence[Candidate], chosen: Candidate, metric: Metric, floor: float | None, with_worst: bool
) -> Front:
    """Lay out the candidates. `with_worst` is for a floor on single runs, which a mean above it does not meet."""
    shown = [each for each in candidates if each is not chosen] + [chosen]  # the last is drawn on top
    worst = [min(each.scores) for each in shown if with_worst]
    axis = ScoreAxis([*map(_mean, shown), *worst, *([] if floor is None else [floor])], metric)
    speeds = [1, *(each.score.speed for each in shown)]
    slowest, fastest = min(speeds) / 1.08, max(*speeds, 1.5) * 1.12

    def x_of(speed: float) -> float:
        return 100 * math.log(speed / slowest) / math.log(fastest / slowest)

    def y_of(score: float) -> float:
        return 100 - axis.position(score)

    points = [
        Point(each, x_of(each.score.speed), y_of(_mean(each)), y_of(min(each.scores)) if with_worst else None)
        for each in shown
    ]
    line: list[Point] = []
    for point in sorted(points, key=lambda point: (-point.x, point.y)):
        if not line or point.y < line[-1].y:
            line.append(point)
    choices = [1, 1.2, 1.5, 2, 3, 4], [0.5, 1, 2, 3, 5, 10, 20], [2.0**n for n in range(-4, 12, 2)]
    ticks = [speed for speed in choices[(fastest > 4) + (fastest > 24)] if slowest <= speed <= fastest]
    return Front(
        points,
        points[-1],
        line,
        x_ticks=[(x_of(speed), f"{speed:g}x") for speed in ticks],
        y_ticks=[(100 - position, label) for position, label in axis.ticks()],
        floor=None if floor is None else y_of(floor),
    )


def histogram(scores: Sequence[float], metric: Metric, floor: float | None) -> Histogram:
    axis = ScoreAxis(scores if floor is None else [*scores, floor], metric)
    width = axis.length / _BINS
    edge = 0 if floor is None else axis.position(floor)  # so that no bar has runs from both sides of the floor

    def left_of(score: float) -> float:
        if metric.decibels(score) >= IDENTICAL_DB:
            return _IDENTICAL_AT - width / 2
        return edge + width * math.floor((axis.position(score) - edge) / width)

    counts = Counter((left_of(score), floor is not None and score < floor) for score in scores)
    tallest = max(counts.values())
    bars = [Bar(x, width, 84 * count / tallest, count, under) for (x, under), count in sorted(counts.items())]
    return Histogram(bars, axis.ticks(), None if floor is None else edge)


def _mean(candidate: Candidate) -> float:
    assert candidate.score.mean is not None
    return candidate.score.mean
