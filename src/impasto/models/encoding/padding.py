"""Finds the padding in a text encoder's call, removes it from the arguments, and restores it in the outputs."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch

from impasto.utils.tensors import Args, Kwargs


@dataclass(frozen=True)
class Padding:
    """The positions that an attention mask hides in every prompt of a batch."""

    batch_size: int
    is_token: torch.Tensor  # for each position, whether any prompt has a token there
    positional: list[str]  # the names of the call's positional arguments

    @classmethod
    def of(cls, encoder: torch.nn.Module, args: Args, kwargs: Kwargs) -> Self | None:
        """Return a call's padding, or None if it has none that can be removed."""
        positional = list(inspect.signature(encoder.forward).parameters)[: len(args)]
        mask = (dict(zip(positional, args, strict=False)) | kwargs).get("attention_mask")
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or len(positional) != len(args):
            return None
        mask = mask.cpu()
        # Attention over a prompt with no tokens may fall on its padding.
        if not ((mask == 0) | (mask == 1)).all() or not mask.bool().any(1).all():
            return None
        is_token = mask.bool().any(0)
        return None if is_token.all() else cls(len(mask), is_token, positional)

    @property
    def layout(self) -> str:
        """The order of tokens and padding, such as "10" for padding on the right."""
        return "".join(str(int(is_token)) for is_token in self.is_token.unique_consecutive())

    def remove(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the call's arguments without the padding."""
        args = tuple(map(self._removed, self.positional, args))
        return args, {name: self._removed(name, value) for name, value in kwargs.items()}

    def restore(self, outputs: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Give the outputs of a call without padding their full length, with zeros in the padding."""
        restored, positions = dict(outputs), self.is_token.nonzero().flatten()
        for index, output in outputs.items():
            if output.ndim > 2 and output.shape[:2] == (self.batch_size, len(positions)):
                zeros = output.new_zeros(self.batch_size, len(self.is_token), *output.shape[2:])
                restored[index] = zeros.index_copy_(1, positions.to(output.device), output)
        return restored

    def zeroed(self, output: torch.Tensor) -> torch.Tensor:
        """Return a copy of an output of the padded call, with zeros in the padding."""
        output = output.clone()
        if output.ndim > 2 and output.shape[:2] == (self.batch_size, len(self.is_token)):
            output[:, ~self.is_token.to(output.device)] = 0
        return output

    def _removed(self, name: str, value: object) -> object:
        axis = 1 if name == "inputs_embeds" else -1 if name.endswith(("_ids", "_mask")) else None
        if axis is None or not isinstance(value, torch.Tensor) or value.shape[axis] != len(self.is_token):
            return value
        return value.index_select(axis, self.is_token.nonzero().flatten().to(value.device))
