"""Confines to one thread the patches of torch with which accelerate, diffusers and transformers build an empty model.

Theirs hold for the whole process, so another thread's new modules would be on `meta` or uninitialized, and two loads
that overlap would restore each other's patches for good. These do the same for the thread that asks, whichever it is.
"""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from accelerate import big_modeling
from accelerate.utils import parse_flag_from_env

from impasto.utils.generators import own_generators
from impasto.utils.this_thread import replaced


class _Switch(threading.local):
    """Stands for a flag of diffusers, and is true on the threads that have asked for that."""

    is_asked = False

    def __bool__(self) -> bool:
        return self.is_asked


_parallel_loading = _Switch()


@functools.cache
def confine_loader_patches() -> None:
    """Replace the libraries' context managers, for the rest of the process. Any that has changed its form stays."""
    import transformers
    from diffusers.models import modeling_utils

    big_modeling.init_on_device = _init_on_device
    if names := getattr(modeling_utils, "TORCH_INIT_FUNCTIONS", None):
        modeling_utils.no_init_weights = functools.partial(_no_init_weights, list(names))
    if not getattr(modeling_utils, "HF_ENABLE_PARALLEL_LOADING", True):
        vars(modeling_utils)["HF_ENABLE_PARALLEL_LOADING"] = _parallel_loading
    model: Any = transformers.PreTrainedModel
    init: Any = sys.modules.get("transformers.initialization")
    if init is None:  # transformers 4, which only a worker for an external model has
        return
    init.no_tie_weights = functools.partial(replaced, model, "tie_weights", _skip)
    init.meta_device_safe_creation_ops = functools.partial(replaced, torch, "linspace", _on_cpu_by_default)
    if hasattr(init, "TORCH_MODULES_TO_PATCH") and hasattr(init, "TORCH_INIT_FUNCTIONS"):
        model.initialize_weights = torch.no_grad()(_guarded_init(init)(inspect.unwrap(model.initialize_weights)))


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Put the parameters of this thread's new modules on `meta`. Their buffers are computed as usual."""
    with own_generators(), _init_on_device(torch.device("meta"), include_buffers=False):
        yield


@contextmanager
def parallel_loading(enabled: bool) -> Iterator[None]:
    """Have diffusers read shards in threads, unless the user has set the variable, which it reads only on import."""
    _parallel_loading.is_asked = enabled and "HF_ENABLE_PARALLEL_LOADING" not in os.environ
    try:
        yield
    finally:
        _parallel_loading.is_asked = False


def _init_on_device(device: torch.device, include_buffers: bool | None = None) -> AbstractContextManager[object]:
    def register(stock: Callable[..., None], module: torch.nn.Module, name: str, param: Any) -> None:
        stock(module, name, param)
        if param is not None:
            param = module._parameters[name]
            members = vars(param) | {"requires_grad": param.requires_grad}  # a quantized one takes its own as arguments
            flags = {key: members.pop(key) for key in ["_is_hf_initialized"] if key in members}
            moved = module._parameters[name] = type(param)(param.to(device), **members)
            vars(moved).update(flags)

    if parse_flag_from_env("ACCELERATE_INIT_INCLUDE_BUFFERS") if include_buffers is None else include_buffers:
        return device
    return replaced(torch.nn.Module, "register_parameter", register)


@contextmanager
def _no_init_weights(names: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(replaced(torch.nn.init, name, _skip))
        yield


@contextmanager
def _guarded_init(init: Any) -> Iterator[None]:
    """Use transformers' own init functions, which leave loaded weights alone."""
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, init.TORCH_MODULES_TO_PATCH)):
            for name in init.TORCH_INIT_FUNCTIONS.keys() & vars(module).keys():
                stack.enter_context(replaced(module, name, functools.partial(_instead, getattr(init, name))))
        yield


def _skip(*_: object, **__: object) -> None:
    pass


def _instead(function: Callable[..., object], stock: object, /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


def _on_cpu_by_default(stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return stock(*args, **{"device": "cpu"} | kwargs)
