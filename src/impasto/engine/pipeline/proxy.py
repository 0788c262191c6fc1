"""A run's own view of a pipeline: the weights are shared, and all that a call changes is not."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import diffusers
import numpy as np

from impasto.models.model import Model
from impasto.models.sampling.schedulers import SchedulerChoice

_OWN = {"_impasto", "_diffusers_hook"}


class Hooks(Protocol):
    def denoise(
        self, denoiser: Any, attributes: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...

    def step(self, scheduler: Any, stock_step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def schedule_changed(self) -> None: ...


Relay = Callable[..., Any]  # called with a component's name, the name of its method, and that method's arguments


@contextmanager
def viewing(pipeline: Any, model: Model, scheduler: SchedulerChoice, hooks: Hooks, relay: Relay) -> Iterator[Any]:
    """`relay` stands in for calling a text encoder, and for a language model's `generate`."""
    maker = _Maker(model, scheduler, hooks, relay)
    try:
        yield maker.own("", pipeline)
    finally:
        for mine in maker.made.values():  # they form cycles, which would keep the run's tensors until a collection
            if "_impasto" in getattr(mine, "__dict__", ()):
                vars(mine).clear()


@dataclass
class _Maker:
    model: Model
    scheduler: SchedulerChoice
    hooks: Hooks
    relay: Relay
    made: dict[int, Any] = field(default_factory=dict)  # a combined pipeline shares its parts with those inside it

    def own(self, name: str, part: Any) -> Any:
        if id(part) in self.made:
            return self.made[id(part)]
        if isinstance(part, diffusers.DiffusionPipeline | diffusers.ModularPipeline):
            mine = copy.copy(part)
            vars(mine).update({key: self.own(key, value) for key, value in vars(part).items()})
            vars(mine).update(_progress_bar_config={"disable": True}, _impasto=None)
        elif any(part is denoiser for denoiser in self.model.denoisers):
            mine = copy.copy(part)
            mine.__class__ = _stand_in(part.__class__)
            vars(mine)["_impasto"] = self.hooks, part, dict(vars(part))
            vars(mine).pop("forward", None)  # a hook library's wrapper, which belongs to the real one
        elif readers := [key for key, module in self.model.text_encoders.items() if module is part]:
            mine = object.__new__(_relayed(part.__class__))
            object.__setattr__(mine, "__dict__", vars(part))
            object.__setattr__(mine, "_relay", functools.partial(self.relay, readers[0]))
        elif "scheduler" in name and callable(getattr(part, "step", None)):
            is_changed = name == "scheduler" and (self.scheduler.changes or self.scheduler.is_other_class)
            mine = self.scheduler.build(part) if is_changed else copy.deepcopy(part)
            mine.__class__ = watched(mine.__class__)
            mine._impasto = self.hooks
        elif "tokenizer" in name and hasattr(part, "padding_side"):  # which pipelines set, and read back later
            mine = object.__new__(part.__class__)
            vars(mine).update(vars(part))
        elif "guider" in name or type(part) in (list, dict):
            mine = copy.deepcopy(part) if "guider" in name else part.copy()
        else:
            return part
        self.made[id(part)] = mine
        return mine


# All are subclasses under the same name, since pipelines check types, names and signatures.


@functools.cache
def _stand_in(stock: Any) -> type:
    @functools.wraps(stock.forward)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks, denoiser, original = self._impasto
        changes = {key: value for key, value in vars(self).items() if original.get(key, self) is not value}
        return hooks.denoise(denoiser, {key: changes[key] for key in changes.keys() - _OWN}, args, kwargs)

    return type(stock.__name__, (stock,), {"__call__": call, "forward": call, "__module__": stock.__module__})


@functools.cache
def _relayed(stock: Any) -> type:
    """The very module, down to its attributes, but for these two methods."""
    members: dict[str, Any] = {"__slots__": ("_relay",), "__module__": stock.__module__}
    members["__call__"] = lambda self, *args, **kwargs: self._relay("__call__", *args, **kwargs)
    if hasattr(stock, "generate"):
        members["generate"] = property(lambda self: functools.partial(self._relay, "generate"))
    return type(stock.__name__, (stock,), members)


@functools.cache
def watched(stock: Any) -> type:
    @functools.wraps(stock.step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._impasto.step(self, stock.step, args, kwargs)

    members = {"step": step, "__module__": stock.__module__}
    if hasattr(stock, "set_timesteps"):

        @functools.wraps(stock.set_timesteps)
        def set_timesteps(self: Any, *args: Any, **kwargs: Any) -> Any:
            self._impasto.schedule_changed()
            if isinstance(kwargs.get("sigmas"), list) and getattr(self, "config", {}).get("use_flow_sigmas"):
                kwargs["sigmas"] = np.array(kwargs["sigmas"])  # UniPC fails on the list that its signature asks for
            return stock.set_timesteps(self, *args, **kwargs)

        members["set_timesteps"] = set_timesteps
    return type(stock.__name__, (stock,), members)
