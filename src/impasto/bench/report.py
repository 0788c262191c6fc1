"""The results of `impasto bench model`, as JSON data and as Markdown."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from impasto.bench.comparison import Measurement, baseline_of

STAGES = ("encode", "denoise", "decode", "whole")
MAX_DB = 100  # the most that an output counts for, as one infinite PSNR would make the mean infinite


def speedup(baseline: Sequence[float], seconds: Sequence[float]) -> dict[str, float] | None:
    """Return the median and the range of the rounds' speed ratios, or None for a stage that takes no time."""
    if not (all(baseline) and all(seconds)):
        return None
    ratios = [theirs / ours for theirs, ours in zip(baseline, seconds, strict=True)]
    return {"median": statistics.median(ratios), "min": min(ratios), "max": max(ratios)}


def format_speedup(ratios: dict[str, float] | None) -> str:
    return "{median:.2f}x ({min:.2f} to {max:.2f})".format(**ratios) if ratios else ""


def markdown_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of a table that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for row in (head, ["-" * width for width in widths], *rows):
        yield "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"


def summarize(measurements: Sequence[Measurement], interleaved: bool) -> dict[str, Any]:
    baseline = baseline_of(measurements)
    return {
        "machine": baseline.rounds[0].machine if baseline else [],
        "sampling": baseline.rounds[0].sampling if baseline else {},
        "interleaved": interleaved,
        "baseline": baseline and baseline.contender.name,
        "contenders": {each.contender.name: _summary_of(each, baseline) for each in measurements},
    }


def _summary_of(each: Measurement, baseline: Measurement | None) -> dict[str, Any]:
    summary = {"options": each.contender.options, "offload": each.offload, "error": each.error}
    if each.error or baseline is None:
        return summary
    ours, theirs = ({s: [one.seconds[s] for one in m.rounds] for s in STAGES} for m in (each, baseline))
    psnrs = [min(db, MAX_DB) for db in each.psnrs]
    return summary | {
        "load_seconds": each.load,
        "warmup_seconds": each.warmup,
        "seconds": ours,
        "speedup": {stage: speedup(theirs[stage], ours[stage]) for stage in STAGES},
        "peak_memory_mb": each.rounds[-1].peak_memory_mb,
        "psnr": {"mean": statistics.fmean(psnrs), "worst": min(psnrs), "each": psnrs} if psnrs else None,
        "exact": bool(psnrs) and min(each.psnrs) == math.inf,
        "warnings": [*dict.fromkeys([*(text for one in each.rounds for text in one.warnings), *each.warnings])],
    }


def render(measurements: Sequence[Measurement], interleaved: bool) -> Iterator[str]:
    """Yield the lines of the report."""
    summary = summarize(measurements, interleaved)
    ran = {name: each for name, each in summary["contenders"].items() if not each["error"]}
    if ran:
        stages, rounds = [*map(str.capitalize, STAGES)], len(ran[summary["baseline"]]["seconds"]["whole"])
        yield from summary["machine"]
        yield ", ".join(f"{name} {value!r}" for name, value in summary["sampling"].items())
        yield f"\nMedians of {rounds} rounds, {'in turns' if interleaved else 'one contender after another'}:\n"
        times = [[name, *_times(each), f"{each['peak_memory_mb'] / 1024:.2f} GiB"] for name, each in ran.items()]
        yield from markdown_table(["Contender", "Load", "Warm-up", *stages, "Peak memory"], times)
    if len(ran) > 1:
        yield f"\nSpeed (with its range over the rounds) and PSNR, against {summary['baseline']}:\n"
        others = [[name, *_ratios(each)] for name, each in ran.items() if name != summary["baseline"]]
        yield from markdown_table(["Contender", *stages, "Mean PSNR", "Worst"], others)
    if notes := [*_notes(measurements, ran)]:
        yield from ("", *notes)


def _times(each: dict[str, Any]) -> Iterator[str]:
    medians = [statistics.median(each["seconds"][stage]) for stage in STAGES]
    for seconds in (each["load_seconds"], each["warmup_seconds"], *medians):
        yield f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _ratios(each: dict[str, Any]) -> Iterator[str]:
    yield from (format_speedup(each["speedup"][stage]) for stage in STAGES)
    for key in ("mean", "worst"):
        yield "exact" if each["exact"] else f"{each['psnr'][key]:.1f} dB" if each["psnr"] else ""


def _notes(measurements: Sequence[Measurement], ran: dict[str, Any]) -> Iterator[str]:
    for each in measurements:
        name = each.contender.name
        options = [f"{field} {value}" for field, value in each.contender.under_test.items()] + each.offload
        if options:
            yield f"- {name} has {', '.join(options)}"
        if each.error:
            yield f"- {name} FAILED: {each.error}"
        else:
            yield from (f"- {name} warns: {text}" for text in ran[name]["warnings"])
