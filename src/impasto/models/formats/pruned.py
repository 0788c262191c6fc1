"""Pruned MiniMax-H3 files, which diffusers refuses.

Their AdaLN layers read a few values that are interpolated from a table of timesteps, with no activation, in place of
the wide timestep embedding. That removes 13 of the model's 33 billion weights.
"""

from collections.abc import Mapping
from typing import Any

import torch

from impasto.models.formats.stored import StoredWeight

TABLE = "adaln_t_table"


def prune_like(model: Any, weights: Mapping[str, StoredWeight]) -> None:
    """If the weights are pruned, give the model their layers, on the meta device."""
    shape = next((weight.shape for key, weight in weights.items() if key.rpartition(".")[2] == TABLE), ())
    if type(model).__name__ != "MiniMaxH3Transformer3DModel" or len(shape) != 2:
        return
    dtype = model.context_embedder.weight.dtype
    with torch.device("meta"):
        model.time_proj, model.time_embedder = torch.nn.Identity(), _TimestepTable(*shape)
        for block in model.transformer_blocks:
            block.adaln_proj = _BlockModulation(shape[1], block.adaln_proj, dtype)
        model.norm_out = _OutputNorm(shape[1], model.norm_out)
    model._keep_in_fp32_modules = [*model._keep_in_fp32_modules, "linear"]  # the AdaLN layers, as in ComfyUI


class _TimestepTable(torch.nn.Module):
    """Interpolates between rows that stand for evenly spaced timesteps from 0 to 1."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = torch.nn.Parameter(torch.empty(rows, width))

    def forward(self, timestep: torch.Tensor) -> torch.Tensor:
        last = len(self.table) - 1
        place = timestep.clamp(0, 1) * last
        row = place.long().clamp(max=last - 1)
        return self.table[row].lerp(self.table[row + 1], (place - row)[:, None])


class _BlockModulation(torch.nn.Module):
    """A block's shifts, scales and gates, with a row for each timestep and modality."""

    def __init__(self, width: int, stock: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(width, stock.linear.out_features)
        self._hidden_size, self._dtype = stock.hidden_size, dtype

    def forward(self, temb: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.linear(temb).to(self._dtype).view(-1, 6, self._hidden_size).unbind(1))


class _OutputNorm(torch.nn.Module):
    """The last norm, shifted and scaled by each token's timestep."""

    def __init__(self, width: int, stock: Any) -> None:
        super().__init__()
        self.norm, self.linear = stock.norm, torch.nn.Linear(width, stock.linear.out_features)

    def forward(self, hidden_states: torch.Tensor, temb: torch.Tensor, timestep_indices: torch.Tensor) -> torch.Tensor:
        shift, scale = self.linear(temb).to(hidden_states.dtype)[timestep_indices].chunk(2, dim=-1)
        return torch.addcmul(shift, self.norm(hidden_states), 1 + scale)
