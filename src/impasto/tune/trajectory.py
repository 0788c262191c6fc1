"""The path of a full run, kept as a sample of each latent so that its size does not grow with the video's."""

import functools
from dataclasses import dataclass

import torch

from impasto.accelerators.forecast.forecast import Forecast, Step
from impasto.engine.job import Job, Progress, Work
from impasto.engine.metrics import RunMetrics
from impasto.engine.pipeline.run import Run
from impasto.errors import RequestError
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import Request

_VALUES_A_RUN = 2**20
_MIN_VALUES_A_STEP = 1024


@dataclass(frozen=True)
class Trajectory:
    request: Request
    latents: dict[tuple[int, int], torch.Tensor]  # sketches of the result of each (step, stream)
    first_loop: int
    latent_values: int  # of the largest latent, in full

    @property
    def steps(self) -> int:
        return max(self.latents)[0] + 1


def sketch(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """The same `size` values of every tensor of this shape. A few scalar weights need no more to be fitted."""
    flat = tensor.flatten()
    if len(flat) > size:
        flat = flat[_places(len(flat), size).to(flat.device)]
    return flat.to("cpu", torch.float32, copy=True)


@functools.lru_cache(maxsize=8)
def _places(length: int, size: int) -> torch.Tensor:
    return torch.randint(length, (size,), generator=torch.Generator().manual_seed(0)).sort().values


class _Recorder(Forecast):
    depth = 1

    def __init__(self) -> None:
        super().__init__(speedup=1)
        self.latents: dict[tuple[int, int], torch.Tensor] = {}
        self.latent_values = 0

    def observe(self, step: Step, next_latent: torch.Tensor) -> None:
        size = max(_MIN_VALUES_A_STEP, _VALUES_A_RUN // max(64, self.loops[0]))
        self.latents[step.index, step.stream] = sketch(next_latent, size)
        self.latent_values = max(self.latent_values, next_latent.numel())


def record(call: ResolvedRequest, request: Request, model: Model, job: Job[Trajectory]) -> Work[Trajectory]:
    def report(step: int, steps: int | None) -> None:
        job.progress = Progress(step=step, steps=steps)

    recorder = _Recorder()
    yield from Run(model, call, request, recorder, RunMetrics(model.device)).work(report)
    if not recorder.latents:
        raise RequestError(f"{call.signature.name} passes no denoiser output to a scheduler's step, so no plan fits it")
    return Trajectory(request, recorder.latents, recorder.loops[0], recorder.latent_values)
