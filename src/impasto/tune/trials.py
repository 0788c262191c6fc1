"""Measures stacks of techniques against the full runs, and charges each measurement to the budget."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from impasto.accelerators.forecast.plan import Plan
from impasto.errors import RequestError
from impasto.tune.budget import DEFAULT_RUNS, Budget
from impasto.tune.evaluate import Evaluator, Measurement
from impasto.tune.fit import Fit
from impasto.tune.placement import best_fit, first_guess
from impasto.tune.predict import Effect, Timing, to_error
from impasto.tune.samples import Rows, Sample
from impasto.tune.techniques import FEWER_STEPS, FORECAST, Setting, Stack
from impasto.tune.trajectory import Trajectory

DEFAULT_SIZES = (12, 16)  # the fitting and the validation runs that a default budget pays for
MIN_SIZES = (2, Rows.TIMED)
_TRIAL_SHARE = 0.16  # of the budget. A stack that skips little is fitted and scored on fewer runs, to stay within it


@dataclass(frozen=True)
class Trial:
    """A stack's plan, with its runs on the first validation samples."""

    stack: Stack
    plan: Plan
    runs: list[Measurement]
    timing: Timing

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs]


class Trials:
    """The full runs for one goal, and the means to measure against them."""

    def __init__(self, evaluator: Evaluator, rows: Rows, budget: Budget, first: Measurement) -> None:
        """`first` is the full run of the first validation sample."""
        self.evaluator, self.budget = evaluator, budget
        self.fitting: list[Sample] = []
        self.validation = rows.validation(1)
        self.full_runs = [first]
        self.full = _shares(self.full_runs)
        row, processor = rows.all[0], evaluator.processor
        target = processor.target(row, row.request.but(**first.size))
        others = [processor.target(each).settings for each in rows.all]
        others = [each for k, each in enumerate(others) if each != target.settings and each not in others[:k]]
        steps = max(1, first.steps)
        self._every_step = Plan(
            fitted_for=target.model_copy(update={"others": others}),
            steps=steps,
            first_loop=steps,
            computed=[*range(steps)],
        )
        self._rows = rows
        self._most = _TRIAL_SHARE * DEFAULT_RUNS
        self._trajectories: list[Trajectory] = []
        self._fits: dict[tuple[str, int], Fit] = {}
        self._fitted: dict[Stack, Plan] = {}

    @property
    def steps(self) -> int:
        return self._every_step.steps

    @property
    def every_step(self) -> Trial:
        """The full run as a trial, to which settings can be added."""
        return Trial(Stack(None, self.steps, self.steps), self._every_step, self.full_runs, self.full)

    def run_references(self, sizes: tuple[int, int], cheapest: Stack) -> None:
        """Make the validation runs. The cheapest stack is scored on all of them, which bounds their number."""
        self._most *= sum(sizes) / sum(DEFAULT_SIZES)
        fitting, validation = self._shrunk(cheapest, sizes, self._most)
        self.fitting, self.validation = self._rows.fitting(fitting), self._rows.validation(validation)
        self.full_runs = self.evaluator.full_runs("Full runs to score against", self.validation)
        self.full = _shares(self.full_runs[: Rows.TIMED])
        self.budget.spent += validation

    def record(self) -> None:
        """Make the full runs that the forecast is fitted to. Raise a RequestError if none can be."""
        self.budget.spent += 1
        self.evaluator.trajectories(self.fitting[:1])
        self.budget.spent += len(self.fitting) - 1
        self._trajectories = self.evaluator.trajectories(self.fitting)

    def run_cost(self, stack: Stack) -> float:
        """Return the cost of one scored run. Its settings only lower that."""
        return 1 - self.full.denoise * (1 - stack.count / stack.total) + self.budget.scoring

    def cost(self, stack: Stack) -> float:
        """Return the cost of a trial, if the budget is ample."""
        return self._cost(stack, self._shrunk(stack, self._sizes(stack), self._most))

    def least_cost(self, stack: Stack) -> float:
        """Return the cost of a trial with the fewest runs."""
        return self._cost(stack, self._shrunk(stack, self._sizes(stack), 0))

    def affords(self, stack: Stack, share: float, besides: float = 0) -> bool:
        """Return whether the budget has room for at least this share of a trial's usual runs."""
        least = self._cost(stack, self._shrunk(stack, self._sizes(stack), share * self.cost(stack)))
        return least + besides <= self.budget.left

    def measure(self, stack: Stack, besides: float = 0, keep: bool = False) -> Trial:
        """Fit and score a stack, leaving `besides` in the budget. With `keep`, settings can then be tried on it."""
        fitting, validation = self._shrunk(stack, self._sizes(stack), min(self._most, self.budget.left - besides))
        if fitting:
            template = self._forecast(first_guess(stack.count, self._trajectories[:fitting]))
            self._fitted[_fitted_part(stack)] = self._fit(stack, template, fitting).plan
        return self._score(stack, self._plan(stack), validation, keep)

    def refine(self, stack: Stack) -> Trial | None:
        """Search for better steps to compute, with the rest of the budget. Return None if that finds nothing new."""
        fitting, validation = self._shrunk(stack, (len(self.fitting), len(self.validation)), self._most)
        scoring, each = validation * self.run_cost(stack), self._cost(stack, (fitting, 0))
        if self.budget.left < scoring + 2 * each:
            return None

        def fit(template: Plan) -> Fit | None:
            return self._fit(stack, template, fitting) if self.budget.left >= scoring + each else None

        trajectories = self._trajectories[:fitting]
        found = best_fit(self._forecast(first_guess(stack.count, trajectories)), stack.count, trajectories, fit).plan
        if found == self._fitted.get(_fitted_part(stack)):
            return None
        self._fitted[_fitted_part(stack)] = found
        return self._score(stack, self._plan(stack), validation)

    def effect(self, setting: Setting, base: Trial) -> Effect:
        """Measure a setting on top of `base`. Raise a RequestError if it cannot act on this model."""
        if setting.apply(base.plan) == base.plan:
            raise RequestError(f"it was tried on {base.stack.label}, which leaves it no step to act on")
        samples, before = self.validation[: Rows.TIMED], base.runs[: Rows.TIMED]
        self.budget.spent += len(samples) * self.run_cost(base.stack)
        against = base.plan if base.stack.base else None
        runs: list[Measurement] = []
        for part in (samples[:1], samples[1:]):
            runs += self.evaluator.score(f"Trying {setting.label}", setting.apply(base.plan), part, against)
            if warning := next((each for each in runs[0].warnings if each not in before[0].warnings), None):
                self.budget.spent -= (len(samples) - len(runs)) * self.run_cost(base.stack)
                raise RequestError(warning.partition(": ")[2] or warning)
        decibels = statistics.median(self.evaluator.metric.decibels(run.score) for run in runs)
        return Effect(to_error(decibels), _factors(runs, before))

    def _sizes(self, stack: Stack) -> tuple[int, int]:
        needs_fit = stack.base == FORECAST and _fitted_part(stack) not in self._fitted
        return len(self.fitting) if needs_fit else 0, len(self.validation)

    def _cost(self, stack: Stack, sizes: tuple[int, int]) -> float:
        return sum(sizes) * self.run_cost(stack) - sizes[0] * self.budget.scoring  # a fit does not use the metric

    def _shrunk(self, stack: Stack, sizes: tuple[int, int], most: float) -> tuple[int, int]:
        """Return the numbers of fitting and validation runs that cost at most `most`, or else the fewest."""
        scale = min(1.0, most / self._cost(stack, sizes) + 1e-9)
        fitting, validation = (
            max(min(size, least), math.floor(size * scale)) for size, least in zip(sizes, MIN_SIZES, strict=True)
        )
        return fitting, validation

    def _forecast(self, computed: list[int]) -> Plan:
        first_loop = self._trajectories[0].first_loop
        return self._every_step.model_copy(update={"computed": computed, "first_loop": first_loop})

    def _fit(self, stack: Stack, template: Plan, count: int) -> Fit:
        for setting in _fitted_part(stack).settings:
            template = setting.apply(template)
        key = template.model_dump_json(), count
        if key not in self._fits:
            self.budget.spent += self._cost(stack, (count, 0))
            label = f"Fitting {_fitted_part(stack).label}"
            self._fits[key] = self.evaluator.fit(label, template, self.fitting[:count], self._trajectories[:count])
        return self._fits[key]

    def _plan(self, stack: Stack) -> Plan:
        plan, settings = self._every_step, stack.settings
        if stack.base == FORECAST:
            plan, settings = self._fitted[_fitted_part(stack)], tuple(each for each in settings if not each.is_fitted)
        elif stack.base == FEWER_STEPS:
            steps = math.ceil(self.steps * stack.count / stack.total)
            shorter = {"steps": steps, "first_loop": steps, "computed": [*range(steps)]}
            plan = plan.model_copy(update=shorter | {"num_inference_steps": stack.count})
        for setting in settings:
            plan = setting.apply(plan)
        return plan

    def _score(self, stack: Stack, plan: Plan, count: int, keep: bool = False) -> Trial:
        self.budget.spent += self._cost(stack, (0, count))
        label, timed = f"Scoring {stack.label}", min(count, Rows.TIMED)
        runs = self.evaluator.score(label, plan, self.validation[:timed], keep=keep)
        runs += self.evaluator.score(label, plan, self.validation[timed:count])
        return Trial(stack, plan, runs, self.full.times(_factors(runs, self.full_runs[:count])))


def _fitted_part(stack: Stack) -> Stack:
    return replace(stack, settings=tuple(setting for setting in stack.settings if setting.is_fitted))


def _shares(runs: Sequence[Measurement]) -> Timing:
    stages = [statistics.median(getattr(run, stage) for run in runs) for stage in ("encode", "denoise", "decode")]
    return Timing(*(seconds / sum(stages) for seconds in stages))


def _factors(runs: Sequence[Measurement], before: Sequence[Measurement]) -> Timing:
    """Compare each timed run with the same sample's earlier one. Medians leave out an engine's slow first run.

    Encoding is not compared, since a prompt's later runs find it in the cache, as a new prompt would not.
    """
    pairs = list(zip(runs, before, strict=True))
    denoise, decode = (
        statistics.median((getattr(a, stage) + 1e-9) / (getattr(b, stage) + 1e-9) for a, b in pairs[: Rows.TIMED])
        for stage in ("denoise", "decode")
    )
    return Timing(1, denoise, decode, sum(run.work for run in runs) / sum(run.work for run in before))
