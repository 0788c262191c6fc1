"""A whole tuning, for `impasto tune` and `Engine.tune`: its goals, their budgets and its files."""

import logging
import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from impasto.accelerators.forecast.plan import Plan, PlanSet
from impasto.engine.engine import Engine
from impasto.engine.processor import RequestProcessor
from impasto.errors import ImpastoWarning, RequestError
from impasto.models.sampling.arguments import as_request_fields
from impasto.options import TECHNIQUES, TuneOptions
from impasto.request import Request
from impasto.tune import report
from impasto.tune.budget import DEFAULT_RUNS, Budget, TimeBudget
from impasto.tune.claim import MAX_RUNS_UNASKED, choose_test, cost_of, establish, least_cost, reserve_test
from impasto.tune.coverage import CoverageTest
from impasto.tune.engines import Engines
from impasto.tune.evaluate import Evaluator, Measurement, Progress
from impasto.tune.goal import Goal
from impasto.tune.metrics import metric_named
from impasto.tune.results import Tuning
from impasto.tune.samples import Rows, admit_rows, read_requests
from impasto.tune.search import Search
from impasto.tune.store import Store
from impasto.tune.summary import EXAMPLES, summarize
from impasto.tune.trials import DEFAULT_SIZES, Trials
from impasto.utils.files import check_writable, write_text

_log = logging.getLogger(__name__)
_MIN_RUNS = 14  # the fewest full runs, and a few trials on them
_SCORED_RUNS = 100  # about the most in a default search, as a trial's runs cost less than full ones
_MAX_SCALE = 4  # of the default numbers of runs, however long the budget


class Tuner:
    """Finds a plan for each step count and goal. Creating it validates them, which needs no weights."""

    def __init__(
        self,
        processor: RequestProcessor,
        common: Request,
        options: TuneOptions,
        requests: Sequence[Mapping[str, object]] | None = None,
        saves_plan: bool = True,
    ) -> None:
        """`common` holds for every row. `requests` are rows in memory, in place of the file in `options`."""
        self._started = time.monotonic()
        self._processor, self._options, self._saves_plan = processor, options, saves_plan
        given = read_requests(common, options.requests if requests is None else requests)
        counts = [{"num_inference_steps": steps} for steps in dict.fromkeys(options.num_inference_steps or ())]
        if counts and any("num_inference_steps" in row.values for row in given):
            raise RequestError("is set by the rows too; drop one", "num_inference_steps")
        self.rows = [
            admit_rows(processor, [replace(row, values=row.values | count) for row in given], bool(options.coverage))
            for count in counts or [{}]
        ]
        metric = metric_named(options.metric, options.metric_model, self.rows[0].all[0].signature.kind)
        if options.min_score is not None:
            metric.check_floor(options.min_score)
        confidence = options.confidence or Goal.confidence
        self._goals = [Goal(metric, speedup) for speedup in dict.fromkeys(options.speedup or ())]
        self._goals = self._goals or [Goal(metric, None, options.floor, options.coverage, confidence)]
        self._check_test_size()
        self._report_runs = EXAMPLES if options.report else 0
        if options.report and saves_plan and options.report.resolve() == options.output.resolve():
            raise RequestError("is the plan's own file; give another", "report")
        for path in filter(None, (options.output if saves_plan else None, options.report)):
            check_writable(path)

    def run(self, progress: Progress, say: Callable[[str], None], resident: Engine | None = None) -> list[Tuning]:
        """Tune, and write the files. `resident` is an engine that has the model loaded already."""
        store = Store(self._processor)
        with closing(Engines(self._processor, self.rows[0], resident)) as engines:
            evaluator = Evaluator(engines, store, self._goals[0].metric, progress)
            # One run at each step count comes first, so that what is out of reach is refused before the long work.
            firsts = [evaluator.full_runs("A first full run", rows.validation(1))[0] for rows in self.rows]
            tasks = [(rows, first, goal) for rows, first in zip(self.rows, firsts, strict=True) for goal in self._goals]
            say(self._estimate(evaluator, tasks))
            if store.is_lasting:
                say(f"If you stop it, the same command resumes from the results that it keeps in {store.folder}.")
            tunings = [self._tune(evaluator, *task, len(tasks) - done) for done, task in enumerate(tasks)]
            if self._saves_plan:
                plans_of(tunings).save(self._options.output)
            if self._options.report:
                write_text(self._options.report, report.render(tunings))
        say(f"Tuning took {_duration(time.monotonic() - self._started)}.")
        return tunings

    def _check_test_size(self) -> None:
        goal = self._goals[0]
        if goal.coverage and not self._options.budget_minutes:
            runs = CoverageTest.for_attempt(0, goal.coverage, goal.confidence, 0).runs
            if runs > MAX_RUNS_UNASKED:
                cause = f"{goal.coverage:g} takes {runs:,} test runs or more"
                raise RequestError(f"{cause}; lower it, or give budget_minutes that pay for them", "coverage")

    def _estimate(self, evaluator: Evaluator, tasks: Sequence[tuple[Rows, Measurement, Goal]]) -> str:
        """Refuse a goal that is out of reach, or that the budget cannot pay for, and describe the time to come."""
        seconds = least = 0.0
        for rows, first, goal in tasks:
            steps = max(first.steps, rows.all[0].request.num_inference_steps or 1)
            if (goal.speedup or 0) > max(steps, 4):  # with so few steps, other techniques make up most of the gain
                raise RequestError(f"a run of {steps} steps is too short for that; ask for at most {steps}", "speedup")
            # The goals of one step count share their full runs.
            stored = _stored(evaluator, rows) if goal is self._goals[0] else sum(DEFAULT_SIZES)
            scoring = evaluator.scoring_seconds(rows.validation(1)[0]) / first.seconds
            runs = _default_runs(rows) - stored + _SCORED_RUNS * scoring + self._report_runs
            fewest = max(_MIN_RUNS - stored, _MIN_RUNS / 2) + 2 * Rows.TIMED * scoring + self._report_runs
            if goal.coverage:
                runs += cost_of(choose_test(goal, Budget(runs), 0), scoring)
                fewest += least_cost(goal, 0, scoring)
            seconds, least = seconds + runs * first.seconds, least + fewest * first.seconds
        one = f"A full run takes {_duration(tasks[0][1].seconds)}"
        if (minutes := self._options.budget_minutes) is None:
            return f"{one}, so tuning will take up to about {_duration(seconds)}."
        if (least := least + time.monotonic() - self._started) > 60 * minutes:
            claim = " with the runs that the coverage needs" if self._goals[0].coverage else ""
            raise RequestError(
                f"is too little. {one}, and the smallest tuning{claim} takes {_duration(least)}; give "
                f"{math.ceil(1.2 * least / 6) / 10:g} or more",
                "budget_minutes",
            )
        return f"{one}. Tuning will take up to {_duration(60 * minutes)}, where the default is {_duration(seconds)}."

    def _tune(self, evaluator: Evaluator, rows: Rows, first: Measurement, goal: Goal, goals_left: int) -> Tuning:
        budget = self._budget(evaluator, rows, goals_left)
        if goal.coverage and isinstance(budget, TimeBudget):
            reserve_test(goal, budget, 0)
        search = Search(Trials(evaluator, rows, budget, first), goal, self._options.techniques or TECHNIQUES)
        search.run(_sizes(rows, budget, _stored(evaluator, rows)))
        if self._options.report:
            search.fill_front()
        if (best := search.best()) is None:
            raise _out_of_reach(search, self._options)
        claim = establish(search, rows) if goal.coverage else None
        return summarize(search, claim.trial if claim else best, claim, rows.test_rows, bool(self._options.report))

    def _budget(self, evaluator: Evaluator, rows: Rows, goals_left: int) -> Budget:
        if (minutes := self._options.budget_minutes) is None:
            return Budget(_default_runs(rows))
        samples = rows.validation(min(Rows.TIMED, (_asked_sizes(rows) or DEFAULT_SIZES)[1]))
        runs = evaluator.full_runs("Timing the full runs", samples)
        # Rows may differ in size, and an engine's first run is slow.
        seconds = statistics.fmean(run.seconds for run in runs[1:] or runs)
        scoring, now = evaluator.scoring_seconds(samples[0]), time.monotonic()
        # The report is made last, for all the goals.
        end = self._started + 60 * minutes - self._report_runs * seconds * len(self.rows) * len(self._goals)
        return TimeBudget(now + (end - now) / goals_left, seconds, scoring)


def tune_engine(engine: Engine, values: Mapping[str, object]) -> Plan | PlanSet:
    """Do the work of `Engine.tune`. Its messages go to this module's logger."""
    own = TuneOptions.pick(values)
    requests = own.pop("requests") if isinstance(own.get("requests"), list | tuple) else None
    common = Request.parse(as_request_fields({k: v for k, v in values.items() if k not in TuneOptions.model_fields}))
    tuner = Tuner(engine.processor, common, TuneOptions.parse(own), requests, own.get("output") is not None)
    tunings = tuner.run(lambda label, done: None, _log.info, engine)
    for tuning in tunings:
        _log.info("%s: %s", tuning.title, " ".join(tuning.summary))
    for warning in dict.fromkeys(warning for tuning in tunings for warning in tuning.warnings):
        warnings.warn(warning, ImpastoWarning, stacklevel=3)
    return plans_of(tunings)


def plans_of(tunings: Sequence[Tuning]) -> Plan | PlanSet:
    plans = [tuning.best.plan for tuning in tunings]
    return PlanSet(plans=plans) if len(plans) > 1 else plans[0]


def _asked_sizes(rows: Rows) -> tuple[int, int] | None:
    outputs = rows.all[0].asked.num_outputs_per_prompt
    return rows.sizes(outputs) if outputs else None


def _default_runs(rows: Rows) -> float:
    return DEFAULT_RUNS * max(1, sum(_asked_sizes(rows) or ()) / sum(DEFAULT_SIZES))


def _sizes(rows: Rows, budget: Budget, stored: int) -> tuple[int, int]:
    """Return the numbers of fitting and validation runs: in proportion to the budget, unless the user set them."""
    runs = budget.left if budget.left >= DEFAULT_RUNS else min(DEFAULT_RUNS, budget.left + stored)
    sizes = _asked_sizes(rows) or DEFAULT_SIZES
    scale = min(runs / DEFAULT_RUNS * sum(DEFAULT_SIZES) / sum(sizes), 1 if _asked_sizes(rows) else _MAX_SCALE)
    return max(1, round(sizes[0] * scale)), max(1, round(sizes[1] * scale))


def _stored(evaluator: Evaluator, rows: Rows) -> int:
    """Count the full runs of a default tuning that are on the disk."""
    return sum(map(evaluator.is_stored, [*rows.fitting(DEFAULT_SIZES[0]), *rows.validation(DEFAULT_SIZES[1])]))


def _out_of_reach(search: Search, options: TuneOptions) -> RequestError:
    goal, estimates = search.goal, [search.estimate(trial) for trial in search.measured.values()]
    field = "speedup" if goal.speedup else "min_psnr" if options.min_psnr else "min_score"
    if not estimates:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in search.obstacles.items())
        return RequestError(f"no technique speeds this model up ({reasons})", field)
    if goal.speedup:
        aim, best = f"{goal.speedup:g}x", f"{max(max(each.cut, each.speed) for each in estimates):.2f}x"
    else:
        level = max(each.level for each in estimates)
        aim, best = (goal.metric.text(score) for score in (goal.floor or 0, goal.metric.from_decibels(level)))
        aim += f" at a coverage of {goal.coverage:g}" if goal.coverage else ""
    return RequestError(f"no plan reaches {aim}, and the best gave {best}; ask for less, or give more time", field)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
