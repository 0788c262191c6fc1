"""The tensors in a call's arguments and outputs: finding them, comparing them, and waiting for them."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def shape_of(value: Any) -> Hashable:
    """All but the numbers in its tensors. None if it holds an object, which a call may change, so none is repeated."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.device
    if type(value) in (dict, list, tuple):
        items = tuple(map(shape_of, value.items() if isinstance(value, dict) else value))
        return None if None in items else items
    return (value,) if isinstance(value, int | float | str | None) else None


def quantizes_activations(model: Any) -> bool:
    """Whether a layer rounds its input to a few bits, which turns a difference in the last bit into a large one."""
    return isinstance(model, torch.nn.Module) and any(getattr(m, "quantizes_input", False) for m in model.modules())


def errors(found: Any, expected: Any, quantized: bool = False) -> Iterator[float]:
    """Each tensor's relative error, where 1 is what another kernel's rounding can explain.

    Outputs that come of `quantized` activations round as coarsely as half precision, whatever their dtype.
    """
    for ours, theirs in zip(tensors_in(found), tensors_in(expected), strict=True):
        # A GPU may round float32 products to ten bits.
        allowed = 5e-2 if quantized or theirs.element_size() < 4 else 1e-4 if theirs.is_cpu else 3e-3
        yield float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-20)) / allowed


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
