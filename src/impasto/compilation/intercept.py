"""Intercepting torch's `scaled_dot_product_attention` (SDPA), which nearly every model's attention ends in.

Compiled code calls one opaque operator in its place, and that finds the handler when it runs. So one compiled graph
serves every handler. A torch function mode would be traced instead, and change the operations that rewrites match.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

# Takes query, key and value as (batch, heads, tokens, width), the mask and the scale. None leaves the call to torch.
Handler = Callable[[Tensor, Tensor, Tensor, Tensor | None, float | None], Tensor | None]

_stock = functional.scaled_dot_product_attention


class _State(threading.local):
    def __init__(self) -> None:
        self.is_intercepting = False  # the only part that compiled code depends on
        self.handler: Handler | None = None


_state = _State()


@contextmanager
def intercept_attention(handler: Handler | None = None) -> Iterator[None]:
    """Offer this thread's non-causal SDPA calls to `handler`. Other threads, and later calls, get torch's own."""
    functional.scaled_dot_product_attention = _attention  # it stays, as other threads may be intercepting
    before = _state.is_intercepting, _state.handler
    _state.is_intercepting, _state.handler = True, handler
    try:
        yield
    finally:
        _state.is_intercepting, _state.handler = before


@contextmanager
def without_handler() -> Iterator[None]:
    """Leave this thread's SDPA calls to torch. The same compiled graphs still apply."""
    handler, _state.handler = _state.handler, None
    try:
        yield
    finally:
        _state.handler = handler


def is_intercepting() -> bool:
    return _state.is_intercepting


def has_handler() -> bool:
    return _state.handler is not None


def without_interception(function: object) -> object:
    """Return torch's SDPA for its replacement, which any engine in the process may have installed."""
    return _stock if function is _attention else function


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not _state.is_intercepting or dropout_p or is_causal or not query.ndim == key.ndim == value.ndim == 4:
        return _stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if torch.is_autocast_enabled(query.device.type):  # autocast knows SDPA, but not the handler's kernels
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        attn_mask = attn_mask.to(dtype) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    if torch.compiler.is_compiling():
        output: Tensor = _operator(query, key, value, attn_mask, scale, enable_gqa)
        return output.transpose(1, 2)
    return _handle(query, key, value, attn_mask, scale, enable_gqa)


def _handle(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, gqa: bool) -> Tensor:
    output = _state.handler(query, key, value, mask, scale) if _state.handler else None
    return _stock(query, key, value, mask, scale=scale, enable_gqa=gqa) if output is None else output


@torch.library.custom_op("impasto::attention", mutates_args=())
def _operator(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, gqa: bool) -> Tensor:
    """Compiled code needs one layout from every kernel. This is the one that the output projection reads."""
    return _handle(query, key, value, mask, scale, gqa).transpose(1, 2).contiguous()


@_operator.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    batch, heads, tokens, _width = query.shape
    return query.new_empty(batch, tokens, heads, value.shape[-1])
