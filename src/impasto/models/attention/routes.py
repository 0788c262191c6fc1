"""The record of which attention backends a denoiser's calls have used."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch.nn import Module

from impasto.models.attention.settings import AttentionKernels
from impasto.utils.tensors import Args, Kwargs, tensors_in


@dataclass
class Routes:
    """Where SDPA calls have gone: the backends that ran, and each backend's reasons for declining calls."""

    ran: set[str] = field(default_factory=set)
    declined: set[tuple[str, str]] = field(default_factory=set)


_ROUTES: WeakKeyDictionary[Module, Callable[[Hashable], Routes]] = WeakKeyDictionary()


def routing_key(kernels: AttentionKernels | None, args: Args, kwargs: Kwargs) -> Hashable:
    """Return a key that is equal for denoiser calls whose attention is routed alike, and None if it is all torch's."""
    if kernels is None or kernels == AttentionKernels():
        return None
    return kernels, tuple(tensor.shape for tensor in tensors_in((args, kwargs)))


def routes_of(denoiser: Module, key: Hashable) -> Routes:
    """Return the record that all calls with a routing key share, as a batch or a CUDA graph routes once for many."""
    if denoiser not in _ROUTES:
        _ROUTES[denoiser] = functools.lru_cache(256)(lambda key: Routes())
    return _ROUTES[denoiser](key)
