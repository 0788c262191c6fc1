"""Records the trajectory of a full run: a sample of its tensors at every step, which plans are fitted towards."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch

from impasto.accelerators.base import DenoiserInput, SchedulerStep
from impasto.accelerators.forecast.forecast import Forecast
from impasto.accelerators.forecast.timestep import timestep_of
from impasto.accelerators.registry import AcceleratorRegistry
from impasto.engine.job import Progress
from impasto.engine.job_state import JobState, Work
from impasto.engine.pipeline.run import Run
from impasto.errors import RequestError
from impasto.models.model import Model
from impasto.models.outputs import Media
from impasto.models.sampling.resolve import ResolvedRequest

_VALUES_PER_RUN = 2**19  # of the latents, and as many of the outputs
_MIN_VALUES_PER_STEP = 512
_VALUES_PER_TRACK = 2**16
_SAMPLES = ("latents", "outputs", "origins", "tracks")

Samples = dict[tuple[int, ...], torch.Tensor]


@dataclass
class Trajectory:
    """One run with no acceleration. Only a sample of each tensor is kept, which bounds the size."""

    latents: Samples = field(default_factory=dict)  # after each step, by (step, stream)
    outputs: Samples = field(default_factory=dict)  # what the scheduler got at each step
    origins: Samples = field(default_factory=dict)  # the latent before each step that does not continue from another
    tracks: Samples = field(default_factory=dict)  # the pixels or audio that came out
    timesteps: list[float] = field(default_factory=list)  # the denoiser's at each step, if it takes one
    starts: list[int] = field(default_factory=list)  # the first step of each loop and denoiser, which must be computed
    first_loop: int = 0  # its number of steps
    latent_values: int = 0  # the full size of the largest latent
    is_stochastic: bool = False

    @property
    def steps(self) -> int:
        return max(self.latents)[0] + 1

    def to_bytes(self) -> bytes:
        tensors: dict[str, torch.Tensor] = {}
        for name, value in vars(self).items():
            if name in _SAMPLES:
                tensors |= {".".join([name, *map(str, key)]): sample for key, sample in value.items()}
            else:
                tensors[name] = torch.from_numpy(np.array(value))
        return safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read what `to_bytes` wrote. Raise ValueError if it is damaged."""
        try:
            tensors = safetensors.torch.load(data)
        except safetensors.SafetensorError as error:
            raise ValueError(f"not a trajectory ({error})") from error
        fields: dict[str, Any] = {}
        for path, tensor in tensors.items():
            name, *key = path.split(".")
            if name in _SAMPLES:
                fields.setdefault(name, {})[tuple(map(int, key))] = tensor
            else:
                fields[name] = tensor.tolist()
        if fields.keys() != vars(cls()).keys():
            raise ValueError("not a trajectory (it has other fields)")
        return cls(**fields)


class _Recorder(Forecast):
    """A forecast that skips nothing, and fills a trajectory."""

    def __init__(self) -> None:
        super().__init__(speedup=1)
        self.trajectory = Trajectory()
        self._last: dict[int, tuple[int, int, torch.Size]] = {}  # each stream's loop, step and shape

    def denoise(self, call: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> object:
        if call.step == len(self.trajectory.timesteps) and (timestep := timestep_of(call)) is not None:
            self.trajectory.timesteps.append(timestep)
        return super().denoise(call, proceed)

    def after_step(self, step: SchedulerStep, next_latent: torch.Tensor, drew_noise: bool) -> None:
        found, key, loop = self.trajectory, (step.index, step.stream), len(self.loop_lengths)
        found.first_loop = self.loop_lengths[0]
        size = max(_MIN_VALUES_PER_STEP, _VALUES_PER_RUN // max(64, found.first_loop))
        now, *earlier = self._history[step.stream]
        found.latents[key], found.outputs[key] = subsample(next_latent, size), subsample(now.output, size)
        if self._last.get(step.stream) != (loop, step.index - 1, now.latent.shape):
            found.origins[key] = subsample(now.latent, size)
        self._last[step.stream] = loop, step.index, now.latent.shape
        if not earlier and step.index not in found.starts:
            found.starts.append(step.index)
        found.latent_values = max(found.latent_values, next_latent.numel())
        found.is_stochastic |= drew_noise


def record(
    resolved: ResolvedRequest, accelerators: AcceleratorRegistry, model: Model, job: JobState[Trajectory]
) -> Work[Trajectory]:
    """Run a request for one output in full, and return its trajectory."""
    recorder = _Recorder()
    run = run_with(recorder, resolved, accelerators, model)
    media = yield from run.work(lambda step, steps: job.report(Progress(step=step, steps=steps)))
    if not recorder.trajectory.latents:
        raise RequestError(
            f"{resolved.signature.name} passes no denoiser output to a scheduler's step, so no plan fits it"
        )
    recorder.trajectory.tracks = sample_tracks(media)
    return recorder.trajectory


def run_with(forecast: Forecast, resolved: ResolvedRequest, accelerators: AcceleratorRegistry, model: Model) -> Run:
    """Return a run with its request's accelerators, and `forecast` in place of its own."""
    others = [each for each in accelerators.create(resolved.request) if not isinstance(each, Forecast)]
    return Run(model, resolved, resolved.request, [forecast, *others])


def sample_tracks(media: Media) -> Samples:
    """Return a sample of each thing that a run gave: its pixels, its audio, or its latents if it did not decode."""
    arrays = [torch.from_numpy(np.array(track)) for track in (*media.images, *media.frames, *media.audio)]
    tracks = enumerate([*arrays, *media.latents, *media.audio_latents])
    return {(number,): subsample(track, _VALUES_PER_TRACK) for number, track in tracks}


def subsample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return `size` values, from the same positions in every tensor of this shape. Enough to fit a few scalars."""
    flat = tensor.flatten()
    if len(flat) > size:
        flat = flat[_positions(len(flat), size).to(flat.device)]
    return flat.to("cpu", torch.float32, copy=True)


@functools.lru_cache(maxsize=8)
def _positions(length: int, size: int) -> torch.Tensor:
    return torch.randint(length, (size,), generator=torch.Generator().manual_seed(0)).sort().values
