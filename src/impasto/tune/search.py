"""The search of `impasto tune`: it chooses which plans to try, and which to keep."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from impasto.accelerators.forecast.forecast import EVEN, MIN_COMPUTED, MIN_STEPS, Bend, budget, spread
from impasto.accelerators.forecast.plan import Plan
from impasto.engine.engine import Engine
from impasto.engine.processor import RequestProcessor
from impasto.errors import GenerationError, RequestError
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import ACCELERATOR_FIELDS, Request
from impasto.result import check_savable
from impasto.tune.evaluate import Candidate, Evaluator, Reporter, train_test_split
from impasto.tune.fit import Fit

_SEEDS_WITHOUT_PROMPTS = 16
_BEND_STEP = 0.2
_MAX_BEND_STEPS = 4
_FINALISTS = 2


@dataclass(frozen=True)
class Goal:
    """What to tune for at one step count: given speedups, or a minimum PSNR."""

    resolved: ResolvedRequest
    speedups: Sequence[float]  # empty if min_psnr is given
    min_psnr: float | None


@dataclass(frozen=True)
class Tuning:
    """The result for one speedup or minimum PSNR: the best candidate, and what the report shows beside it."""

    best: Candidate
    alternatives: list[Candidate]  # the unfitted rule and fewer steps, at the same cut
    curve: list[Candidate]  # the best of each method at each cut that was tried
    fitted_on: int  # the number of runs
    held_out: list[Request]
    thumbnails: list[Image.Image]  # of the full runs

    @property
    def title(self) -> str:
        steps, speedup = self.plan.fitted_for.num_inference_steps or self.plan.steps, self.plan.speedup
        return f"{steps} steps" + (f" at {speedup:g}x" if speedup else "")

    @property
    def plan(self) -> Plan:
        assert self.best.plan is not None
        return self.best.plan


def admit_goal(
    processor: RequestProcessor, values: Mapping[str, object], speedups: Sequence[float], min_psnr: float | None
) -> Goal:
    """Validate the goal for one step count. That needs no weights."""
    request = Request.parse(values)
    if bool(speedups) == (min_psnr is not None):
        raise RequestError("give one goal: either speedup or min_psnr")
    if 1 in speedups:
        raise RequestError("must be above 1 for there to be anything to tune", "speedup")
    for field in ACCELERATOR_FIELDS:
        if getattr(request, field) is not None:
            raise RequestError("tuning chooses among the built-in accelerators by itself; drop it", field)
    defaults = {"seed": 0}
    if request.prompt is None and request.prompt_path is None:
        defaults["num_outputs_per_prompt"] = _SEEDS_WITHOUT_PROMPTS
    resolved = processor.admit(defaults | request.given() | {"speedup": 1})
    check_savable(resolved.request)
    train_test_split(resolved.request)
    return Goal(resolved, list(dict.fromkeys(speedups)), min_psnr)


def tune(
    engine: Engine, goals: Sequence[Goal], report: Reporter = lambda label, done: None, curve: bool = False
) -> list[Tuning]:
    """Return a Tuning for each speedup of each goal, in order. With `curve`, also measure a few other cuts."""
    # Each makes one run first, so that a goal out of reach is refused before the long work begins.
    evaluators = [_evaluator_for(engine, goal, report) for goal in goals]
    return [tuning for goal in goals for tuning in _tune(evaluators.pop(0), goal, curve)]


def _evaluator_for(engine: Engine, goal: Goal, report: Reporter) -> Evaluator:
    evaluator = Evaluator(engine, goal.resolved, report)
    most = evaluator.steps / MIN_COMPUTED
    if evaluator.steps < MIN_STEPS or max(goal.speedups, default=1) > most:
        remedy = "use it as it is" if evaluator.steps < MIN_STEPS else f"ask for at most {math.floor(most * 10) / 10:g}"
        raise RequestError(f"a run of {evaluator.steps} steps is too short to gain that from a plan; {remedy}")
    return evaluator


def _tune(evaluator: Evaluator, goal: Goal, curve: bool) -> list[Tuning]:
    """Tune one goal. Its speedups share the full runs, and every fit and score."""
    evaluator.run_references()
    search = _Search(evaluator)
    tunings = []
    for speedup in goal.speedups or [0]:
        count = search.for_speedup(speedup) if speedup else search.for_floor(goal.min_psnr or 0)
        search.block_cache(count)
        search.baseline(count)
        best = search.best(count)
        assert best.plan is not None
        best = replace(best, plan=best.plan.model_copy(update={"speedup": speedup or None}))
        others = [c for c in search.leaders(count) if c.method != best.method]
        tunings.append(Tuning(best, others, [], len(evaluator.trajectories), evaluator.held_out, evaluator.thumbnails))
    if curve:
        for factor in (0.7, 1.4, 2) if len(tunings) == 1 else ():
            search.even(min(max(round(count * factor), MIN_COMPUTED), evaluator.steps - 1))
        for tried in search.scored:
            search.baseline(tried)
    points = [c for tried in sorted(search.scored) for c in search.leaders(tried)]
    return [replace(tuning, curve=points) for tuning in tunings]


class _Search:
    """Searches over the number of computed steps and their spacing, and keeps every candidate that it scores."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.scored: dict[int, list[Candidate]] = {}  # by the number of steps that they set out to compute
        self._evaluator = evaluator
        self._fits: dict[tuple[int, ...], Fit] = {}
        self._refined: set[int] = set()
        self._min_cut = 0.0

    def for_speedup(self, speedup: float) -> int:
        """Return the largest number of computed steps that reaches `speedup`."""
        self._min_cut = speedup - 1e-6
        # A change of transformer forces a step, and steps may differ in their calls, so the cut is measured.
        for count in range(budget(self._evaluator.steps, speedup), MIN_COMPUTED - 1, -1):
            self.even(count)
            if self._plans(count):
                self.refine(count)
                return count
        raise GenerationError(f"no plan cuts this model's work by {speedup:g}x; ask for less")

    def for_floor(self, floor: float) -> int:
        """Return the smallest number of computed steps whose mean PSNR reaches `floor`."""

        def psnr(count: int) -> float:
            return max((plan.score.mean_psnr for plan in self._plans(count)), default=-math.inf)

        fails, passes = MIN_COMPUTED - 1, self._evaluator.steps
        while passes - fails > 1:
            count = min(max(round(math.sqrt(fails * passes)), fails + 1), passes - 1)
            self.even(count)
            fails, passes = (fails, count) if psnr(count) >= floor else (count, passes)
        while passes > MIN_COMPUTED:  # better placed steps may do with fewer
            self.refine(passes - 1)
            if psnr(passes - 1) < floor:
                break
            passes -= 1
        if passes == self._evaluator.steps:
            closest = max(map(psnr, self.scored))
            raise RequestError(
                f"no plan reaches {floor:g} dB, and the best gave {closest:.1f}; ask for less", "min_psnr"
            )
        return passes

    def even(self, count: int) -> None:
        """Score `count` evenly spaced steps, with and without fitted weights."""
        if count not in self.scored:
            self.scored[count] = []
            for weighted in (False, True):
                self._keep(count, self._evaluator.score_plan(self._fit(count, EVEN), weighted))

    def refine(self, count: int) -> None:
        """Shift the computed steps, along one axis of `Bend` at a time, for as long as the fit gets closer."""
        self.even(count)
        if count in self._refined:
            return
        self._refined.add(count)
        bend = EVEN
        for axis in (0, 1):
            for sign in (-1, 1):
                start = bend
                for _ in range(_MAX_BEND_STEPS):
                    moved = (bend[0] + sign * _BEND_STEP * (axis == 0), bend[1] + sign * _BEND_STEP * (axis == 1))
                    if self._fit(count, moved).closeness <= self._fit(count, bend).closeness:
                        break
                    bend = moved
                if bend != start:
                    break
        even = self._fit(count, EVEN)
        others = [fit for steps, fit in self._fits.items() if len(steps) == count and fit.computed != even.computed]
        for fit in sorted(others, key=lambda fit: -fit.closeness)[:_FINALISTS]:
            self._keep(count, self._evaluator.score_plan(fit, weighted=True))
        if even.has_branches:  # they bring the latents closer, but with few runs to fit on not always the pixels
            without_gaps = self._evaluator.fit(count, bend, branches=False)
            self._keep(count, self._evaluator.score_plan(without_gaps, weighted=True))

    def block_cache(self, count: int) -> None:
        """Score the block cache, at no more work than the best forecast does."""
        cut = self._min_cut or self.best(count).score.cut
        for order in (1, 2):
            candidate = self._evaluator.score_block_cache(cut, order)
            self._keep(count, candidate if candidate and candidate.score.cut >= cut - 1e-6 else None)

    def baseline(self, count: int) -> None:
        if all(candidate.plan for candidate in self.scored[count]):
            self._keep(count, self._evaluator.score_fewer_steps(self._evaluator.steps / count))

    def best(self, count: int) -> Candidate:
        return max(self._plans(count), key=lambda candidate: candidate.score.mean_psnr)

    def leaders(self, count: int) -> list[Candidate]:
        """Return the best candidate of each method."""
        ranked = sorted(self.scored[count], key=lambda candidate: candidate.score.mean_psnr)
        return list({candidate.method: candidate for candidate in ranked}.values())[::-1]

    def _plans(self, count: int) -> list[Candidate]:
        return [c for c in self.scored[count] if c.plan and c.score.cut > 1 and c.score.cut >= self._min_cut]

    def _keep(self, count: int, candidate: Candidate | None) -> None:
        if candidate:
            self.scored[count].append(candidate)

    def _fit(self, count: int, bend: Bend) -> Fit:
        steps = tuple(spread(count, self._evaluator.steps, bend))
        if steps not in self._fits:
            self._fits[steps] = self._evaluator.fit(count, bend)
        return self._fits[steps]
