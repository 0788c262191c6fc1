"""Puts off a ControlNet's call until its residuals are used, so that a skipped denoiser call skips the ControlNet too.

A pipeline calls its ControlNet before any accelerator has seen the step. So it gets placeholders with the shapes of
the last such call, and what it does to them, such as casting or padding for CFG, is only noted. The net runs when a
value is needed: by a denoiser call that is computed, or by any code that reads one. No residual is ever reused.
"""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from impasto.engine.pipeline.denoiser_call import call_layout
from impasto.utils.tensors import Args, Kwargs

_Work = deque[Callable[[], None]]  # a net's call and the operations on its outputs, in order, that have yet to run


class DeferredControl:
    """Defers the ControlNet calls of one run."""

    def __init__(self, outputs: Mapping[Hashable, object] | None = None) -> None:
        self.outputs = dict(outputs or {})  # by call layout: the last output, with a _Shape in place of each tensor

    def call(self, net: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
        # A net may return None in place of residuals whose scale is 0.
        zeros = tuple(leaf == 0 for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, int | float))
        if (layout := (call_layout(net, args, kwargs), zeros)) in self.outputs:
            args, kwargs = tree_map(lambda leaf: leaf, (args, kwargs))  # the pipeline may go on to change its dicts
            return _deferred(self.outputs[layout], deque(), lambda: net(*_resolved(args), **_resolved(kwargs)))
        output = net(*args, **kwargs)
        if all(isinstance(leaf, torch.Tensor | None) for leaf in tree_leaves(output)):
            self.outputs[layout] = tree_map_only(torch.Tensor, lambda each: _Shape(each, each.device), output)
        return output

    def resolve(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the arguments of a denoiser call with their residuals computed."""
        return (_resolved(args), _resolved(kwargs)) if self.outputs else (args, kwargs)


def is_deferred(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a placeholder, whose values would run a ControlNet if they were read."""
    return isinstance(tensor, _Residual)


def _resolved(tree: Any) -> Any:
    """Replace the placeholders in nested containers by their values. Containers without any are returned as is."""
    if isinstance(tree, _Residual):
        return tree.value
    if not any(isinstance(leaf, _Residual) for leaf in tree_leaves(tree)):
        return tree
    if type(tree) is dict:  # its other entries stay the same objects, since a denoiser may write into one
        return {key: _resolved(item) for key, item in tree.items()}
    return tree_map_only(_Residual, lambda residual: residual.value, tree)


class _Shape:
    """All of a tensor but its values."""

    def __init__(self, like: torch.Tensor, device: torch.device) -> None:
        self.meta = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        self.device = device


class _Slot:
    """Where work leaves a placeholder's value. If it held the placeholder, skipped work would be a reference cycle."""

    value: torch.Tensor


class _Residual(torch.Tensor):
    """A placeholder for an output of a ControlNet, or for the result of an operation on one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    work: _Work
    slot: _Slot

    def __new__(cls, like: _Shape, work: _Work) -> Self:
        meta = like.meta
        new = torch.Tensor._make_wrapper_subclass(cls, meta.shape, meta.stride(), dtype=meta.dtype, device=like.device)
        new.work, new.slot = work, _Slot()
        return new

    @property
    def value(self) -> torch.Tensor:
        # All that was noted runs, and not only what this value needs, since the caller may write into the value.
        while self.work:
            self.work.popleft()()
        return self.slot.value

    def numpy(self, *, force: bool = False) -> Any:
        return self.value.numpy(force=force)

    def tolist(self) -> Any:
        return self.value.tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        residuals = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Residual)]
        work = residuals[0].work
        can_wait = work and all(each.work is work for each in residuals) and _is_pure(op)
        if can_wait and (shapes := _result_shapes(op, args, kwargs, residuals[0].device)) is not None:
            slot_args, slot_kwargs = _slots((args, kwargs))
            return _deferred(shapes, work, lambda: op(*_values(slot_args), **_values(slot_kwargs)))
        return op(*_resolved(args), **_resolved(kwargs))


def _deferred(shapes: object, work: _Work, compute: Callable[[], object]) -> object:
    """Return placeholders for the output of `compute`, and add it to `work`."""
    output = tree_map_only(_Shape, lambda shape: _Residual(shape, work), shapes)
    work.append(functools.partial(_fill, tree_leaves(_slots(output)), compute))
    return output


def _fill(slots: list[_Slot | None], compute: Callable[[], object]) -> None:
    for slot, value in zip(slots, tree_leaves(compute()), strict=True):
        if slot is not None:
            slot.value = value


def _slots(tree: Any) -> Any:
    return tree_map_only(_Residual, lambda residual: residual.slot, tree)


def _values(tree: Any) -> Any:
    return tree_map_only(_Slot, lambda slot: slot.value, tree)


def _is_pure(op: Any) -> bool:
    return not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags


def _result_shapes(op: Any, args: Args, kwargs: dict[str, Any], device: torch.device) -> object:
    """Return the shapes of an operation's result, or None if it depends on values or is not a tensor."""
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda each: _Shape(each, device).meta, (args, kwargs))
    try:
        result = op(*meta_args, **meta_kwargs | ({"device": "meta"} if kwargs.get("device") else {}))
    except Exception:  # if the operation is wrong, it fails again on the values
        return None
    if not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
        return None
    return tree_map_only(torch.Tensor, lambda each: _Shape(each, kwargs.get("device") or device), result)
