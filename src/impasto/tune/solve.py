"""Solves for one step's weights: those that bring every run closest to the next latent of its full run.

The noise scheduler is a black box that allows dry runs. Nearly all are affine in each value of the output, so one extra
dry run gives every slope and least squares is exact. For one that clips, this is Gauss-Newton with backtracking.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.forecast import weighted_sum
from impasto.tune.trajectory import subsample

_RIDGE = 1e-3  # the share of the error that a unit change of one weight must remove
_NUDGE = 0.01  # the finite difference, as a share of the output's RMS
_FLOOR = 1e-13  # float32 rounding, as a share of the latent's power


@dataclass(frozen=True)
class StepProblem:
    """One run's part of a step's problem. The run is paused before its scheduler step until it is given the weights."""

    step: SchedulerStep
    vectors: list[torch.Tensor]  # the tensors that the weights multiply
    start: list[float]  # the unfitted weights
    target: torch.Tensor
    gaps: tuple[int, ...]  # how many of the last vectors are the CFG gaps of each computed step

    def subsample(self, tensor: torch.Tensor) -> torch.Tensor:
        return subsample(tensor, len(self.target)).double()

    def residual(self, weights: torch.Tensor) -> torch.Tensor:
        return self.target - self.subsample(self.step.dry_run(weighted_sum(weights.tolist(), self.vectors)))

    def jacobian(self, weights: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        """Return the derivative of the next latent by the weights, as values x weights."""
        output = weighted_sum(weights.tolist(), self.vectors)
        nudge = _NUDGE * float(output.square().mean().sqrt()) + 1e-12
        slope = (self.subsample(self.step.dry_run(output + nudge)) - (self.target - residual)) / nudge
        return slope[:, None] * torch.stack([self.subsample(vector) for vector in self.vectors], dim=1)


def solve(problems: Sequence[StepProblem]) -> list[float]:
    """Return the weights that minimize the error over all runs."""
    start = weights = torch.tensor(problems[0].start, dtype=torch.float64)
    floors = torch.stack([_FLOOR * problem.target.double().square().mean() + 1e-30 for problem in problems])

    def loss(residuals: Sequence[torch.Tensor]) -> float:
        # A mean of logarithms, as mean PSNR is: one bad run must not dominate the fit.
        return float((_errors(residuals) + floors).log().mean())

    residuals = [problem.residual(weights) for problem in problems]
    for _ in range(2):
        if not (_errors(residuals) > floors).any() or not _errors(residuals).isfinite().all():
            break
        jacobians = [problem.jacobian(weights, residual) for problem, residual in zip(problems, residuals, strict=True)]
        change = _least_squares(jacobians, residuals, floors, start - weights)
        predicted = loss([old - jacobian @ change for jacobian, old in zip(jacobians, residuals, strict=True)])
        for share in (1, 0.5, 0.25):
            moved = (weights + share * change).float().double()  # as it will be applied
            moved_residuals = [problem.residual(moved) for problem in problems]
            if loss(moved_residuals) < loss(residuals):
                weights, residuals = moved, moved_residuals
                break
        else:
            break
        if abs(loss(residuals) - predicted) < 1e-3:
            break
    return [float(f"{weight:.9g}") for weight in weights.tolist()]


def _errors(residuals: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([residual.square().mean() for residual in residuals])


def _least_squares(
    jacobians: list[torch.Tensor], residuals: list[torch.Tensor], floors: torch.Tensor, to_start: torch.Tensor
) -> torch.Tensor:
    """Return the change of weights, by least squares reweighted by each run's error, with a ridge towards the start."""
    pairs = list(zip(jacobians, residuals, strict=True))
    grams = torch.stack([jacobian.T @ jacobian / len(residual) for jacobian, residual in pairs])
    crosses = torch.stack([jacobian.T @ residual / len(residual) for jacobian, residual in pairs])
    change = torch.zeros_like(to_start)
    for _ in range(4):
        shares = 1 / (_errors([residual - jacobian @ change for jacobian, residual in pairs]) + floors) / len(pairs)
        gram = (shares[:, None, None] * grams).sum(0) + _RIDGE * torch.eye(len(change))
        change = torch.linalg.pinv(gram, hermitian=True) @ (shares @ crosses + _RIDGE * to_start)
    return change
