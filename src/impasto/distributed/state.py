"""The process groups of one rank, and its shard of the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from impasto.accelerators.block_cache.policy import TokenShards
from impasto.distributed.context_parallel import ContextParallel
from impasto.distributed.dims import ParallelDims
from impasto.distributed.tensor_parallel import shard_weights
from impasto.models.devices import out_of_memory
from impasto.models.model import Model
from impasto.utils.blocks import block_lists
from impasto.utils.tensors import quantizes_activations, scaled_errors

_BLOCKS_COMPARED = 2  # of each list: the first divides the tokens in some plans, and the second is like the rest


class ParallelState:
    """One rank's place in the device mesh. All ranks create theirs at the same time, after joining the world."""

    def __init__(self, dims: ParallelDims, rank: int, device: torch.device) -> None:
        self.dims, self.rank = dims, rank
        self._context_parallel: dict[int, ContextParallel] = {}  # by denoiser
        if dims.group_size > 1:
            from torch.distributed.device_mesh import init_device_mesh

            shape = dims.cfg, dims.ring, dims.ulysses, dims.tensor, 1
            names = "cfg", "ring", "ulysses", "tensor", "alone"
            self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
        groups = [dist.new_group(list(dims.cfg_group(group)), backend="gloo") for group in range(dims.cfg)]
        group, rank_in_group = divmod(rank, dims.group_size)
        self._group_shards = _DistributedShards(groups[group], rank_in_group // dims.tensor, dims.sequence)
        self._world_shards = _DistributedShards(dist.group.WORLD, rank_in_group // dims.tensor, dims.sequence)

    def shard_weights(self, denoiser: torch.nn.Module) -> None:
        if self.dims.tensor > 1:
            shard_weights(denoiser, self._mesh["tensor"])

    def shard_sequences(self, model: Model) -> None:
        for denoiser in model.denoisers if self.dims.sequence > 1 else ():
            self._context_parallel[id(denoiser)] = ContextParallel(denoiser, model.checkpoint.family, self._mesh)

    def token_shards(self, both_groups: bool) -> TokenShards:
        """Return the ranks that make the block cache's decisions together for a call."""
        return self._world_shards if both_groups else self._group_shards if self.dims.group_size > 1 else TokenShards()

    def local_tokens(self, denoiser: torch.nn.Module) -> int | None:
        """Return this rank's tokens in the denoiser's last call, or None if it had them all."""
        context_parallel = self._context_parallel.get(id(denoiser))
        return context_parallel.tokens if context_parallel else None

    def verify_sequence_split(self, denoiser: torch.nn.Module, call: Callable[[], object]) -> bool:
        """Return whether a call gives the same output with its sequence divided and whole, on the first blocks alone.

        diffusers' context-parallel plan may not provide for all of a call's arguments.
        """
        lists = block_lists(denoiser)
        vars(denoiser).update({name: list(blocks)[:_BLOCKS_COMPARED] for name, blocks in lists.items()})
        try:
            with torch.compiler.set_stance("force_eager"):
                divided = call()
                try:
                    with self._context_parallel[id(denoiser)].undivided():
                        whole = call()
                except Exception as error:
                    if out_of_memory(error) and self.dims.tensor == 1:
                        return True  # the whole sequence does not fit, which may be why it is divided
                    raise
            found = scaled_errors(divided, whole, quantizes_activations(denoiser))
            return not any(error > 1 for error in found)  # NaN passes here, and is reported later
        finally:
            for name in lists:
                del vars(denoiser)[name]


@dataclass(frozen=True)
class _DistributedShards(TokenShards):
    group: Any
    index: int  # of this rank's shard of the sequence
    count: int

    def relative_change(self, before: torch.Tensor, signal: torch.Tensor) -> float:
        sums = torch.stack([part.abs().sum(dtype=torch.float32) for part in (signal - before, before)]).cpu().double()
        dist.all_reduce(sums, group=self.group)
        return float(sums[0] / sums[1])

    def local_part(self, whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        longer = [axis for axis, (a, b) in enumerate(zip(whole.shape, like.shape, strict=False)) if a > b]
        return whole.tensor_split(self.count, longer[0])[self.index] if longer else whole
