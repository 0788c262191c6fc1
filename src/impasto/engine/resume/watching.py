"""Cheap looks at a denoiser call's arguments: whether they are those of a logged call, and whether it changed them."""

import itertools
from collections.abc import Mapping, Sequence
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch

from impasto.engine.pipeline.deferred_control import is_deferred
from impasto.utils.tensors import scaled_errors, tensors_in

_SAMPLED_TENSORS, _SAMPLED_VALUES = 8, 256
_MAX_PARTS = 100_000
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_STATELESS = torch.nn.Module, type, ModuleType, FunctionType, MethodType


def samples_of(arguments: object) -> list[torch.Tensor]:
    """Return evenly spaced values of the first few tensors in a call's arguments."""
    tensors = itertools.islice((each for each in tensors_in(arguments) if not is_deferred(each)), _SAMPLED_TENSORS)
    # An odd stride, so that it does not meet the same channel every time.
    return [each.detach().reshape(-1)[:: each.numel() // _SAMPLED_VALUES | 1].clone() for each in tensors]


def are_equal(found: object, expected: object) -> bool:
    ours, theirs = list(tensors_in(found)), list(tensors_in(expected))
    return len(ours) == len(theirs) and all(torch.equal(a, b.to(a.device)) for a, b in zip(ours, theirs, strict=True))


def are_alike(found: object, expected: object, is_rough: bool) -> bool:
    """Return whether the tensors of two values differ by no more than another kernel's rounding."""
    ours, theirs = list(tensors_in(found)), list(tensors_in(expected))
    if [(each.shape, each.dtype) for each in ours] != [(each.shape, each.dtype) for each in theirs]:
        return False
    pairs = ((a, b.to(a.device)) for a, b in zip(ours, theirs, strict=True))
    return all(torch.equal(a, b) or next(scaled_errors(a, b, is_rough)) <= 1 for a, b in pairs)


def state_of(arguments: Sequence[object]) -> list[object]:
    """Return a list that differs once anything inside the arguments has been changed, such as a KV cache.

    It goes by contents, since a denoiser may extend a cache and then cut it back to what it was.
    """
    state: list[object] = []
    parts, seen = [], set()
    for argument in arguments:
        # An argument itself cannot be replaced, so torch's count of the writes to it is enough.
        if isinstance(argument, torch.Tensor) and not (is_deferred(argument) or argument.is_inference()):
            state.append(argument._version)
        else:
            parts.append(argument)
    for part in parts:  # it grows
        if isinstance(part, int | float | str | bytes | None):
            state.append(part)
        elif isinstance(part, torch.Tensor):
            state.append(None if is_deferred(part) else _state_of_tensor(part))
        elif isinstance(part, torch.Generator):
            state.append(part.get_state().numpy().tobytes())
        elif isinstance(part, np.ndarray):
            state.append(part.tobytes())
        elif id(part) not in seen:
            seen.add(id(part))
            members = _members(part)
            state.append((type(part), len(members)))
            parts += members
        if len(parts) > _MAX_PARTS:
            return [object()]  # equal to no other state
    return state


def _state_of_tensor(tensor: torch.Tensor) -> object:
    """The checksum sums the bits as integers, so no change is lost in rounding."""
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    writes = None if tensor.is_inference() else tensor._version
    return tensor.shape, writes, values.view(_INTEGERS[values.element_size()]).sum(dtype=torch.int64).item()


def _members(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, Sequence | set):
        return list(value)
    if isinstance(value, _STATELESS):
        return []
    slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
    return [*getattr(value, "__dict__", {}).values(), *slots]
