"""What a tuning found, as the terminal and the report show it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from impasto.accelerators.forecast.plan import Plan, Score
from impasto.tune.metrics import Metric
from impasto.tune.tracks import Tracks


@dataclass(frozen=True)
class Candidate:
    """A plan that was tried, with its measured speed and fidelity."""

    plan: Plan
    label: str  # such as "7 of 50 steps, int8"
    techniques: tuple[str, ...]  # such as ("forecast", "int8")
    scores: list[float]  # of each run, in the tuning's metric

    @property
    def score(self) -> Score:
        assert self.plan.score is not None
        return self.plan.score


@dataclass(frozen=True)
class Share:
    """One technique's part in the chosen plan. The speeds of all multiply to the plan's speed."""

    technique: str
    label: str  # its setting, such as "7 of 50 steps"
    speed: float
    error: float  # its share of the plan's error, from 0 to 1


@dataclass(frozen=True)
class Example:
    """One run under the chosen plan, beside its full run. Each output is read on demand, as a video is large."""

    prompt: str | None
    seed: int
    score: float
    rank: int  # among the plan's scores, where 1 is the worst
    reference: Callable[[], Tracks]
    output: Callable[[], Tracks]
    fps: float | None
    sample_rate: int | None


@dataclass(frozen=True)
class Tuning:
    """The result for one goal at one step count."""

    title: str  # such as "50 steps at 5x"
    metric: Metric
    best: Candidate  # with a coverage, its scores are those of the test runs
    candidates: list[Candidate]  # all that were scored on the validation runs, the chosen one among them
    shares: list[Share]
    examples: list[Example]  # the worst first, then a median one. Empty unless a report was asked for
    summary: list[str]  # whole sentences: the claim with its confidence, the share under the floor, and the cost
    not_used: dict[str, str]  # why each other technique is not in the plan
    warnings: list[str] = field(default_factory=list)  # of the chosen plan's runs
