"""Renders the results of tuning as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from html import escape

from matplotlib.figure import Figure
from PIL import Image

from impasto.tune.evaluate import Candidate
from impasto.tune.search import Tuning

COLUMNS = ("Method", "Work cut", "Measured speed", "Mean PSNR", "Worst PSNR")
_COLOURS = {"fitted": "#c2410c", "unfitted": "#2563eb", "block cache": "#15803d", "fewer steps": "#6b7280"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1f2937 }
table { border-collapse: collapse; margin: 1rem 0 }
th, td { padding: .35rem .8rem; text-align: right; border-bottom: 1px solid #e5e7eb; vertical-align: top }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
td img { display: block; width: 160px; border-radius: 4px }
figure { margin: 0 } figure img { width: 100%; max-width: 46rem }
"""


def cells(candidate: Candidate) -> list[str]:
    """Return a candidate's row under COLUMNS."""
    score = candidate.score
    speeds = [f"{value:.2f}x" for value in (score.cut, score.speed)]
    return [candidate.method, *speeds, *(f"{value:.1f} dB" for value in (score.mean_psnr, score.worst_psnr))]


def render(tunings: Sequence[Tuning]) -> str:
    title = escape(f"Plans for {tunings[0].plan.fitted_for.model}")
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
{"".join(map(_section, tunings))}</html>
"""


def _section(tuning: Tuning) -> str:
    plan, shown = tuning.plan, [tuning.best, *tuning.alternatives]
    image_rows = [
        [
            escape(f"{request.prompt or ''} (seed {request.seed})"),
            _image(full),
            *(f"{_image(c.thumbnails[row])}{c.psnrs[row]:.1f} dB" for c in shown),
        ]
        for row, (request, full) in enumerate(zip(tuning.held_out, tuning.thumbnails, strict=False))
    ]
    side_by_side = "<h3>Side by side</h3>" + _table(["Prompt", "full run", *(c.method for c in shown)], image_rows)
    return f"""<h2>{tuning.title}</h2>
<p>The {tuning.best.method} plan was kept. It runs the whole denoiser at {len(plan.computed)} of {plan.steps} steps:
{", ".join(map(str, plan.computed))}. Weights were fitted on {tuning.fitted_on} runs.
Every figure here is from {len(tuning.held_out)} other runs, against the same runs in full.</p>
{_table(COLUMNS, [cells(candidate) for candidate in shown])}
<h3>Fidelity against work</h3>
<figure><img alt="Mean PSNR against the cut in denoiser work" src="{_curve(tuning)}"></figure>
{side_by_side if image_rows else ""}
<h3>Every cut tried</h3>
{_table(COLUMNS, [cells(candidate) for candidate in tuning.curve])}
"""


def _table(head: Sequence[str], rows: list[list[str]]) -> str:
    lines = ["".join(f"<th>{cell}</th>" for cell in head), *("".join(f"<td>{c}</td>" for c in row) for row in rows)]
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _image(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f'<img alt="" src="{_data_url(buffer)}">'


def _curve(tuning: Tuning) -> str:
    figure = Figure(figsize=(7.4, 4), layout="constrained")
    axes = figure.subplots()
    for method, colour in _COLOURS.items():
        if points := sorted((c.score.cut, c.score.mean_psnr) for c in tuning.curve if c.method == method):
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=method)
    kept = tuning.best.score
    axes.plot(kept.cut, kept.mean_psnr, "o", markersize=15, fillstyle="none", color="black", label="kept")
    axes.set(xlabel="Cut in denoiser work (times)", ylabel="Mean PSNR against the full run (dB)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return _data_url(buffer)


def _data_url(buffer: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
