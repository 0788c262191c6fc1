"""Chooses which steps a plan computes."""

from collections.abc import Callable, Sequence

from impasto.accelerators.forecast.forecast import Bend, spread
from impasto.accelerators.forecast.plan import Plan
from impasto.tune.fit import Fit
from impasto.tune.trajectory import Trajectory

_BEND_STEP = 0.2


def first_guess(count: int, trajectories: Sequence[Trajectory]) -> list[int]:
    """Return the `count` steps that are most likely the best to compute. It takes no denoiser call."""
    return spread(count, trajectories[0].steps)


def best_fit(template: Plan, count: int, trajectories: Sequence[Trajectory], fit: Callable[[Plan], Fit | None]) -> Fit:
    """Return the closest fit found with `count` computed steps. `fit` returns None once its allowance is spent."""
    best = fit(template.model_copy(update={"computed": first_guess(count, trajectories)}))
    assert best is not None
    bend: Bend = (0.0, 0.0)
    for move in ((-1, 0), (1, 0), (0, -1), (0, 1)):
        while True:
            moved = bend[0] + move[0] * _BEND_STEP, bend[1] + move[1] * _BEND_STEP
            found = fit(template.model_copy(update={"computed": spread(count, template.steps, moved)}))
            if found is None:
                return best
            if found.closeness <= best.closeness:
                break
            best, bend = found, moved
    return best
