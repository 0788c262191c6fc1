"""Choosing among torch's attention kernels by timing them on a model's largest attention call."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from impasto.compilation.autotune import AutotuneResult, race, size_of
from impasto.utils.tensors import tensors_in

_DEFAULT = "torch's choice"
_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def preferring(kernel: str | None) -> AbstractContextManager[Any]:
    """The others still take the calls that it cannot."""
    if kernel not in _KERNELS:
        return nullcontext()
    return sdpa_kernel(list(dict.fromkeys([_KERNELS[kernel], *_KERNELS.values(), SDPBackend.MATH])), set_priority=True)


def autotune_attention(name: str, call: Callable[[], Any], device: torch.device) -> AutotuneResult | None:
    """None if `call` uses none of torch's attention."""
    with _Largest() as largest:
        call()
    if not (found := largest.arguments):
        return None

    def attend(kernel: str) -> torch.Tensor:
        with preferring(kernel):
            return scaled_dot_product_attention(*found[0], **found[1])

    entrants = {kernel: functools.partial(attend, kernel) for kernel in (_DEFAULT, *_KERNELS)}
    return race(f"{name}'s attention on {size_of(*found)}", entrants, device)


class _Largest(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self._size = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            size = sum(tensor.numel() for tensor in tensors_in((args, kwargs)))
            if size > self._size:
                self.arguments, self._size = (args, kwargs or {}), size
        return func(*args, **kwargs or {})
