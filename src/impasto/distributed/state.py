"""One rank's place in a split: its groups, and its share of the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from impasto.accelerators.block_cache.cache import block_lists
from impasto.accelerators.block_cache.policy import TokenShards
from impasto.distributed.context_parallel import SharedSequence
from impasto.distributed.dims import ParallelDims
from impasto.distributed.tensor_parallel import slice_weights
from impasto.models.devices import out_of_memory
from impasto.models.model import Model
from impasto.utils.tensors import errors, quantizes_activations

_BLOCKS_COMPARED = 2  # of each list: the first divides the tokens in some plans, and the second is like the rest


class ParallelState:
    def __init__(self, split: ParallelDims, rank: int, device: torch.device) -> None:
        """Every rank makes one at the same time, once it has joined the process group."""
        self.split, self.rank, self.device = split, rank, device
        self._sequences: dict[int, SharedSequence] = {}
        self._mesh: Any = None
        if split.team_size > 1:
            from torch.distributed.device_mesh import init_device_mesh

            shape = split.guidance, split.ring, split.ulysses, split.tensor, 1
            names = "guidance", "ring", "ulysses", "tensor", "alone"
            self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
        teams = [dist.new_group(list(split.team(team)), backend="gloo") for team in range(split.guidance)]
        team, within = divmod(rank, split.team_size)
        self._in_team = _Ranks(teams[team], within // split.tensor, split.sequence)
        self._in_all = _Ranks(dist.group.WORLD, within // split.tensor, split.sequence)

    def slice(self, denoiser: Any) -> None:
        if self.split.tensor > 1:
            slice_weights(denoiser, self._mesh["tensor"])

    def divide(self, model: Model) -> None:
        for denoiser in model.denoisers if self.split.sequence > 1 else ():
            self._sequences[id(denoiser)] = SharedSequence(denoiser, model.checkpoint.family, self._mesh)

    def spread(self, both_teams: bool) -> TokenShards:
        return self._in_all if both_teams else self._in_team if self.split.team_size > 1 else TokenShards()

    def own_tokens(self, denoiser: Any) -> int | None:
        """In its last call, or None if this rank had them all."""
        sequence = self._sequences.get(id(denoiser))
        return sequence.tokens if sequence else None

    def divides_rightly(self, denoiser: Any, call: Callable[[], Any]) -> bool:
        """A plan may not foresee a call's arguments. So compare it divided and not, on the first blocks alone."""
        lists = block_lists(denoiser)
        vars(denoiser).update({name: list(blocks)[:_BLOCKS_COMPARED] for name, blocks in lists.items()})
        try:
            with torch.compiler.set_stance("force_eager"):
                divided = call()
                try:
                    with self._sequences[id(denoiser)].undivided():
                        whole = call()
                except Exception as error:
                    if out_of_memory(error) and self.split.tensor == 1:
                        return True  # which may be why it is divided
                    raise
            found = errors(divided, whole, quantizes_activations(denoiser))
            return not any(error > 1 for error in found)  # NaN is reported as such later
        finally:
            for name in lists:
                del vars(denoiser)[name]


@dataclass(frozen=True)
class _Ranks(TokenShards):
    group: Any
    share: int
    shares: int

    def change(self, before: torch.Tensor, signal: torch.Tensor) -> float:
        sums = torch.stack([part.abs().sum(dtype=torch.float32) for part in (signal - before, before)]).cpu().double()
        dist.all_reduce(sums, group=self.group)
        return float(sums[0] / sums[1])

    def own(self, whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        longer = [axis for axis, (a, b) in enumerate(zip(whole.shape, like.shape, strict=False)) if a > b]
        return whole.tensor_split(self.shares, longer[0])[self.share] if longer else whole
