"""Helpers for the tensors in a call's arguments and outputs: finding them, comparing them, and waiting for them."""

from collections.abc import Hashable, Iterator

import torch

Args = tuple[object, ...]
Kwargs = dict[str, object]


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in nested containers. Unlike torch's pytree, this also enters unregistered subclasses."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def shape_of(value: object) -> Hashable:
    """Return a key of all but the tensors' contents, or None if `value` has an object that a call may mutate."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.device
    if type(value) is tuple or type(value) is dict or type(value) is list:
        items = tuple(map(shape_of, value.items() if isinstance(value, dict) else value))
        return None if None in items else items
    return (value,) if isinstance(value, int | float | str | None) else None


def is_equal(a: object, b: object) -> bool:
    """Return whether two tensors or plain values are equal. Any other object is equal only to itself."""
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
    return type(a) is type(b) and isinstance(a, int | float | str) and a == b


def quantizes_activations(model: object) -> bool:
    """Whether any layer quantizes its input, which turns a difference in the last bit into a large one."""
    return isinstance(model, torch.nn.Module) and any(getattr(m, "quantizes_input", False) for m in model.modules())


def scaled_errors(found: object, expected: object, quantized: bool = False) -> Iterator[float]:
    """Yield each tensor's relative error, scaled so that 1 is the most that another kernel's rounding explains.

    Outputs computed from `quantized` activations get the tolerance of half precision, whatever their dtype.
    """
    for ours, theirs in zip(tensors_in(found), tensors_in(expected), strict=True):
        # A GPU may run float32 matmuls in TF32, with a ten-bit mantissa.
        allowed = 5e-2 if quantized or theirs.element_size() < 4 else 1e-4 if theirs.is_cpu else 3e-3
        yield float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-20)) / allowed


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
