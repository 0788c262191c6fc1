"""A default dtype for one thread. Torch has only one for the process, which the loaders change while they build."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from impasto.utils.tensors import Args, Kwargs
from impasto.utils.this_thread import replaced

_FACTORIES = _device_constructors()


@contextmanager
def own_default_dtype() -> Iterator[None]:
    """Have this thread's calls of `torch.set_default_dtype` affect no other thread, and end with this block."""
    mode = _DefaultDtype(torch.get_default_dtype())
    with ExitStack() as changed:

        def set_default(_: object, dtype: torch.dtype) -> None:
            changed.close()
            mode.dtype = dtype
            if dtype != mode.usual:
                changed.enter_context(_outermost(mode))
                changed.enter_context(replaced(torch, "get_default_dtype", lambda _: dtype))

        with (
            replaced(torch, "set_default_dtype", set_default),
            replaced(torch.nn.Module, "register_parameter", mode.register_parameter),
            replaced(torch.nn.Module, "register_buffer", mode.register_buffer),
        ):
            yield


@contextmanager
def _outermost(mode: TorchFunctionMode) -> Iterator[None]:
    """Put a mode below all others, since a model's part may change the default inside `with torch.device(...)`."""
    _set_modes([mode, *_get_current_function_mode_stack()])
    try:
        yield
    finally:
        _set_modes([each for each in _get_current_function_mode_stack() if each is not mode])


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


class _DefaultDtype(TorchFunctionMode):
    """Computes again in `dtype` whatever came out in the process's default dtype only for being the default."""

    def __init__(self, usual: torch.dtype) -> None:
        super().__init__()
        self.usual = self.dtype = usual
        self._intended: WeakSet[torch.UntypedStorage] = WeakSet()  # of tensors that were asked for in the usual dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        output = func(*args, **(kwargs := kwargs or {}))
        if not (isinstance(output, torch.Tensor) and output.dtype == self.usual):
            return output
        leaves = tree_leaves((args, kwargs))
        if func is torch.Tensor.float or any(map(_decides_dtype, leaves)):
            if not any(leaf is output for leaf in leaves):
                self._intended.add(output.untyped_storage())
            return output
        if func in _FACTORIES:
            return func(*args, **kwargs | {"dtype": self.dtype})
        # Integers are promoted before the operation, as in `torch.arange(n) / n`.
        args, kwargs = tree_map_only(torch.Tensor, self._promoted, (args, kwargs))
        return func(*args, **kwargs).to(self.dtype)

    def register_parameter(self, register: Callable[..., None], module: object, name: str, param: Any) -> None:
        if self._was_missed(param):
            param.data = param.data.to(self.dtype)
        register(module, name, param)

    def register_buffer(
        self, register: Callable[..., None], module: object, name: str, tensor: Any, persistent: bool = True
    ) -> None:
        register(module, name, tensor.to(self.dtype) if self._was_missed(tensor) else tensor, persistent)

    def _promoted(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype == torch.bool else tensor.to(self.dtype)

    def _was_missed(self, tensor: object) -> bool:
        """Whether a tensor is from `torch.Tensor(...)`, which no mode sees. One from numpy cannot be resized."""
        if not (isinstance(tensor, torch.Tensor) and tensor.dtype == self.usual != self.dtype):
            return False
        return (storage := tensor.untyped_storage()).resizable() and storage not in self._intended


def _decides_dtype(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, torch.dtype | np.ndarray | np.float32)
