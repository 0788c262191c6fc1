"""`impasto tune`, which fits plans and reports their fidelity."""

from rich.console import Console
from rich.table import Table

from impasto.accelerators.forecast.plan import PlanSet
from impasto.cli.terminal import terminal
from impasto.engine.engine import Engine, open_model
from impasto.errors import RequestError
from impasto.options import ModelOptions, TuneOptions
from impasto.request import Request
from impasto.tune import report
from impasto.tune.search import Tuning, admit_goal, tune
from impasto.utils.files import check_writable, write_text


def run_tune(model: ModelOptions, request: Request, options: TuneOptions) -> None:
    with terminal() as screen:
        processor = open_model(model.given())
        counts = [{"num_inference_steps": steps} for steps in dict.fromkeys(options.num_inference_steps or ())]
        speedups = options.speedup or ()
        goals = [admit_goal(processor, request.given() | count, speedups, options.min_psnr) for count in counts or [{}]]
        if options.report and options.report.resolve() == options.output.resolve():
            raise RequestError("is the plan's own file; give another", "report")
        for path in filter(None, (options.output, options.report)):
            check_writable(path)
        screen.loading(model, processor.choose_offload(goals[0].resolved.request))
        with Engine(processor) as engine:
            tunings = tune(engine, goals, screen.progress, curve=options.report is not None)
        plans = [tuning.plan for tuning in tunings]
        (PlanSet(plans=plans) if len(plans) > 1 else plans[0]).save(options.output)
        screen.warn(*dict.fromkeys(warning for goal in goals for warning in goal.resolved.warnings))
        for tuning in tunings:
            runs = f"Fitted on {tuning.fitted_on} runs, and scored on {len(tuning.held_out)} others"
            screen.result(f"{tuning.title}. {runs}:")
            Console().print(_table(tuning))
            fewer = [rival.score.mean_psnr for rival in tuning.alternatives if rival.plan is None]
            if not fewer:
                screen.warn("this request cannot simply be run with fewer steps, so that comparison is missing")
            elif max(fewer) > tuning.best.score.mean_psnr:
                screen.warn("simply asking for fewer steps came closer to the full run than any plan did")
        if len(plans) > 1:
            flags = "--num-inference-steps and --speedup" if speedups else "--num-inference-steps"
            use = f"Use them with --cache-plan, and pick one with {flags}."
            screen.result(f"Wrote {len(plans)} plans to {options.output}. {use}")
        else:
            screen.result(f"Wrote the {tunings[0].best.method} plan to {options.output}. Use it with --cache-plan.")
        if options.report:
            write_text(options.report, report.render(tunings))
            screen.result(f"Wrote the report to {options.report}.")


def _table(tuning: Tuning) -> Table:
    table = Table(box=None)
    for index, column in enumerate(report.COLUMNS):
        table.add_column(column, justify="right" if index else "left")
    for candidate in (tuning.best, *tuning.alternatives):
        table.add_row(*report.cells(candidate), style="bold" if candidate is tuning.best else None)
    return table
