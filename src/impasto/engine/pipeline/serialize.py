"""Converts a component's output to plain data and tensors, which can go to another process without pickle."""

import sys
from typing import Any

import torch

Serialized = list[Any]

# Only dicts and these objects are rebuilt. Others, such as a language model's KV cache, become None.
_DISTRIBUTION = "Distribution"


def serialize(value: object, values: bool = True) -> Serialized:
    """Return a tree of [kind, content, ...] lists. Without `values`, floating-point tensors keep only their shape."""
    if isinstance(value, torch.Tensor):
        if not values and value.is_floating_point():
            return _shape_only(value)
        return ["tensor", value.detach().to("cpu", copy=True), value.is_cpu]
    if type(value) is list or type(value) is tuple:
        return [type(value).__name__, [serialize(item, values) for item in value]]
    if isinstance(value, dict) or type(value).__name__.endswith(_DISTRIBUTION):
        members = value if isinstance(value, dict) else vars(value)
        data = {key: serialize(item, values) for key, item in members.items()}
        return ["object", data, type(value).__module__, type(value).__qualname__]
    return ["value", value if isinstance(value, str | int | float) else None]


def without_values(data: Serialized) -> Serialized:
    """Reduce the floating-point tensors in serialized data to their shapes."""
    kind, content, *rest = data
    if kind == "tensor" and content.is_floating_point():
        return [*_shape_only(content)[:-1], *rest]
    if kind in ("list", "tuple"):
        return [kind, list(map(without_values, content))]
    return [kind, {key: without_values(item) for key, item in content.items()}, *rest] if kind == "object" else data


def deserialize(data: Serialized, device: torch.device) -> object:
    kind, content, *rest = data
    if kind == "tensor":
        return content if rest[0] else content.to(device)
    if kind == "blank":
        return torch.zeros(content, dtype=getattr(torch, rest[0]), device="cpu" if rest[1] else device)
    if kind in ("list", "tuple"):
        items = [deserialize(item, device) for item in content]
        return items if kind == "list" else tuple(items)
    if kind == "value":
        return content
    members = {key: deserialize(item, device) for key, item in content.items()}
    found = getattr(sys.modules[rest[0]], rest[1])  # nothing is imported, and only these two kinds are made
    if issubclass(found, dict):
        return found(**members)
    assert found.__name__.endswith(_DISTRIBUTION)
    made = object.__new__(found)
    vars(made).update(members)
    return made


def _shape_only(tensor: torch.Tensor) -> Serialized:
    return ["blank", list(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.is_cpu]
