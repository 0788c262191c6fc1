"""`impasto tune`."""

from rich.console import Console
from rich.table import Table

from impasto.cli.terminal import terminal
from impasto.engine.engine import Engine, open_model
from impasto.errors import RequestError
from impasto.files import check_writable, write_text
from impasto.options import ModelOptions, TuneOptions
from impasto.request import Request
from impasto.tune import report
from impasto.tune.search import Tuning, admit_goal, tune


def run_tune(model: ModelOptions, request: Request, options: TuneOptions) -> None:
    with terminal() as screen:
        admission = open_model(model.given())
        goal = admit_goal(admission, request.given(), options.min_psnr)
        if options.report and options.report.resolve() == options.output.resolve():
            raise RequestError("is the plan's own file; give another", "report")
        for path in filter(None, (options.output, options.report)):
            check_writable(path)
        with Engine(admission) as engine:
            tuning = tune(engine, goal, screen.progress, curve=options.report is not None)
        tuning.plan.save(options.output)
        screen.warn(*goal.call.warnings)
        screen.result(f"Fitted on {tuning.fitted_on} runs, and scored on {len(tuning.held_out)} others:")
        Console().print(_table(tuning))
        if any(rival.score.mean_psnr > tuning.best.score.mean_psnr for rival in tuning.rivals if rival.plan is None):
            screen.warn("simply asking for fewer steps came closer to the full run than any plan did")
        if all(rival.plan for rival in tuning.rivals):
            screen.warn("this request cannot simply be run with fewer steps, so that comparison is missing")
        screen.result(f"Wrote the {tuning.best.method} plan to {options.output}. Use it with --cache-plan.")
        if options.report:
            write_text(options.report, report.render(tuning))
            screen.result(f"Wrote the report to {options.report}.")


def _table(tuning: Tuning) -> Table:
    table = Table(box=None)
    for index, column in enumerate(report.COLUMNS):
        table.add_column(column, justify="right" if index else "left")
    for candidate in (tuning.best, *tuning.rivals):
        table.add_row(*report.cells(candidate), style="bold" if candidate is tuning.best else None)
    return table
