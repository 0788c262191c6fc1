"""Records the trajectory of a full run: a sample of its latents at every step, which plans are fitted towards."""

import functools
from dataclasses import dataclass
from typing import Self

import safetensors.torch
import torch

from impasto.accelerators.base import SchedulerStep
from impasto.accelerators.forecast.forecast import Forecast
from impasto.accelerators.registry import AcceleratorRegistry
from impasto.engine.job import Progress
from impasto.engine.job_state import JobState, Work
from impasto.engine.pipeline.run import Run
from impasto.errors import RequestError
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest

_VALUES_PER_RUN = 2**20
_MIN_VALUES_PER_STEP = 1024


@dataclass(frozen=True)
class Trajectory:
    """The latents of one run with no acceleration. Only a sample of each is kept, which bounds the size."""

    latents: dict[tuple[int, int], torch.Tensor]  # after each step, by (step, stream)
    first_loop: int  # its number of steps
    starts: list[int]  # the steps that must be computed: the first of each loop, and of each denoiser
    latent_values: int  # the full size of the largest latent

    @property
    def steps(self) -> int:
        return max(self.latents)[0] + 1

    def to_bytes(self) -> bytes:
        tensors = {f"latents.{step}.{stream}": latent for (step, stream), latent in self.latents.items()}
        numbers = {name: torch.tensor(getattr(self, name)) for name in ("first_loop", "starts", "latent_values")}
        return safetensors.torch.save(tensors | numbers)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read what `to_bytes` wrote. Raise ValueError if it is damaged."""
        try:
            tensors = safetensors.torch.load(data)
            first_loop, starts, values = (
                tensors.pop(key).tolist() for key in ("first_loop", "starts", "latent_values")
            )
            latents = {(int(key.split(".")[1]), int(key.split(".")[2])): latent for key, latent in tensors.items()}
        except (safetensors.SafetensorError, LookupError) as error:
            raise ValueError(f"not a trajectory ({error})") from error
        return cls(dict(sorted(latents.items())), first_loop, starts, values)  # type: ignore[arg-type]


class _Recorder(Forecast):
    """A forecast that skips nothing, and keeps a sample of each latent."""

    def __init__(self) -> None:
        super().__init__(speedup=1)
        self.latents: dict[tuple[int, int], torch.Tensor] = {}
        self.starts: set[int] = set()
        self.latent_values = 0

    def after_step(self, step: SchedulerStep, next_latent: torch.Tensor, drew_noise: bool) -> None:
        size = max(_MIN_VALUES_PER_STEP, _VALUES_PER_RUN // max(64, self.loop_lengths[0]))
        self.latents[step.index, step.stream] = subsample(next_latent, size)
        self.latent_values = max(self.latent_values, next_latent.numel())
        if len(self._history[step.stream]) == 1:
            self.starts.add(step.index)


def record(
    resolved: ResolvedRequest, accelerators: AcceleratorRegistry, model: Model, job: JobState[Trajectory]
) -> Work[Trajectory]:
    """Run a request for one output in full, and return its trajectory."""
    recorder = _Recorder()
    run = run_with(recorder, resolved, accelerators, model)
    yield from run.work(lambda step, steps: job.report(Progress(step=step, steps=steps)))
    if not recorder.latents:
        raise RequestError(
            f"{resolved.signature.name} passes no denoiser output to a scheduler's step, so no plan fits it"
        )
    return Trajectory(recorder.latents, recorder.loop_lengths[0], sorted(recorder.starts), recorder.latent_values)


def run_with(forecast: Forecast, resolved: ResolvedRequest, accelerators: AcceleratorRegistry, model: Model) -> Run:
    """Return a run with its request's accelerators, and `forecast` in place of its own."""
    others = [each for each in accelerators.create(resolved.request) if not isinstance(each, Forecast)]
    return Run(model, resolved, resolved.request, [forecast, *others])


def subsample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return `size` values, from the same positions in every tensor of this shape. Enough to fit a few scalars."""
    flat = tensor.flatten()
    if len(flat) > size:
        flat = flat[_positions(len(flat), size).to(flat.device)]
    return flat.to("cpu", torch.float32, copy=True)


@functools.lru_cache(maxsize=8)
def _positions(length: int, size: int) -> torch.Tensor:
    return torch.randint(length, (size,), generator=torch.Generator().manual_seed(0)).sort().values
