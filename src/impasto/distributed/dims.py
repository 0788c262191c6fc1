"""How a model's ranks divide a request, and which ways a model and device can take. It needs no weights."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from impasto.distributed import context_parallel, tensor_parallel
from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for, skeleton
from impasto.models.devices import choose_device
from impasto.models.sampling.signature import signature_of
from impasto.models.transforms.attention import backend_of
from impasto.options import ModelOptions
from impasto.runtime.process import peer_launchers

_COUNTS = (2, 3, 4, 8)  # of ranks, to suggest


@dataclass(frozen=True)
class ParallelDims:
    """A team is the ranks that compute one denoiser call together. Guidance gives two teams."""

    guidance: int = 1
    ring: int = 1
    ulysses: int = 1
    tensor: int = 1

    @property
    def sequence(self) -> int:
        return self.ring * self.ulysses

    @property
    def team_size(self) -> int:
        return self.sequence * self.tensor

    @property
    def ranks(self) -> int:
        return self.guidance * self.team_size

    def team(self, number: int) -> range:
        return range(number * self.team_size, (number + 1) * self.team_size)

    def __str__(self) -> str:
        degrees = {"--ulysses-degree": self.ulysses, "--ring-degree": self.ring, "--tp-size": self.tensor}
        flags = [f"{flag} {degree}" for flag, degree in degrees.items() if degree > 1]
        return " ".join(["--enable-cfg-parallel", *flags] if self.guidance > 1 else flags) or "--num-gpus 1"


def choose_dims(checkpoint: Checkpoint, has_loras: bool = False) -> ParallelDims:
    """The best that agrees with the options."""
    options = checkpoint.options
    if options.ranks == 1:
        return ParallelDims()
    field = options.parallel_fields[0]
    _check_devices(options, field)
    fitness = Fitness(checkpoint, has_loras)
    asked = [split for split in fitness.ordered(options.ranks) if _agrees(split, options)]
    if chosen := next((split for split in asked if not fitness.obstacle(split)), None):
        return chosen
    cause = f"{asked[0]} is not possible, as {fitness.obstacle(asked[0])}" if asked else "no split has these degrees"
    if possible := fitness.possible(options.ranks) or [s for count in _COUNTS for s in fitness.possible(count)]:
        raise RequestError(f"{cause}; use one of: {', '.join(map(str, possible[:6]))}", field)
    raise RequestError(f"{cause}; this model runs on one rank, and a server takes --dp-size for replicas", field)


def device_of(rank: int, options: ModelOptions) -> torch.device:
    first = choose_device(options.device)
    if first.type != "cuda" or peer_launchers() is not None:  # a cluster shows each process its own GPU alone
        return first
    return torch.device("cuda", options.gpu_ids[rank] if options.gpu_ids else first.index + rank)


class Fitness:
    def __init__(self, checkpoint: Checkpoint, has_loras: bool = False) -> None:
        self._checkpoint = checkpoint
        self._has_loras = has_loras
        self._defaults = signature_of(checkpoint.pipeline_class).defaults

    def possible(self, ranks: int) -> list[ParallelDims]:
        return [split for split in self.ordered(ranks) if not self.obstacle(split)]

    def ordered(self, ranks: int) -> list[ParallelDims]:
        """Those that trade least come first, but a second team needs guidance to work on."""
        teams = 2 if self._guides_by_default else 1
        return sorted(_splits(ranks), key=lambda split: (split.guidance != teams, split.tensor, split.ring))

    def obstacle(self, split: ParallelDims) -> str | None:
        return next(filter(None, self._obstacles(split)), None)

    def _obstacles(self, split: ParallelDims) -> Iterator[str | None]:
        checkpoint, options = self._checkpoint, self._checkpoint.options
        guides = checkpoint.is_modular or any(re.search("negative|guidance|cfg", name) for name in self._defaults)
        if not self._denoisers:
            yield f"{checkpoint.name} has no denoiser"
        if split.guidance > 1 and not guides:
            yield f"{checkpoint.pipeline_class.__name__} has no guidance"
        if split.team_size > 1 and options.performance_mode == "speed":
            yield "the speed mode would choose for each rank apart (enable_torch_compile does not)"
        if split.sequence > 1 and any("controlnet" in name for name in checkpoint.components):
            yield "a ControlNet's outputs are not divided with the sequence"
        for field in ("quantization", "transformer_weights_path", "dit_cpu_offload", "dit_layerwise_offload"):
            if split.tensor > 1 and getattr(options, field):
                yield f"sliced weights rule out {field}"
        if split.tensor > 1 and checkpoint.is_file:
            yield "sliced weights do not come from a single file"
        if split.tensor > 1 and self._has_loras:
            yield "sliced weights take no LoRA"
        for name, denoiser in self._denoisers.items() if split.team_size > 1 else ():
            if denoiser is None:
                yield f"the {name} cannot be built from its configuration"
            if split.tensor > 1:
                yield tensor_parallel.obstacle(denoiser, split.tensor)
            if split.sequence > 1:
                yield context_parallel.obstacle(
                    denoiser, checkpoint.family, split.ulysses, split.tensor, backend_of(options)
                )

    @cached_property
    def _denoisers(self) -> dict[str, Any]:
        return {name: skeleton(self._checkpoint, name) for name in parts_for(self._checkpoint, "denoiser")}

    @cached_property
    def _guides_by_default(self) -> bool:
        """Beside true_cfg_scale, guidance needs a negative prompt, and distilled weights have none."""
        defaults = self._defaults | dict(self._checkpoint.defaults)
        if "true_cfg_scale" in defaults or self._checkpoint.index.get("is_distilled"):
            return False
        scale = defaults.get("guidance_scale")
        return any(name.startswith("negative_prompt") for name in defaults) and (scale is None or scale > 1)


def _splits(ranks: int) -> Iterator[ParallelDims]:
    divisors = [degree for degree in range(1, ranks + 1) if ranks % degree == 0]
    for guidance, ring, sliced in itertools.product((1, 2), divisors, divisors):
        ulysses, rest = divmod(ranks, guidance * ring * sliced)
        if not rest:
            yield ParallelDims(guidance, ring, ulysses, sliced)


def _agrees(split: ParallelDims, options: ModelOptions) -> bool:
    return (
        options.enable_cfg_parallel in (None, split.guidance > 1)
        and (options.sp_degree or options.sp_size) in (None, split.sequence)
        and options.ulysses_degree in (None, split.ulysses)
        and options.ring_degree in (None, split.ring)
        and options.tp_size in (None, split.tensor)
    )


def _check_devices(options: ModelOptions, field: str) -> None:
    first, places, count = choose_device(options.device), peer_launchers(), torch.cuda.device_count()
    if first.type == "mps" or (first.type == "cpu" and options.device == "auto"):
        cause = f"{options.ranks} ranks need as many CUDA GPUs, and torch finds none"
        raise RequestError(f"{cause}; use one rank, or --device cpu for processes on the CPU", field)
    if places is not None and len(places) + 1 < options.ranks:
        raise RequestError(f"the cluster gave room for {len(places) + 1} ranks, not {options.ranks}; use fewer", field)
    if first.type == "cuda" and (last := max(device_of(r, options).index for r in range(options.ranks))) >= count:
        raise RequestError(f"a rank needs cuda:{last}, and torch finds {count} GPUs; use fewer or others", field)
