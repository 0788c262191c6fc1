"""What text encoders answered lately, so that a repeated prompt is not encoded again."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

_MAX_ENTRIES = 1024


class Embeddings:
    """Kept in host memory, the least recently used leaving first. For the device's thread only."""

    def __init__(self, megabytes: int) -> None:
        self.hits = self.misses = self.bytes = 0
        self._room = megabytes * 2**20
        self._entries: OrderedDict[Hashable, Encoding] = OrderedDict()

    def encode(self, encoder: Any, state: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`state` is whatever else shapes the output, such as the LoRAs."""
        if not self._room or (inputs := digest(args, kwargs)) is None:
            return encoder(*args, **kwargs)
        key = id(encoder), state, inputs
        if key in self._entries:
            self.hits += 1
            self._entries.move_to_end(key)
            return self._entries[key].output()
        self.misses += 1
        output = encoder(*args, **kwargs)
        if 0 < _size(tree_flatten(output)[0]) <= self._room:
            self._entries[key] = Encoding(output)
            self.bytes += self._entries[key].bytes
            while self.bytes > self._room or len(self._entries) > _MAX_ENTRIES:
                self.bytes -= self._entries.popitem(last=False)[1].bytes
        return output


class Encoding:
    """A copy of an encoder's output, since pipelines write into theirs. A language model's KV cache is left out."""

    def __init__(self, output: Any) -> None:
        leaves, self._structure = tree_flatten(output)
        self._leaves = [(t.to("cpu", copy=True), t.device) if isinstance(t, torch.Tensor) else None for t in leaves]
        self.bytes = _size(leaves)

    def output(self) -> Any:
        return tree_unflatten([leaf and leaf[0].to(leaf[1], copy=True) for leaf in self._leaves], self._structure)


def digest(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """None for a call that carries state, as those of a model that is writing text do."""
    leaves, structure = tree_flatten((args, kwargs))
    if kwargs.get("use_cache") or not all(isinstance(leaf, torch.Tensor | int | float | str | None) for leaf in leaves):
        return None
    hasher = hashlib.sha256(str(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            hasher.update(repr((leaf.shape, leaf.dtype)).encode())
            hasher.update(leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(leaf).encode())
    return hasher.hexdigest()


def _size(leaves: list[Any]) -> int:
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
