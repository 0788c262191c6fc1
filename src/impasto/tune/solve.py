"""One step's weights: those that steer every run closest to its full run's next latent.

The sampler is a black box that can be tried. Nearly all are affine in each value of the output, so one extra
trial gives every slope and least squares is exact. For one that clips, this is Gauss-Newton with backtracking.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from impasto.accelerators.forecast.forecast import Step, weighted_sum
from impasto.tune.trajectory import sketch

_RIDGE = 1e-3  # the share of the error that a unit change of one weight must remove
_NUDGE = 0.01  # of the output's size
_FLOOR = 1e-13  # float32 rounding, as a share of the latent's power


@dataclass(frozen=True)
class Probe:
    """A run, paused in front of its scheduler until it is told the weights."""

    step: Step
    vectors: list[torch.Tensor]
    start: list[float]  # the unfitted weights
    target: torch.Tensor
    gaps: tuple[int, ...]  # how many of the last vectors belong to each real output

    def sketch(self, tensor: torch.Tensor) -> torch.Tensor:
        return sketch(tensor, len(self.target)).double()

    def miss(self, weights: torch.Tensor) -> torch.Tensor:
        return self.target - self.sketch(self.step.trial(weighted_sum(weights.tolist(), self.vectors)))

    def jacobian(self, weights: torch.Tensor, miss: torch.Tensor) -> torch.Tensor:
        """Of the next latent by the weights: values x weights."""
        output = weighted_sum(weights.tolist(), self.vectors)
        nudge = _NUDGE * float(output.square().mean().sqrt()) + 1e-12
        slope = (self.sketch(self.step.trial(output + nudge)) - (self.target - miss)) / nudge
        return slope[:, None] * torch.stack([self.sketch(vector) for vector in self.vectors], dim=1)


def solve(probes: Sequence[Probe]) -> list[float]:
    start = weights = torch.tensor(probes[0].start, dtype=torch.float64)
    floors = torch.stack([_FLOOR * probe.target.double().square().mean() + 1e-30 for probe in probes])

    def loss(misses: Sequence[torch.Tensor]) -> float:
        # A mean of logarithms, as mean PSNR is: one stray run must not own the fit.
        return float((_errors(misses) + floors).log().mean())

    misses = [probe.miss(weights) for probe in probes]
    for _ in range(2):
        if not (_errors(misses) > floors).any() or not _errors(misses).isfinite().all():
            break
        jacobians = [probe.jacobian(weights, miss) for probe, miss in zip(probes, misses, strict=True)]
        change = _least_squares(jacobians, misses, floors, start - weights)
        promised = loss([miss - jacobian @ change for jacobian, miss in zip(jacobians, misses, strict=True)])
        for share in (1, 0.5, 0.25):
            moved = (weights + share * change).float().double()  # as it will be applied
            moved_misses = [probe.miss(moved) for probe in probes]
            if loss(moved_misses) < loss(misses):
                weights, misses = moved, moved_misses
                break
        else:
            break
        if abs(loss(misses) - promised) < 1e-3:
            break
    return [float(f"{weight:.9g}") for weight in weights.tolist()]


def _errors(misses: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([miss.square().mean() for miss in misses])


def _least_squares(
    jacobians: list[torch.Tensor], misses: list[torch.Tensor], floors: torch.Tensor, to_start: torch.Tensor
) -> torch.Tensor:
    """Reweighted by each run's own error, and drawn towards the unfitted weights."""
    pairs = list(zip(jacobians, misses, strict=True))
    grams = torch.stack([jacobian.T @ jacobian / len(miss) for jacobian, miss in pairs])
    crosses = torch.stack([jacobian.T @ miss / len(miss) for jacobian, miss in pairs])
    change = torch.zeros_like(to_start)
    for _ in range(4):
        shares = 1 / (_errors([miss - jacobian @ change for jacobian, miss in pairs]) + floors) / len(pairs)
        gram = (shares[:, None, None] * grams).sum(0) + _RIDGE * torch.eye(len(change))
        change = torch.linalg.pinv(gram, hermitian=True) @ (shares @ crosses + _RIDGE * to_start)
    return change
