"""Traces a checkpoint converter on meta tensors, and records how it computes each output tensor.

Diffusers' converters take a whole state dict in memory, and know nothing of quantization. With the trace, a file can
be read one tensor at a time, and a quantized weight's scales can follow its rows when a fused QKV is split.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import PyTree, tree_leaves, tree_map_only

StateDict = dict[str, torch.Tensor]
Converter = Callable[[StateDict], StateDict]
Reader = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Recipe:
    """A traced computation of one tensor of a model from the tensors of a file."""

    shape: tuple[int, ...]
    sources: Mapping[str, tuple[int, ...]]  # the shape of each tensor that it reads, by its key in the file
    compute: Callable[[Reader], torch.Tensor]

    def rows(self) -> torch.Tensor | None:
        """Return the indices of the source's rows that make up the result, or None if it is not just such rows."""
        (shape, *others) = self.sources.values() or [()]
        if others or len(shape) != 2 or self.shape[1:] != shape[1:]:
            return None
        # Probe with two columns of distinct integers. They stay paired only if no column is moved or changed.
        numbered = torch.arange(2 * shape[0]).view(-1, 2)
        try:
            result = self.compute(lambda key: numbered)
        except (RuntimeError, IndexError):
            return None
        if result.shape != (self.shape[0], 2) or result.dtype != numbered.dtype:
            return None
        rows = result[:, 0] // 2
        return rows if torch.equal(result, torch.stack([2 * rows, 2 * rows + 1], dim=1)) else None


def trace(converter: Converter, shapes: Mapping[str, Sequence[int]]) -> dict[str, Recipe]:
    """Return a recipe for each tensor that `converter` makes from a state dict with these shapes."""
    recorder = _Recorder()
    state = {key: recorder.source(key, tuple(shape)) for key, shape in shapes.items()}
    with recorder:
        converted = converter(state)
    return {key: recorder.recipe_of(tensor) for key, tensor in converted.items() if tensor is not None}


class _Recorder(TorchFunctionMode):
    """A torch function mode that records a recipe for every tensor computed under it."""

    def __init__(self) -> None:
        self._recipes: dict[int, tuple[torch.Tensor, Recipe]] = {}  # holds the tensor, so that its id is not reused

    def source(self, key: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = torch.empty(shape, device="meta")
        self._recipes[id(tensor)] = tensor, Recipe(shape, {key: shape}, lambda read: read(key))
        return tensor

    def recipe_of(self, tensor: torch.Tensor) -> Recipe:
        if id(tensor) in self._recipes:
            return self._recipes[id(tensor)][1]
        return Recipe(tuple(tensor.shape), {}, lambda read: tensor)  # a constant that the converter made

    def __torch_function__(self, func: Callable[..., PyTree], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.split:
            args = args[0], _scaled_sizes(args[1], args[0].shape[(kwargs or {}).get("dim", 0)]), *args[2:]
        output = func(*args, **(kwargs or {}))
        call = tree_map_only(torch.Tensor, self.recipe_of, (args, kwargs or {}))
        inputs = [leaf for leaf in tree_leaves(call) if isinstance(leaf, Recipe)]
        sources = {key: shape for recipe in inputs for key, shape in recipe.sources.items()}
        for index, tensor in enumerate(tree_leaves(output)):
            if isinstance(tensor, torch.Tensor):
                self._recipes[id(tensor)] = tensor, Recipe(tuple(tensor.shape), sources, _replay(func, call, index))
        return output


def _replay(func: Callable[..., object], call: PyTree, index: int) -> Callable[[Reader], torch.Tensor]:
    def compute(read: Reader) -> torch.Tensor:
        args, kwargs = tree_map_only(Recipe, lambda recipe: recipe.compute(read), call)
        output: torch.Tensor = tree_leaves(func(*args, **kwargs))[index]
        return output

    return compute


def _scaled_sizes(sizes: int | Sequence[int], total: int) -> int | list[int]:
    """Scale split sizes to `total`, because some converters hard-code the released model's width."""
    return sizes if isinstance(sizes, int) else [size * total // sum(sizes) for size in sizes]
