"""The degrees of CFG, sequence and tensor parallelism, and the choice among them for a model. It needs no weights."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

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

_SUGGESTED_RANKS = (2, 3, 4, 8)


@dataclass(frozen=True)
class ParallelDims:
    """The degree of each kind of parallelism. A CFG group is the ranks that compute one denoiser call together."""

    cfg: int = 1  # the number of CFG groups, 1 or 2
    ring: int = 1
    ulysses: int = 1
    tensor: int = 1

    @property
    def sequence(self) -> int:
        return self.ring * self.ulysses

    @property
    def group_size(self) -> int:
        return self.sequence * self.tensor

    @property
    def ranks(self) -> int:
        return self.cfg * self.group_size

    def cfg_group(self, number: int) -> range:
        return range(number * self.group_size, (number + 1) * self.group_size)

    def __str__(self) -> str:
        degrees = {"--ulysses-degree": self.ulysses, "--ring-degree": self.ring, "--tp-size": self.tensor}
        flags = [f"{flag} {degree}" for flag, degree in degrees.items() if degree > 1]
        return " ".join(["--enable-cfg-parallel", *flags] if self.cfg > 1 else flags) or "--num-gpus 1"


def choose_dims(checkpoint: Checkpoint, has_loras: bool = False) -> ParallelDims:
    """Return the best degrees that agree with the options and suit the model, or refuse the options."""
    options = checkpoint.options
    if options.ranks == 1:
        return ParallelDims()
    field = options.parallel_fields[0]
    _check_devices(options, field)
    support = ParallelSupport(checkpoint, has_loras)
    asked = [dims for dims in support.ordered(options.ranks) if _agrees(dims, options)]
    if chosen := next((dims for dims in asked if not support.obstacle(dims)), None):
        return chosen
    cause = f"{asked[0]} is not possible, as {support.obstacle(asked[0])}" if asked else "no split has these degrees"
    if possible := support.possible([options.ranks]) or support.possible(_SUGGESTED_RANKS):
        raise RequestError(f"{cause}; use one of: {', '.join(map(str, possible[:6]))}", field)
    raise RequestError(f"{cause}; this model runs on one rank, and a server takes --dp-size for replicas", field)


def device_of(rank: int, options: ModelOptions) -> torch.device:
    """Return the device that a rank computes on."""
    first = choose_device(options.device)
    if first.type != "cuda" or peer_launchers() is not None:  # a cluster shows each process its own GPU alone
        return first
    return torch.device("cuda", options.gpu_ids[rank] if options.gpu_ids else first.index + rank)


class ParallelSupport:
    """Tells which parallel degrees a model supports, and why it does not support the others."""

    def __init__(self, checkpoint: Checkpoint, has_loras: bool = False) -> None:
        self._checkpoint = checkpoint
        self._has_loras = has_loras
        self._defaults = signature_of(checkpoint.pipeline_class).defaults

    def possible(self, rank_counts: Iterable[int]) -> list[ParallelDims]:
        return [dims for ranks in rank_counts for dims in self.ordered(ranks) if not self.obstacle(dims)]

    def ordered(self, ranks: int) -> list[ParallelDims]:
        """Return all degrees for `ranks`, those that communicate least first. Two CFG groups need CFG to be on."""
        groups = 2 if self._uses_cfg_by_default else 1
        return sorted(_all_dims(ranks), key=lambda dims: (dims.cfg != groups, dims.tensor, dims.ring))

    def obstacle(self, dims: ParallelDims) -> str | None:
        return next(filter(None, self._obstacles(dims)), None)

    def _obstacles(self, dims: ParallelDims) -> Iterator[str | None]:
        checkpoint, options = self._checkpoint, self._checkpoint.options
        has_cfg = checkpoint.is_modular or any(re.search("negative|guidance|cfg", name) for name in self._defaults)
        if not self._denoisers:
            yield f"{checkpoint.name} has no denoiser"
        if dims.cfg > 1 and not has_cfg:
            yield f"{checkpoint.pipeline_class.__name__} has no guidance"
        if dims.group_size > 1 and options.performance_mode == "speed":
            yield "the speed mode would choose for each rank apart (enable_torch_compile does not)"
        if dims.sequence > 1 and any("controlnet" in name for name in checkpoint.components):
            yield "a ControlNet's outputs are not divided with the sequence"
        for field in ("quantization", "transformer_weights_path", "dit_cpu_offload", "dit_layerwise_offload"):
            if dims.tensor > 1 and getattr(options, field):
                yield f"sharded weights rule out {field}"
        if dims.tensor > 1 and checkpoint.is_file:
            yield "sharded weights do not come from a single file"
        if dims.tensor > 1 and self._has_loras:
            yield "sharded weights take no LoRA"
        for name, denoiser in self._denoisers.items() if dims.group_size > 1 else ():
            if denoiser is None:
                yield f"the {name} cannot be built from its configuration"
                return
            if dims.tensor > 1:
                yield tensor_parallel.obstacle(denoiser, dims.tensor)
            if dims.sequence > 1:
                yield context_parallel.obstacle(
                    denoiser, checkpoint.family, dims.ulysses, dims.tensor, backend_of(options)
                )

    @cached_property
    def _denoisers(self) -> dict[str, torch.nn.Module | None]:
        return {name: skeleton(self._checkpoint, name) for name in parts_for(self._checkpoint, "denoiser")}

    @cached_property
    def _uses_cfg_by_default(self) -> bool:
        """Whether a plain request uses CFG. true_cfg_scale needs a negative prompt; distilled models lack it."""
        defaults = self._defaults | dict(self._checkpoint.defaults)
        if "true_cfg_scale" in defaults or self._checkpoint.index.get("is_distilled"):
            return False
        scale = defaults.get("guidance_scale")
        return any(name.startswith("negative_prompt") for name in defaults) and (scale is None or scale > 1)


def _all_dims(ranks: int) -> Iterator[ParallelDims]:
    divisors = [degree for degree in range(1, ranks + 1) if ranks % degree == 0]
    for cfg, ring, tensor in itertools.product((1, 2), divisors, divisors):
        ulysses, rest = divmod(ranks, cfg * ring * tensor)
        if not rest:
            yield ParallelDims(cfg, ring, ulysses, tensor)


def _agrees(dims: ParallelDims, options: ModelOptions) -> bool:
    return (
        options.enable_cfg_parallel in (None, dims.cfg > 1)
        and (options.sp_degree or options.sp_size) in (None, dims.sequence)
        and options.ulysses_degree in (None, dims.ulysses)
        and options.ring_degree in (None, dims.ring)
        and options.tp_size in (None, dims.tensor)
    )


def _check_devices(options: ModelOptions, field: str) -> None:
    first, launchers, count = choose_device(options.device), peer_launchers(), torch.cuda.device_count()
    if first.type == "mps" or (first.type == "cpu" and options.device == "auto"):
        cause = f"{options.ranks} ranks need as many CUDA GPUs, and torch finds none"
        raise RequestError(f"{cause}; use one rank, or --device cpu for processes on the CPU", field)
    if launchers is not None and (reserved := len(launchers) + 1) < options.ranks:
        raise RequestError(f"the cluster has resources for {reserved} ranks, not {options.ranks}; use fewer", field)
    if first.type == "cuda" and (last := max(device_of(r, options).index for r in range(options.ranks))) >= count:
        raise RequestError(f"a rank needs cuda:{last}, and torch finds {count} GPUs; use fewer or others", field)
