"""A placeholder for an encoder's output, which computes its value when it is first used."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import torch
from torch.utils._pytree import tree_map_only

from impasto.utils.tensors import Args, Kwargs

T = TypeVar("T")


class Deferred(torch.Tensor):
    """Stands for the value that `compute` returns. Any operation on it, even reading its shape, gets that value."""

    value: Callable[[], Any]

    def __new__(cls, compute: Callable[[], object]) -> Self:
        deferred = torch.Tensor._make_subclass(cls, torch.empty(0))
        deferred.value = functools.cache(compute)
        return deferred

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return func(*computed(args), **computed(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        """Read an attribute that tensors lack, since the value may be another object, such as a KV cache."""
        if name.startswith("_"):  # libraries probe for private attributes, which is not a use
            raise AttributeError(name)
        return getattr(self.value(), name)


def computed(tree: T) -> T:
    """Replace each Deferred in nested containers by its value."""
    return cast(T, tree_map_only(Deferred, lambda deferred: deferred.value(), tree))
