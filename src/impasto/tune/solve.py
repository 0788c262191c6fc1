"""Solves for one step's weights: those that bring every run closest to the next latent of its full run.

The noise scheduler is a black box that allows dry runs. Nearly all are affine in each value of the output, so one extra
dry run gives every slope and least squares is exact. For one that clips, this is Gauss-Newton with backtracking.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.planned import channel_means, planned_sum
from impasto.tune.trajectory import subsample

_RIDGE = 1e-3  # the share of the error that a unit change of one weight must remove
_NUDGE = 0.01  # the finite difference, as a share of the output's RMS
_FLOOR = 1e-13  # float32 rounding, as a share of the latent's power


@dataclass(frozen=True)
class Quadratic:
    """One run's squared error at one step, as a function of the weights. It is all that is kept of a finished run."""

    center: torch.Tensor  # the weights at which it was measured
    error: float  # at those weights
    cross: torch.Tensor  # of the Jacobian with the residual
    gram: torch.Tensor  # of the Jacobian
    floor: float

    def at(self, weights: torch.Tensor) -> float:
        change = weights - self.center
        return max(self.error + float(change @ (self.gram @ change - 2 * self.cross)), 0) + self.floor


class StepProblem:
    """One run's part of a step's problem. The run is paused before its scheduler step until it is given the weights."""

    def __init__(
        self, step: SchedulerStep, tensors: list[torch.Tensor], line: list[float], target: torch.Tensor
    ) -> None:
        """The weights multiply `tensors`, and then their channel means. `line` has the first few, unfitted."""
        self.step = step
        self.start = torch.tensor(line + [0.0] * (2 * len(tensors) - len(line)), dtype=torch.float64)
        self._tensors = tensors
        self._target = target.double()
        self._floor = _FLOOR * float(self._target.square().mean()) + 1e-30
        terms = [*map(self._sample, tensors), *(self._sample(channel_means(tensor)) for tensor in tensors)]
        self._terms = torch.stack(terms, dim=1)

    def measure(self, weights: torch.Tensor) -> Quadratic:
        """Return the run's error near these weights, from two dry runs."""
        output = planned_sum(weights.tolist(), self._tensors)
        nudge = _NUDGE * float(output.square().mean().sqrt()) + 1e-12
        latent, nudged = (self._sample(self.step.dry_run(each)) for each in (output, output + nudge))
        residual, jacobian = self._target - latent, ((nudged - latent) / nudge)[:, None] * self._terms
        cross, gram = (jacobian.T @ each / len(residual) for each in (residual, jacobian))
        return Quadratic(weights, float(residual.square().mean()), cross, gram, self._floor)

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        return subsample(tensor, len(self._target)).double()


def solve(problems: Sequence[StepProblem], earlier: Sequence[Quadratic]) -> tuple[list[float], list[Quadratic]]:
    """Return the weights that minimize the error over the paused and the earlier runs, and the former's errors."""
    start = problems[0].start
    weights = earlier[-1].center if earlier else start
    measured = [problem.measure(weights) for problem in problems]
    for _ in range(2):
        errors = [*earlier, *measured]
        if not all(each.cross.isfinite().all() for each in errors) or all(each.error <= each.floor for each in errors):
            break
        best = _least_squares(errors, weights, start)
        for share in (1, 0.5, 0.25):
            moved = weights.lerp(best, share).float().double()  # as it will be applied
            there = [problem.measure(moved) for problem in problems]
            if _loss([*earlier, *there], moved) < _loss(errors, weights):
                weights, measured = moved, there
                break
        else:
            break
        if abs(_loss([*earlier, *measured], weights) - _loss(errors, best)) < 1e-3:
            break
    return [float(f"{weight:.9g}") for weight in weights.tolist()], measured


def _loss(errors: Sequence[Quadratic], weights: torch.Tensor) -> float:
    # A mean of logarithms, as mean PSNR is: one bad run must not dominate the fit.
    return float(torch.tensor([each.at(weights) for each in errors], dtype=torch.float64).log().mean())


def _least_squares(errors: Sequence[Quadratic], weights: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Return the best weights, by least squares reweighted by each run's error, with a ridge towards the start."""
    grams = torch.stack([each.gram for each in errors])
    crosses = torch.stack([each.cross + each.gram @ (each.center - start) for each in errors])
    for _ in range(4):
        shares = torch.tensor([1 / each.at(weights) / len(errors) for each in errors], dtype=torch.float64)
        gram = (shares[:, None, None] * grams).sum(0) + _RIDGE * torch.eye(len(start))
        weights = start + torch.linalg.pinv(gram, hermitian=True) @ (shares @ crosses)
    return weights
