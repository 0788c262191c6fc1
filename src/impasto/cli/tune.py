"""`impasto tune`, which searches for plans and reports their fidelity."""

from impasto.cli.terminal import Terminal, table, terminal
from impasto.engine.open_model import open_model
from impasto.options import ModelOptions, TuneOptions
from impasto.request import Request
from impasto.tune.results import Tuning
from impasto.tune.tuner import Tuner


def run_tune(model: ModelOptions, request: Request, options: TuneOptions) -> None:
    with terminal() as screen:
        processor = open_model(model.given())
        tuner = Tuner(processor, request, options)
        screen.warn(*(warning for rows in tuner.rows for row in rows.all for warning in row.warnings))
        screen.loading(model, processor.choose_offload(tuner.rows[0].largest))
        tunings = tuner.run(screen.progress, screen.say)
        for tuning in tunings:
            screen.warn(*tuning.warnings)
            _show(tuning, screen)
        if len(tunings) > 1:
            flags = "--num-inference-steps and --speedup" if options.speedup else "--num-inference-steps"
            use = f"Use them with --cache-plan, and pick one with {flags}."
            screen.result(f"Wrote {len(tunings)} plans to {options.output}. {use}")
        else:
            screen.result(f"Wrote the plan to {options.output}. Use it with --cache-plan.")
        if options.report:
            screen.result(f"Wrote the report to {options.report}.")


def _show(tuning: Tuning, screen: Terminal) -> None:
    metric = tuning.metric
    rows = [["Candidate", "Measured speed", "Work cut", f"Mean {metric.title}", f"Worst {metric.title}", "Runs"]]
    for candidate in sorted(tuning.candidates, key=lambda each: each.score.speed):
        score = candidate.score
        figures = [
            f"{score.speed:.2f}x",
            f"{score.cut:.2f}x",
            metric.text(score.mean or 0),
            metric.text(score.worst or 0),
        ]
        chosen = " (chosen)" if candidate.label == tuning.best.label else ""
        rows.append([candidate.label + chosen, *figures, str(score.samples)])
    by_reason: dict[str, list[str]] = {}
    for technique, reason in tuning.not_used.items():
        by_reason.setdefault(reason, []).append(technique)
    unused = [f"  {', '.join(techniques)}: {reason}" for reason, techniques in by_reason.items()]
    for line in (f"{tuning.title}:", *table(rows), "Not used:", *unused, *tuning.summary):
        screen.result(line)
