"""Pipeline proxies: each run gets its own shallow copy of the pipeline, whose weights are shared with all others.

The copy has its own attributes, noise schedulers and guiders. Its denoisers, ControlNets, text encoders and
schedulers pass their calls to the run. Their methods keep their signatures, since pipelines inspect those.
"""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import diffusers
import numpy as np
import torch

from impasto.engine.pipeline.denoiser_call import DenoiserCall, pause
from impasto.engine.pipeline.proxy_class import proxy_class
from impasto.engine.pipeline.scheduler_call import SchedulerCall
from impasto.engine.pipeline.torch_state import TorchState
from impasto.engine.pipeline.truncation import Truncations
from impasto.external import ExternalModel
from impasto.models.model import Model
from impasto.models.sampling.schedulers import SchedulerChoice
from impasto.utils.tensors import Args, Kwargs

T = TypeVar("T")
EncoderHook = Callable[..., object]  # called with a component's name, the name of its method, and the arguments

_PRIVATE_ATTRIBUTES = {"_impasto", "_diffusers_hook"}
_EXECUTION_DEVICES: WeakKeyDictionary[object, torch.device] = WeakKeyDictionary()  # by pipeline


class PipelineHooks(ABC):
    """Receives the calls that a pipeline proxy makes to its denoisers and noise schedulers."""

    @abstractmethod
    def denoise(self, denoiser: torch.nn.Module, attributes: Kwargs, args: Args, kwargs: Kwargs) -> object:
        """Return the denoiser's output. `attributes` are those that the pipeline has set on its proxy."""

    @abstractmethod
    def step(self, call: SchedulerCall) -> object:
        """Return the result of a scheduler's `step`."""

    def control(self, name: str, net: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Return the output of the ControlNet that is the component `name`."""
        return net(*args, **kwargs)

    def schedule_changed(self) -> None:  # noqa: B027 (optional)
        """Note that the pipeline has called `set_timesteps`."""


class ProxyFactory:
    """Makes the proxies for one run."""

    def __init__(
        self,
        model: Model,
        hooks: PipelineHooks,
        generator: torch.Generator | None,
        truncations: Truncations | None = None,
    ) -> None:
        self._model = model
        self._hooks = hooks
        self._generator = generator
        self._truncations = truncations or Truncations()
        self._proxies: dict[int, Any] = {}  # by original: a combined pipeline shares parts with those inside it

    @contextmanager
    def diffusers_proxy(self, pipeline: T, scheduler: SchedulerChoice, encoder_hook: EncoderHook) -> Iterator[T]:
        """`encoder_hook` replaces the call of a text encoder, and a language model's `generate`."""
        try:
            yield self._proxy("", pipeline, scheduler, encoder_hook)
        finally:
            self._clear()

    @contextmanager
    def external_proxy(self, adapter: ExternalModel, torch_state: TorchState) -> Iterator[ExternalModel]:
        """The proxy for a model outside diffusers, whose adapter calls `denoiser`, `follow` and `pause` itself."""

        def follow(scheduler: object) -> object:
            proxy = self._hook_scheduler(copy.copy(scheduler))
            self._proxies[id(proxy)] = proxy
            self._hooks.schedule_changed()
            return proxy

        proxy = self._proxies[id(adapter)] = copy.copy(adapter)
        vars(proxy).update(
            _impasto=None,
            denoiser=lambda *args, **kwargs: self._hooks.denoise(adapter.denoiser, {}, args, kwargs),
            follow=follow,
            pause=lambda: pause(DenoiserCall(_NO_OP, {}, (), {}, torch_state, is_pause=True)),
        )
        try:
            yield proxy
        finally:
            self._clear()

    def _clear(self) -> None:
        """Break the proxies' reference cycles, which would keep the run's tensors until a garbage collection."""
        for proxy in self._proxies.values():
            if "_impasto" in getattr(proxy, "__dict__", ()):
                vars(proxy).clear()
        self._proxies.clear()

    def _proxy(self, name: str, part: Any, scheduler: SchedulerChoice, encoder_hook: EncoderHook) -> Any:
        """Return the run's version of an attribute of the pipeline, or the attribute itself if it can be shared."""
        if id(part) in self._proxies:
            return self._proxies[id(part)]
        if isinstance(part, diffusers.DiffusionPipeline | diffusers.ModularPipeline):
            proxy = copy.copy(part)
            proxy.__class__ = _pipeline_class(part.__class__)
            vars(proxy).update({key: self._proxy(key, v, scheduler, encoder_hook) for key, v in vars(part).items()})
            vars(proxy).update(_progress_bar_config={"disable": True}, _impasto=part)
        elif any(part is denoiser for denoiser in self._model.denoisers):
            proxy = copy.copy(part)
            proxy.__class__ = _denoiser_class(part.__class__)
            vars(proxy)["_impasto"] = self._hooks, part, dict(vars(part))
            vars(proxy).pop("forward", None)  # a hook library's wrapper, which belongs to the real denoiser
        elif names := [key for key, module in self._model.text_encoders.items() if module is part]:
            proxy = _module_proxy(part, names[0], encoder_hook)
            # A pipeline may call the model inside a language model, to leave out its head.
            if self._model.text_encoding and (base := _base_model_name(part.__class__)) in part._modules:
                object.__setattr__(proxy, base, _module_proxy(part._modules[base], f"{names[0]}.{base}", encoder_hook))
        elif "controlnet" in name and isinstance(part, torch.nn.Module):
            proxy = _module_proxy(part, name, lambda _, __, /, *a, **k: self._hooks.control(name, part, a, k))
        elif "scheduler" in name and callable(getattr(part, "step", None)):
            is_changed = name == "scheduler" and (scheduler.changes or scheduler.is_other_class)
            proxy = self._hook_scheduler(scheduler.build(part) if is_changed else copy.deepcopy(part))
        elif "tokenizer" in name and hasattr(part, "padding_side"):  # which pipelines set, and read back later
            proxy = self._truncations.watch(part)
        elif name.startswith("tokenizer") or name.endswith("processor"):
            if not hasattr(tokenizer := getattr(part, "__dict__", {}).get("tokenizer"), "padding_side"):
                return part
            proxy = object.__new__(part.__class__)
            vars(proxy).update(vars(part), tokenizer=self._truncations.watch(tokenizer))
        elif "guider" in name or type(part) in (list, dict):
            proxy = copy.deepcopy(part) if "guider" in name else part.copy()
        else:
            return part
        self._proxies[id(part)] = proxy
        return proxy

    def _hook_scheduler(self, scheduler: Any) -> object:
        scheduler.__class__ = _scheduler_class(scheduler.__class__)
        scheduler._impasto = _SchedulerHooks(self._hooks, self._generator)
        return scheduler


class _SchedulerHooks:
    def __init__(self, hooks: PipelineHooks, generator: torch.Generator | None) -> None:
        self.hooks, self.generator = hooks, generator

    def __deepcopy__(self, memo: object) -> Self:
        return self  # so that a pipeline's own copy of its scheduler reports to the same run


class _NoOp(torch.nn.Module):
    def forward(self) -> None:
        pass


_NO_OP = _NoOp()


@functools.cache
def _pipeline_class(stock: Any) -> type:
    """Return a class that finds its execution device only once. diffusers walks every layer for it at each use."""

    def device(self: Any) -> torch.device:
        if self._impasto not in _EXECUTION_DEVICES:
            _EXECUTION_DEVICES[self._impasto] = stock._execution_device.fget(self)
        return _EXECUTION_DEVICES[self._impasto]

    return proxy_class(stock, {"_execution_device": property(device)})


@functools.cache
def _denoiser_class(stock: type[torch.nn.Module]) -> type:
    @functools.wraps(stock.forward)
    def call(self: Any, *args: object, **kwargs: object) -> object:
        hooks, denoiser, original = self._impasto
        changed = {key for key, value in vars(self).items() if original.get(key, self) is not value}
        return hooks.denoise(denoiser, {key: vars(self)[key] for key in changed - _PRIVATE_ATTRIBUTES}, args, kwargs)

    return proxy_class(stock, {"__call__": call, "forward": call})


def _module_proxy(module: Any, name: str, hook: EncoderHook) -> object:
    proxy: object = object.__new__(_module_class(module.__class__))
    object.__setattr__(proxy, "__dict__", vars(module))
    object.__setattr__(proxy, "_hook", functools.partial(hook, name))
    return proxy


def _base_model_name(stock: type) -> str:
    """Return the attribute in which a transformers model keeps the model without its head, or else an unused name."""
    name = getattr(stock, "base_model_prefix", "")
    return name if name.isidentifier() and not hasattr(stock, name) else "_no_base_model"


@functools.cache
def _module_class(stock: type) -> type:
    """Return a class whose instances share the real module's attributes, and hook only `__call__` and `generate`."""
    members: Kwargs = {"__slots__": ("_hook", _base_model_name(stock))}
    members["__call__"] = lambda self, *args, **kwargs: self._hook("__call__", *args, **kwargs)
    if hasattr(stock, "generate"):
        members["generate"] = property(lambda self: functools.partial(self._hook, "generate"))
    return proxy_class(stock, members)


@functools.cache
def _scheduler_class(stock: Any) -> type:
    @functools.wraps(stock.step)
    def step(self: Any, *args: object, **kwargs: object) -> object:
        return self._impasto.hooks.step(SchedulerCall(self, stock.step, args, kwargs, self._impasto.generator))

    members: Kwargs = {"step": step}
    if hasattr(stock, "set_timesteps"):

        @functools.wraps(stock.set_timesteps)
        def set_timesteps(self: Any, *args: object, **kwargs: object) -> object:
            self._impasto.hooks.schedule_changed()
            if isinstance(kwargs.get("sigmas"), list) and getattr(self, "config", {}).get("use_flow_sigmas"):
                kwargs["sigmas"] = np.array(kwargs["sigmas"])  # UniPC fails on the list that its signature asks for
            return stock.set_timesteps(self, *args, **kwargs)

        members["set_timesteps"] = set_timesteps
    return proxy_class(stock, members)
