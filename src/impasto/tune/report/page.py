"""Fills the report's template."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from impasto.tune.report import charts, media
from impasto.tune.results import Candidate, Example, Tuning

MEDIA_BYTES = 32_000_000  # of a file. Each tuning shows its worst example even if that takes more
_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Case:
    """An example as the page shows it."""

    heading: str
    example: Example
    media: media.Comparison


def render(tunings: Sequence[Tuning]) -> str:
    """Return the report's HTML."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["gain"] = media.GAIN
    templates.filters["series_name"] = charts.series_name
    # A series has the same marker in every tuning.
    series = list(dict.fromkeys(charts.series_name(each) for tuning in tunings for each in tuning.candidates))
    page = templates.get_template("report.html").render(
        model=tunings[0].best.plan.fitted_for.model,
        sections=[_section(tuning, MEDIA_BYTES // len(tunings)) for tuning in tunings],
        series=series,
        style=(_FOLDER / "report.css").read_text("utf-8"),
        script=(_FOLDER / "report.js").read_text("utf-8"),
    )
    return page.encode(errors="replace").decode()  # a prompt or a path may hold bytes that are not UTF-8


def _section(tuning: Tuning, budget: int) -> dict[str, object]:
    chosen, score, scores = _chosen(tuning), tuning.best.score, tuning.best.scores
    gains = [max(math.log(share.speed), 0) for share in tuning.shares]  # speeds multiply, so their logarithms add
    return {
        "tuning": tuning,
        "chosen": chosen,
        "front": charts.front(tuning.candidates, chosen, tuning.metric, score.floor, score.coverage is not None),
        "histogram": charts.histogram(scores, tuning.metric, score.floor),
        "median": statistics.median(scores),
        "speed_shares": [gain / (sum(gains) or 1) for gain in gains],
        "cases": _cases(tuning.examples, len(scores), budget),
    }


def _chosen(tuning: Tuning) -> Candidate:
    """Return the chosen plan among the candidates. Its scores are not those of `best` if that has test runs."""
    best = tuning.best
    alike = [each for each in tuning.candidates if each.label == best.label]
    return min(alike, key=lambda each: abs(each.score.speed - best.score.speed), default=best)


def _cases(examples: Sequence[Example], runs: int, budget: int) -> list[Case]:
    """Return the examples that are likely to fit in `budget` bytes: the worst, the median, and then the others."""
    cases: list[Case] = []
    for example in (*examples[:1], *examples[1:][-1:], *examples[1:-1]):
        sizes = [case.media.size for case in cases]
        if sizes and sum(sizes) + max(sizes) > budget:
            break
        cases.append(_case(example, runs))
    return sorted(cases, key=lambda case: case.example.rank)


def _case(example: Example, runs: int) -> Case:
    rank = example.rank
    if rank == 1:
        heading = f"Worst of {runs}"
    elif abs(2 * rank - runs - 1) <= 1:
        heading = f"Median of {runs}"
    else:
        ending = "th" if rank % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(rank % 10, "th")
        heading = f"{rank}{ending} worst of {runs}"
    return Case(heading, example, media.compare(example))
