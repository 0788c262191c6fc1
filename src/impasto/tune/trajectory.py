"""Records the latents of a full run, which a fit aims at. Only a sample of each is kept, to bound the memory."""

import functools
from dataclasses import dataclass

import torch

from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.forecast import Forecast
from impasto.engine.job import Progress
from impasto.engine.job_state import JobState, Work
from impasto.engine.pipeline.run import Run
from impasto.errors import RequestError
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import Request

_VALUES_A_RUN = 2**20
_MIN_VALUES_A_STEP = 1024


@dataclass(frozen=True)
class Trajectory:
    """The latents after each step of one run with no acceleration."""

    request: Request
    latents: dict[tuple[int, int], torch.Tensor]  # subsampled, by (step, stream)
    first_loop: int  # its number of steps
    latent_values: int  # the full size of the largest latent

    @property
    def steps(self) -> int:
        return max(self.latents)[0] + 1


def subsample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return `size` values, from the same positions in every tensor of this shape. Enough to fit a few scalars."""
    flat = tensor.flatten()
    if len(flat) > size:
        flat = flat[_positions(len(flat), size).to(flat.device)]
    return flat.to("cpu", torch.float32, copy=True)


@functools.lru_cache(maxsize=8)
def _positions(length: int, size: int) -> torch.Tensor:
    return torch.randint(length, (size,), generator=torch.Generator().manual_seed(0)).sort().values


class _Recorder(Forecast):
    depth = 1

    def __init__(self) -> None:
        super().__init__(speedup=1)
        self.latents: dict[tuple[int, int], torch.Tensor] = {}
        self.latent_values = 0

    def after_step(self, step: SchedulerStep, next_latent: torch.Tensor, drew_noise: bool) -> None:
        size = max(_MIN_VALUES_A_STEP, _VALUES_A_RUN // max(64, self.loop_lengths[0]))
        self.latents[step.index, step.stream] = subsample(next_latent, size)
        self.latent_values = max(self.latent_values, next_latent.numel())


def record(resolved: ResolvedRequest, request: Request, model: Model, job: JobState[Trajectory]) -> Work[Trajectory]:
    """Run a request in full, and return its trajectory."""
    recorder = _Recorder()
    run = Run(model, resolved, request, [recorder])
    yield from run.work(lambda step, steps: job.report(Progress(step=step, steps=steps)))
    if not recorder.latents:
        raise RequestError(
            f"{resolved.signature.name} passes no denoiser output to a scheduler's step, so no plan fits it"
        )
    return Trajectory(request, recorder.latents, recorder.loop_lengths[0], recorder.latent_values)
