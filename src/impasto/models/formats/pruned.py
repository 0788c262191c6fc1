"""Support for pruned MiniMax-H3 files, which diffusers refuses.

Their AdaLN layers read a few values that are interpolated from a table of timesteps, with no activation, in place of
the wide timestep embedding. That removes 13 of the model's 33 billion weights.
"""

from collections.abc import Mapping

import diffusers
import torch

from impasto.models.formats.stored import StoredWeight

TABLE = "adaln_t_table"


def prune_like(model: diffusers.ModelMixin, weights: Mapping[str, StoredWeight]) -> None:
    """If the weights are from a pruned file, swap the pruned layers into the model, on the meta device."""
    shape = next((weight.shape for key, weight in weights.items() if key.rpartition(".")[2] == TABLE), ())
    if type(model).__name__ != "MiniMaxH3Transformer3DModel" or len(shape) != 2:
        return
    dtype = model.context_embedder.weight.dtype
    with torch.device("meta"):
        model.time_proj, model.time_embedder = torch.nn.Identity(), _TimestepTable(*shape)
        for block in model.transformer_blocks:
            linear = torch.nn.Linear(shape[1], block.adaln_proj.linear.out_features)
            block.adaln_proj = _BlockModulation(linear, block.adaln_proj.hidden_size, dtype)
        model.norm_out = _OutputNorm(model.norm_out.norm, torch.nn.Linear(shape[1], model.norm_out.linear.out_features))
    model._keep_in_fp32_modules = [*model._keep_in_fp32_modules, "linear"]  # the AdaLN layers, as in ComfyUI


class _TimestepTable(torch.nn.Module):
    """A timestep embedding that interpolates between rows for evenly spaced timesteps from 0 to 1."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = torch.nn.Parameter(torch.empty(rows, width))

    def forward(self, timestep: torch.Tensor) -> torch.Tensor:
        last = len(self.table) - 1
        position = timestep.clamp(0, 1) * last
        row = position.long().clamp(max=last - 1)
        return self.table[row].lerp(self.table[row + 1], (position - row)[:, None])


class _BlockModulation(torch.nn.Module):
    """The AdaLN projection of a block. It returns shifts, scales and gates, with a row per timestep and modality."""

    def __init__(self, linear: torch.nn.Linear, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear, self._hidden_size, self._dtype = linear, hidden_size, dtype

    def forward(self, temb: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.linear(temb).to(self._dtype).view(-1, 6, self._hidden_size).unbind(1))


class _OutputNorm(torch.nn.Module):
    """The last norm, shifted and scaled by each token's timestep."""

    def __init__(self, norm: torch.nn.Module, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.norm, self.linear = norm, linear

    def forward(self, hidden_states: torch.Tensor, temb: torch.Tensor, timestep_indices: torch.Tensor) -> torch.Tensor:
        shift, scale = self.linear(temb).to(hidden_states.dtype)[timestep_indices].chunk(2, dim=-1)
        return torch.addcmul(shift, self.norm(hidden_states), 1 + scale)
