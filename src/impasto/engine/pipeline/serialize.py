"""A component's output as plain data and tensors, which can cross to another process without pickle."""

import sys
from typing import Any

import torch

# The objects that are rebuilt. Others, such as a language model's KV cache, become None.
_DISTRIBUTION = "Distribution"


def serialize(value: Any, values: bool = True) -> Any:
    """A tree of [kind, ...] lists. Without `values`, floating-point tensors leave only their shape."""
    if isinstance(value, torch.Tensor):
        if not values and value.is_floating_point():
            return _blank(value)
        return ["tensor", value.detach().to("cpu", copy=True), value.is_cpu]
    if type(value) in (list, tuple):
        return [type(value).__name__, [serialize(item, values) for item in value]]
    if isinstance(value, dict) or type(value).__name__.endswith(_DISTRIBUTION):
        members = value if isinstance(value, dict) else vars(value)
        frozen = {key: serialize(item, values) for key, item in members.items()}
        return ["object", frozen, type(value).__module__, type(value).__qualname__]
    return ["value", value if isinstance(value, str | int | float) else None]


def hollowed(frozen: Any) -> Any:
    kind, content, *rest = frozen
    if kind == "tensor" and content.is_floating_point():
        return [*_blank(content)[:-1], *rest]
    if kind in ("list", "tuple"):
        return [kind, list(map(hollowed, content))]
    return [kind, {key: hollowed(item) for key, item in content.items()}, *rest] if kind == "object" else frozen


def deserialize(frozen: Any, device: torch.device) -> Any:
    kind, content, *rest = frozen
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


def _blank(tensor: torch.Tensor) -> list[Any]:
    return ["blank", list(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.is_cpu]
