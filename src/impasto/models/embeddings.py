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
        key = id(encoder), state, inputs, _hooks(encoder)
        if key in self._entries:
            self.hits += 1
            self._entries.move_to_end(key)
            return self._entries[key].output()
        self.misses += 1
        output = encoder(*args, **kwargs)
        key = *key[:-1], _hooks(encoder)  # transformers adds some of its own at the first call
        if 0 < _size(_leaves(output)[0]) <= self._room and key not in self._entries:
            self._entries[key] = Encoding(output)
            self.bytes += self._entries[key].bytes
            while self.bytes > self._room or len(self._entries) > _MAX_ENTRIES:
                self.bytes -= self._entries.popitem(last=False)[1].bytes
        return output


class Encoding:
    """A copy of an encoder's output, since pipelines write into theirs. A language model's KV cache is left out."""

    def __init__(self, output: Any) -> None:
        leaves, self._structure = _leaves(output)
        self._leaves = [(_copy(t, "cpu"), t.device) if isinstance(t, torch.Tensor) else None for t in leaves]
        self.bytes = _size(leaves)

    def output(self) -> Any:
        return tree_unflatten([leaf and _copy(*leaf) for leaf in self._leaves], self._structure)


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


def _hooks(encoder: Any) -> Hashable:
    """A pipeline may read its encoder through a hook, which a cached answer would never call."""
    return tuple(number for module in encoder.modules() for number in module._forward_hooks)


def _leaves(output: Any) -> tuple[list[Any], Any]:
    """A language model that was asked for its hidden states also gives logits, which are larger and not wanted."""
    leaves, structure = tree_flatten(output)
    if isinstance(output, dict) and "hidden_states" in output and (logits := output.get("logits")) is not None:
        leaves = [logits.new_full((), torch.nan).expand_as(logits) if leaf is logits else leaf for leaf in leaves]
    return leaves, structure


def _copy(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    if any(tensor.stride()) or not tensor.numel():
        return tensor.to(device, copy=True)
    return tensor[(0,) * tensor.ndim].to(device, copy=True).expand_as(tensor)


def _size(leaves: list[Any]) -> int:
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor) and any(leaf.stride()))
