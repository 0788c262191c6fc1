"""Fills the report's template."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from impasto.tune.report import charts, media
from impasto.tune.results import Candidate, Example, Tuning

MEDIA_BYTES = 32_000_000  # of a file. Each tuning shows its first and last examples even if they take more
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
    chosen, scores = _chosen(tuning), tuning.best.scores
    gains = [max(math.log(share.speed), 0) for share in tuning.shares]  # speeds multiply, so their logarithms add
    return {
        "tuning": tuning,
        "chosen": chosen,
        "front": charts.front(tuning.candidates, chosen, tuning.metric, tuning.best.score.floor),
        "histogram": charts.histogram(scores, tuning.metric, tuning.best.score.floor),
        "median": statistics.median(scores),
        "speed_shares": [gain / (sum(gains) or 1) for gain in gains],
        "cases": _cases(tuning.examples, len(scores), budget),
    }


def _chosen(tuning: Tuning) -> Candidate:
    """Return the chosen plan among the candidates. It differs from `best` if that was scored again on test runs."""
    best = tuning.best
    if any(each is best for each in tuning.candidates):
        return best
    return next((each for each in tuning.candidates if each.label == best.label), best)


def _cases(examples: Sequence[Example], runs: int, budget: int) -> list[Case]:
    """Return the first and the last example, and between them as many as are likely to fit in `budget` bytes."""
    cases = [_case(example, runs) for example in (*examples[:1], *examples[1:][-1:])]
    for example in examples[1:-1]:
        sizes = [case.media.size for case in cases]
        if sum(sizes) + max(sizes) > budget:
            break
        cases.insert(-1, _case(example, runs))
    return cases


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
