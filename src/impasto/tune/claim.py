"""Tests the claim of `--coverage` on runs that had no part in fitting or choosing."""

from dataclasses import dataclass, replace

from impasto.errors import RequestError
from impasto.tune.budget import DEFAULT_RUNS, Budget, TimeBudget
from impasto.tune.coverage import CoverageTest
from impasto.tune.evaluate import Measurement
from impasto.tune.goal import Goal
from impasto.tune.samples import Rows, Sample
from impasto.tune.search import Search
from impasto.tune.trials import Trial

MAX_RUNS_UNASKED = 1000  # a longer test needs budget_minutes
_ATTEMPTS = 4
_MAX_MISSES = 4
_GROUP = 8  # runs between looks at whether the test has failed already
_RUN_COST = 1.4  # a full run and the plan's, before the plan is known


@dataclass(frozen=True)
class Claim:
    """A plan that passed its test, and the runs that it passed on."""

    trial: Trial
    samples: list[Sample]
    runs: list[Measurement]
    attempt: int
    fallback: "Claim | None" = None


def choose_test(goal: Goal, budget: Budget, attempt: int) -> CoverageTest:
    """Return an attempt's test. One that allows more misses takes more runs, and passes faster plans."""
    assert goal.coverage is not None
    tests = [CoverageTest.for_attempt(attempt, goal.coverage, goal.confidence, k) for k in range(_MAX_MISSES + 1)]
    if not isinstance(budget, TimeBudget):
        # A failure shows that the model has rare bad outputs, which a short test cannot tell from frequent ones.
        return tests[min(attempt + 1, _MAX_MISSES)]
    chosen = tests[0]
    for test in tests:  # half of the time stays for the search, or for another attempt
        chosen = test if 2 * cost_of(test, budget.scoring) <= budget.left else chosen
    return chosen


def cost_of(test: CoverageTest, scoring: float) -> float:
    return test.runs * (_RUN_COST + scoring)


def least_cost(goal: Goal, attempt: int, scoring: float) -> float:
    """Return what pays for an attempt's shortest test, however slow the plan."""
    assert goal.coverage is not None
    return CoverageTest.for_attempt(attempt, goal.coverage, goal.confidence, 0).runs * (2 + scoring)


def reserve_test(goal: Goal, budget: TimeBudget, attempt: int) -> None:
    """Keep the time for an attempt's test from the search that comes before it."""
    usual = cost_of(choose_test(goal, budget, attempt), budget.scoring)
    budget.reserved = max(usual, least_cost(goal, attempt, budget.scoring))


def establish(search: Search, rows: Rows) -> Claim:
    """Test the search's best plan. If it fails, choose a more faithful one, and test that on new runs."""
    goal, budget, used = search.goal, search.trials.budget, 0
    assert goal.floor is not None
    outcome = "no plan is faithful enough to be tested"
    for attempt in range(_ATTEMPTS):
        if (best := search.best()) is None:
            break
        budget.reserved = 0
        test = choose_test(goal, budget, attempt)
        if isinstance(budget, TimeBudget) and budget.left < test.runs * (1 + search.trials.run_cost(best.stack)):
            raise RequestError(
                f"ended before the coverage was established, which takes {test.runs} more runs; give more, and tuning "
                "resumes",
                "budget_minutes",
            )
        samples = rows.test(used, test.runs)
        runs = _run(search, best, samples, test)
        used += len(runs)
        if len(misses := _misses(goal, runs)) <= test.misses:
            return Claim(best, samples, runs, attempt, _fallback(search, best, samples, test, attempt))
        outcome = f"with {best.stack.label}, {len(misses)} of {len(runs)} test runs fell below the floor"
        mean = search.estimate(best, replace(goal, coverage=None)).level
        search.goal = goal.after_failure(mean, len(misses) / len(runs))
        if isinstance(budget, TimeBudget):
            reserve_test(goal, budget, attempt + 1)
        else:
            budget.total = budget.spent + DEFAULT_RUNS / 3
        search.improve()
    raise RequestError(f"could not be established: {outcome}; lower it or the floor", "coverage")


def _fallback(search: Search, best: Trial, samples: list[Sample], test: CoverageTest, attempt: int) -> Claim | None:
    """Test the best plan without load options too. It was chosen before these runs, so they are fresh to it."""
    plain, budget = search.best(plain=True), search.trials.budget
    if plain is None or plain is best:
        return None
    if isinstance(budget, TimeBudget) and budget.left < test.runs * search.trials.run_cost(plain.stack):
        return None
    runs = _run(search, plain, samples, test)
    return Claim(plain, samples, runs, attempt) if len(_misses(search.goal, runs)) <= test.misses else None


def _run(search: Search, trial: Trial, samples: list[Sample], test: CoverageTest) -> list[Measurement]:
    """Score the test's runs, until they are all done or too many have missed."""
    trials, runs = search.trials, list[Measurement]()
    # Another engine takes long to load, so its runs are not interleaved with the full ones.
    size = len(samples) if trial.plan.load_options else _GROUP
    while len(runs) < len(samples) and len(_misses(search.goal, runs)) <= test.misses:
        group = samples[len(runs) : len(runs) + size]
        progress = f"from run {len(runs) + 1} of {len(samples)}"
        trials.evaluator.score(f"Full runs to test against, {progress}", None, group, keep=True)
        runs += trials.evaluator.score(f"Testing {trial.stack.label}, {progress}", trial.plan, group)
    return runs


def _misses(goal: Goal, runs: list[Measurement]) -> list[float]:
    assert goal.floor is not None
    return [run.score for run in runs if run.score < goal.floor]
