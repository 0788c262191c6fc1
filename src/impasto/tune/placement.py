"""Chooses which steps a plan computes: a first guess from the trajectories alone, then a search by fitting."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence

import torch

from impasto.accelerators.forecast.forecast import spread
from impasto.accelerators.forecast.plan import Plan
from impasto.tune.fit import LONG_RUN, Fit, first_timestep, timestep_shift
from impasto.tune.trajectory import Trajectory

_MAX_STEPS = 128  # the table of errors grows with the cube of this
_EARLY_WEIGHT = 0.75  # at 1, an error counts relative to the signal that the latent has by then; at 0, to all of it
_EARLY_WEIGHT_STEP = 0.25
_BEND_STEP = 0.2
_MAX_MOVES = 4  # in one direction
_TINY = 1e-12

# Moves from the first guess: of the first timestep, of the steps towards the end, and of the steps towards the middle.
_Moves = tuple[int, ...]


def first_guess(count: int, trajectories: Sequence[Trajectory]) -> list[int]:
    """Return the `count` steps that are most likely the best to compute. It takes no denoiser call."""
    return _choose_steps(count, trajectories, 0, 0)


def best_fit(template: Plan, count: int, trajectories: Sequence[Trajectory], fit: Callable[[Plan], Fit | None]) -> Fit:
    """Return the closest fit found with `count` computed steps. `fit` returns None once its allowance is spent."""

    def proposal(moves: _Moves) -> Plan:
        computed = _choose_steps(count, trajectories, *moves[1:])
        usual = first_timestep(computed, trajectories)
        step = max(0, usual + moves[0] * max(1, usual // 3))
        shift = None if step == usual else timestep_shift(step, trajectories)
        return template.model_copy(update={"computed": computed, "first_timestep_shift": shift})

    moves: _Moves = (0, 0, 0)
    tried = [proposal(moves)]
    best = fit(tried[0])
    assert best is not None
    for axis, sign in itertools.product(range(len(moves)), (-1, 1)):
        moved = moves
        for _ in range(_MAX_MOVES):
            moved = tuple(value + sign * (number == axis) for number, value in enumerate(moved))
            if (plan := proposal(moved)) in tried:
                continue
            tried.append(plan)
            if (found := fit(plan)) is None:
                return best
            if not _is_better(found, best):
                break
            best, moves = found, moved
    return best


def _is_better(found: Fit, best: Fit) -> bool:
    """Return whether a fit gains more than the standard error of its gain. A few runs often favour one by chance."""
    gains = [new - old for new, old in zip(found.scores, best.scores, strict=True)]
    return statistics.fmean(gains) > (statistics.stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else 0)


def _choose_steps(count: int, trajectories: Sequence[Trajectory], later: int, inward: int) -> list[int]:
    first = trajectories[0]
    count = max(count, len(first.starts))
    alike = [each for each in trajectories if each.latents.keys() == first.latents.keys()]  # a fit refuses the others
    # No jump can predict fresh noise, so its error says little about the steps.
    if not first.is_stochastic and LONG_RUN <= first.steps <= _MAX_STEPS:
        return _least_error(count, _jump_errors(alike, _EARLY_WEIGHT - later * _EARLY_WEIGHT_STEP))
    steps = set(spread(count, first.steps, (later * _BEND_STEP, inward * _BEND_STEP)))
    for start in sorted(set(first.starts) - steps):
        steps ^= {start, min(steps - set(first.starts), key=lambda step: (abs(step - start), step))}
    return sorted(steps)


def _least_error(count: int, errors: torch.Tensor) -> list[int]:
    """Return the steps whose jumps have the least error in sum, by dynamic programming over pairs of steps."""
    totals = torch.full_like(errors[0], math.inf)  # [last computed step, next]
    totals[0] = errors[0, 0]
    choices = []
    for _ in range(count - 1):
        totals, before = (totals[:, :, None] + errors).min(0)
        choices.append(before)
    steps = [len(errors) - 1, int(totals[:, -1].argmin())]
    for before in reversed(choices):
        steps.append(int(before[steps[-1], steps[-2]]))
    return steps[:0:-1]


def _jump_errors(trajectories: Sequence[Trajectory], early_weight: float) -> torch.Tensor:
    """Return the error of each jump, as [the computed step before, the computed step, the next computed step]."""
    first, size = trajectories[0], trajectories[0].steps + 1
    errors = torch.zeros(size, size, size, dtype=torch.float64)
    for start, stream in first.origins:
        own = _stream_errors(torch.stack([_gram(each, start, stream) for each in trajectories]), early_weight)
        span = slice(start, start + len(own))
        errors[span, span, span] += own.nan_to_num(0, 0)
    for start in first.starts:
        errors[:start, start] = errors[start, start]  # it has no history
    unshifted = errors.clone()
    # Step 0 gets a later step's timestep, but not that step's latent, so its error lies between the two.
    for second in range(1, size):
        step = first_timestep([0, second], trajectories)
        errors[0, 0, second].lerp_(unshifted[step, step, second], 0.5)
        errors[0, second].lerp_(unshifted[step, second], 0.5)
    for start in first.starts:
        errors[:, :start, start + 1 :] = math.inf
    return errors.masked_fill(torch.ones(size, size, dtype=torch.bool).tril(), math.inf)


def _gram(trajectory: Trajectory, start: int, stream: int) -> torch.Tensor:
    """Return the products of a stream's latents, from one of its origins on, and then of its outputs."""
    keys = [(start, stream)]
    while (key := (keys[-1][0] + 1, stream)) in trajectory.latents and key not in trajectory.origins:
        keys.append(key)
    latents, outputs = ([samples[key] for key in keys] for samples in (trajectory.latents, trajectory.outputs))
    rows = torch.stack([trajectory.origins[start, stream], *latents, *outputs]).double()
    return rows @ rows.T / rows.shape[1]


def _stream_errors(grams: torch.Tensor, early_weight: float) -> torch.Tensor:
    """Return how well the latents and outputs of any two steps predict each later latent, given each run's `_gram`."""
    size = (grams.shape[1] + 1) // 2
    powers = grams.diagonal(0, 1, 2)[:, :size].clamp(min=_TINY)
    # The signal is what the first latent does not explain. An early error grows with it, and so counts for more.
    signal = (1 - grams[:, 0, :size].square() / powers / powers[:, :1]).clamp(min=_TINY)
    scales = powers * signal**early_weight
    errors = torch.zeros(size, size, size, dtype=torch.float64)
    for step in range(size - 1):
        known = torch.tensor([[step, size + step, before, size + before] for before in range(step + 1)])
        gram, cross = grams[:, known[:, :, None], known[:, None]], grams[:, known, :size]
        weights = torch.linalg.pinv(gram.mean(0), hermitian=True) @ cross.mean(0)
        missed = powers[:, None] + ((gram @ weights - 2 * cross) * weights).sum(2)
        errors[: step + 1, step] = (missed / scales[:, None]).clamp(min=_TINY).log().mean(0).exp()
    return errors
