"""A cache of text encoders' outputs, so that a repeated prompt is not encoded again."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from impasto.utils.tensors import Args, Kwargs

_MAX_ENTRIES = 1024


class EmbeddingCache:
    """An LRU cache of text encoders' outputs, in host memory. It is not thread-safe."""

    def __init__(self, megabytes: int) -> None:
        self.hits = self.misses = self.bytes = 0
        self._capacity = megabytes * 2**20
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def encode(
        self,
        encoder: torch.nn.Module,
        state: Hashable,
        args: Args,
        kwargs: Kwargs,
        call: Callable[..., object] | None = None,
    ) -> object:
        """Call the encoder, or return its cached output. `state` is all else that affects it, such as the LoRAs.

        `call` takes the encoder's place, to compute only part of its output. `state` must then tell which part.
        """
        call = call or encoder
        if not self._capacity or (inputs := _hash_inputs(args, kwargs)) is None:
            return call(*args, **kwargs)
        key = id(encoder), state, inputs, _peft_scales(encoder), _hook_ids(encoder)
        if key in self._entries:
            self.hits += 1
            self._entries.move_to_end(key)
            return self._entries[key].output()
        self.misses += 1
        output = call(*args, **kwargs)
        key = *key[:-1], _hook_ids(encoder)  # transformers adds hooks of its own at the first call
        if 0 < _size(_flatten(output)[0]) <= self._capacity and key not in self._entries:
            self._entries[key] = _Entry(output)
            self.bytes += self._entries[key].bytes
            while self.bytes > self._capacity or len(self._entries) > _MAX_ENTRIES:
                self.bytes -= self._entries.popitem(last=False)[1].bytes
        return output


class _Entry:
    """A copy of an encoder's output, since pipelines modify theirs in place. A KV cache in it is left out."""

    def __init__(self, output: object) -> None:
        leaves, self._structure = _flatten(output)
        self._leaves = [(_copy(t, "cpu"), t.device) if isinstance(t, torch.Tensor) else None for t in leaves]
        self.bytes = _size(leaves)

    def output(self) -> object:
        return tree_unflatten([leaf and _copy(*leaf) for leaf in self._leaves], self._structure)


def _hash_inputs(args: Args, kwargs: Kwargs) -> str | None:
    """Hash a call's arguments. Return None for a stateful call, such as one step of text generation."""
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


def _hook_ids(encoder: torch.nn.Module) -> Hashable:
    """Return the forward hooks' ids. A pipeline may read its encoder through a hook, which a cache hit would skip."""
    return tuple(number for module in encoder.modules() for number in module._forward_hooks)


def _peft_scales(encoder: torch.nn.Module) -> Hashable:
    """Return the scales of the LoRAs that peft has attached, which a pipeline sets around its call of the encoder."""
    layers = encoder.modules() if hasattr(encoder, "peft_config") else ()
    return tuple(tuple(scales.items()) for layer in layers if isinstance(scales := vars(layer).get("scaling"), dict))


def _flatten(output: object) -> tuple[list[object], TreeSpec]:
    """Flatten an output. Logits that come with hidden states are large and unused, so they become a NaN placeholder."""
    leaves, structure = tree_flatten(output)
    if isinstance(output, dict) and "hidden_states" in output and (logits := output.get("logits")) is not None:
        leaves = [logits.new_full((), torch.nan).expand_as(logits) if leaf is logits else leaf for leaf in leaves]
    return leaves, structure


def _copy(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    if any(tensor.stride()) or not tensor.numel():
        return tensor.to(device, copy=True)
    return tensor[(0,) * tensor.ndim].to(device, copy=True).expand_as(tensor)


def _size(leaves: list[object]) -> int:
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor) and any(leaf.stride()))
