"""The search: it measures one choice of steps and each other technique, and then the most promising combinations."""

import itertools
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from impasto.accelerators.forecast.forecast import MIN_COMPUTED
from impasto.errors import GenerationError, ModelError, RequestError
from impasto.options import TECHNIQUES
from impasto.tune.goal import MIN_GAIN, Estimate, Goal
from impasto.tune.predict import Effect, Predictor
from impasto.tune.samples import Rows
from impasto.tune.techniques import FEW_STEPS, FEWER_STEPS, FORECAST, SETTINGS, Setting, Stack
from impasto.tune.trials import Trial, Trials

_FIRST_CUT = 5  # where the search for a floor starts, as a trial there is cheap
_MIN_FIRST_COUNT = 4  # the other techniques are tried on that stack, and need some steps to act on
_MIN_GAIN_OF_LOAD_OPTIONS = 1.1  # they bind a whole engine, so they must earn more
_MARGIN_DB, _LAST_MARGIN_DB = 0.5, 3.0  # above the floor, for a prediction; the second if a miss would leave no plan
_MAX_COUNTS = 64
_NO_ROOM = "the budget had no room to try it; give more budget_minutes"


class Search:
    """Searches for the stack that best meets a goal, within the budget of its trials."""

    def __init__(self, trials: Trials, goal: Goal, techniques: Collection[str]) -> None:
        self.trials, self.goal = trials, goal
        self.measured: dict[Stack, Trial] = {}
        self.effects: dict[Setting, Effect] = {}
        self.obstacles: dict[str, str] = {  # why each technique cannot be used
            name: "not among the techniques given" for name in TECHNIQUES if name not in techniques
        }
        self._tried: set[Stack] = set()
        self._needs_loading: set[Setting] = set()
        row = trials.validation[0].resolved
        self._totals = {FORECAST: trials.steps, FEWER_STEPS: row.request.num_inference_steps or 0}
        if trials.evaluator.processor.with_fewer_steps(row, 1) is None:
            self.obstacles.setdefault(FEWER_STEPS, "the request has its own schedule, or no count of steps")

    def run(self, sizes: tuple[int, int]) -> None:
        """Make the full runs, with up to `sizes` fitting and validation runs, and search."""
        first = list(self._first_stacks())
        self.trials.run_references(sizes, first[0] if first else self.trials.every_step.stack)
        for stack in first:
            with self._recording_obstacle(stack.base):
                if self.measured and not self.trials.affords(stack, 0):
                    raise RequestError(_NO_ROOM)
                if stack.base == FORECAST:
                    self.trials.record()
                self._tried.add(stack)
                self.measured[stack] = self.trials.measure(stack, keep=not self.measured)
        self._try_settings()
        self.improve()
        self._refine()

    def improve(self) -> None:
        """Measure the most promising stack, for as long as one promises a gain and the budget lasts."""
        while stack := self._most_promising():
            self._try(stack)
            if (best := self.best()) and not self.best(plain=True):
                self._find_fallback(best)

    def _find_fallback(self, best: Trial) -> None:
        """Look for a plan that meets the goal on an engine without the load options that `best` needs."""
        alike = self._without_loading(best.stack)  # it needs no new fit
        if not self.goal.speedup and self.trials.affords(alike, 0):
            self._try(alike)
        while not self.best(plain=True) and (stack := self._most_promising(plain=True)):
            self._try(stack)

    def fill_front(self) -> None:
        """Spend what is left on other counts of steps, for the report's chart."""
        if (best := self.best()) is None:
            return
        share = best.stack.count / best.stack.total
        for factor, base in itertools.product((1, 0.7, 1.4, 0.5), self._bases()):
            stack = Stack(base, round(share * factor * self._totals[base]), self._totals[base])
            if _fewest(base) <= stack.count < stack.total and self.trials.affords(stack, 1):
                self._try(stack)

    def best(self, plain: bool = False) -> Trial | None:
        """Return the best trial that meets the goal. A `plain` one needs no load options."""
        trials = [each for each in self.measured.values() if self._meets_goal(each)]
        best, best_plain = (
            max(some, key=lambda each: self.goal.value(self.estimate(each)), default=None)
            for some in (trials, [each for each in trials if not each.plan.load_options])
        )
        if plain or not best:
            return best_plain
        is_worth_loading = not best_plain or self.goal.is_clearly_better(*map(self.estimate, (best, best_plain)))
        return best if is_worth_loading else best_plain

    def estimate(self, trial: Trial, goal: Goal | None = None) -> Estimate:
        """Return a trial's figures. One that was scored on fewer runs is corrected for how hard those are."""
        goal = goal or self.goal
        widest = max(self.measured.values(), key=lambda each: len(each.runs)).scores
        level = goal.level(trial.scores) + min(0, goal.level(widest) - goal.level(widest[: len(trial.runs)]))
        cut, speed = 1 / trial.timing.work, trial.timing.speed
        # Skipping work cannot gain more than its cut, so such a time is noise.
        return Estimate(level, speed if trial.plan.load_options else min(speed, cut), cut)

    def predictor(self, goal: Goal | None = None) -> Predictor:
        measured = {stack: (self.estimate(trial, goal).level, trial.timing) for stack, trial in self.measured.items()}
        return Predictor(self.trials.full, measured, self.effects)

    def _meets_goal(self, trial: Trial) -> bool:
        return self.goal.is_met(self.estimate(trial))

    def _first_stacks(self) -> Iterator[Stack]:
        for base, total in self._totals.items():
            count = math.floor(total / self.goal.speedup + 1e-9) if self.goal.speedup else total // _FIRST_CUT
            count = max(count, MIN_COMPUTED if total > MIN_COMPUTED and not self.goal.speedup else _fewest(base))
            if base == FORECAST and total > FEW_STEPS and not self.goal.speedup:
                count = max(count, _MIN_FIRST_COUNT)
            if count >= total:
                self.obstacles.setdefault(base, "the run has too few steps")
            if base not in self.obstacles:
                yield Stack(base, count, total)

    def _bases(self) -> list[str]:
        return [base for base in self._totals if any(each.base == base for each in self.measured)]

    def _try_settings(self) -> None:
        trials = self.trials
        base = next(iter(self.measured.values()), trials.every_step) if trials.steps > FEW_STEPS else trials.every_step
        # Each technique is tried only if a trial of the best combination would still fit.
        cost = min(Rows.TIMED, len(trials.validation)) * trials.run_cost(base.stack)
        needed = cost + 0.6 * trials.cost(replace(base.stack, count=base.stack.count + 1)) + self._kept_back(base.stack)
        for technique, settings in SETTINGS.items():
            if technique in self.obstacles:
                continue
            with self._recording_obstacle(technique):
                for setting in settings(trials.evaluator, trials.validation[0], trials.full_runs[0], base.stack):
                    if trials.budget.left < needed:
                        raise RequestError(_NO_ROOM)
                    self._keep_if_faster(setting, base, trials.effect(setting, base))
                    if self._is_harmless(setting, base) or trials.budget.left < needed + setting.cost_of_next:
                        break
                    trials.budget.spent += setting.cost_of_next
            if any(setting.technique == technique for setting in self.effects):
                self.obstacles.pop(technique, None)

    def _keep_if_faster(self, setting: Setting, base: Trial, effect: Effect) -> None:
        gain = max(each.times(effect.factors).speed / each.speed for each in (base.timing, self.trials.full))
        if setting.apply(base.plan).load_options:
            self._needs_loading.add(setting)
            is_useful = gain > _MIN_GAIN_OF_LOAD_OPTIONS
        else:
            is_useful = effect.factors.work * MIN_GAIN < 1 and (gain > MIN_GAIN or bool(self.goal.speedup))
        if not is_useful:
            raise RequestError(f"with {setting.label}, a run had {gain:.2f} times its speed on this device")
        self.effects[setting] = effect

    def _is_harmless(self, setting: Setting, base: Trial) -> bool:
        """Return whether a setting's error is too small to matter, so that a milder one has nothing to gain."""
        level = self.estimate(base).level if self.goal.speedup and base.stack.base else None
        level = level if self.goal.speedup else self.goal.target
        return level is not None and self.effects[setting].error < 10 ** (-(level + 12) / 10)

    def _most_promising(self, plain: bool = False) -> Stack | None:
        best, predictor = self.best(plain), self.predictor()
        stacks = (each for each in self._stacks() if not plain or each == self._without_loading(each))
        estimates = {stack: predictor.estimate(stack) for stack in stacks if stack not in self._tried}
        incumbent = best and self.estimate(best)
        for stack in sorted(estimates, key=lambda stack: -self.goal.value(estimates[stack])):
            estimate = estimates[stack]
            if incumbent and not self.goal.is_clearly_better(estimate, incumbent):
                return None
            if not self.goal.is_met(replace(estimate, level=estimate.level - _MARGIN_DB)):
                continue
            besides = self._kept_back(stack)
            is_last = not best and not self.trials.affords(stack, 1, besides + self.trials.least_cost(stack))
            if is_last and not self.goal.is_met(replace(estimate, level=estimate.level - _LAST_MARGIN_DB)):
                continue
            if self.trials.affords(stack, 0.6 if best else 0, besides):
                return stack
        if (last := self._last_resort()) and self.trials.affords(last, 0):
            return last
        return None if best else self._closest(estimates, plain)

    def _closest(self, estimates: dict[Stack, Estimate], plain: bool) -> Stack | None:
        """Return the stack that comes closest to a goal that none is expected to meet, unless it was tried."""

        def closeness(estimate: Estimate) -> float:
            return max(estimate.cut, estimate.speed) if self.goal.speedup else estimate.level

        stack = max(estimates, key=lambda each: closeness(estimates[each]), default=None)
        trials = (each for each in self.measured.values() if not (plain and each.plan.load_options))
        tried = max((closeness(self.estimate(each)) for each in trials), default=-math.inf)
        return stack if stack and closeness(estimates[stack]) > tried and self.trials.affords(stack, 0) else None

    def _stacks(self) -> Iterator[Stack]:
        choices = [[None, *group] for _, group in itertools.groupby(self.effects, key=lambda each: each.technique)]
        steps = [self.trials.every_step.stack]
        for base in self._bases():
            total = self._totals[base]
            counts = {round(total ** (k / _MAX_COUNTS)) for k in range(_MAX_COUNTS)} | {*range(min(total, _MAX_COUNTS))}
            counts |= {each.count + change for each in self._tried if each.base == base for change in (-1, 0, 1)}
            steps += [Stack(base, count, total) for count in sorted(counts) if _fewest(base) <= count < total]
        for stack, settings in itertools.product(steps, itertools.product(*choices)):
            if (stack := replace(stack, settings=tuple(filter(None, settings)))).techniques:
                yield stack

    def _refine(self) -> None:
        """Look for better placed steps: for more fidelity at a speedup, or to do with one step fewer at a floor."""
        if (best := self.best()) is None or best.stack.base != FORECAST:
            return
        stack = best.stack if self.goal.speedup else replace(best.stack, count=best.stack.count - 1)
        if stack.count < MIN_COMPUTED:
            return
        with self._recording_obstacle(None):
            trial, before = self.trials.refine(stack), self.measured.get(stack)
            if trial and (not before or (self._meets_goal(trial) and self._level(trial) > self._level(before))):
                self._tried.add(stack)
                self.measured[stack] = trial

    def _level(self, trial: Trial) -> float:
        return self.estimate(trial).level

    def _try(self, stack: Stack) -> None:
        if stack in self._tried or not stack.techniques:
            return
        self._tried.add(stack)
        with self._recording_obstacle(None):
            self.measured[stack] = self.trials.measure(stack, self._kept_back(stack))

    def _without_loading(self, stack: Stack) -> Stack:
        return replace(stack, settings=tuple(each for each in stack.settings if each not in self._needs_loading))

    def _last_resort(self) -> Stack | None:
        """Return the stack that leaves out only one step, while a floor is not met without load options."""
        if self.goal.speedup or self.best(plain=True) or not (bases := self._bases()):
            return None
        stack = Stack(bases[0], self._totals[bases[0]] - 1, self._totals[bases[0]])
        return None if stack in self._tried else stack

    def _kept_back(self, stack: Stack) -> float:
        """Return the cost that a trial must leave in the budget, so that a wrong guess does not end in a refusal."""
        last = self._last_resort()
        return self.trials.least_cost(last) if last and last != stack else 0

    @contextmanager
    def _recording_obstacle(self, technique: str | None) -> Iterator[None]:
        """Go on without what the model refuses, or diverges under, and keep the reason for the user."""
        try:
            yield
        except (RequestError, GenerationError, ModelError) as error:
            self.obstacles[technique or "a combination"] = getattr(error, "reason", str(error))


def _fewest(base: str) -> int:
    return MIN_COMPUTED if base == FORECAST else 1
