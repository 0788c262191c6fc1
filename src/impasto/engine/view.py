"""A run's own view of a pipeline: the weights are shared, and all that a call changes is not."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

import diffusers

from impasto.models.model import Model

_OWN = {"_impasto", "_diffusers_hook"}


class Hooks(Protocol):
    def denoise(
        self, denoiser: Any, attributes: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...

    def step(self, scheduler: Any, stock_step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def schedule_changed(self) -> None: ...


def make_view(
    pipeline: Any, model: Model, scheduler_changes: dict[str, Any], hooks: Hooks, encode: Callable[..., Any]
) -> Any:
    """`encode` is called in place of a text encoder, with that encoder's name and its arguments."""
    made: dict[int, Any] = {}  # a combined pipeline shares its parts with the pipelines inside it

    def own(name: str, part: Any) -> Any:
        if id(part) in made:
            return made[id(part)]
        if isinstance(part, diffusers.DiffusionPipeline | diffusers.ModularPipeline):
            mine = copy.copy(part)
            vars(mine).update({key: own(key, value) for key, value in vars(part).items()})
            vars(mine)["_progress_bar_config"] = {"disable": True}
        elif any(part is denoiser for denoiser in model.denoisers):
            mine = copy.copy(part)
            mine.__class__ = _stand_in(part.__class__)
            vars(mine)["_impasto"] = hooks, part, dict(vars(part))
            vars(mine).pop("forward", None)  # a hook library's wrapper, which belongs to the real one
        elif (encoder := next((key for key, found in model.text_encoders.items() if found is part), None)) is not None:
            mine = object.__new__(_relayed(part.__class__))
            object.__setattr__(mine, "__dict__", vars(part))
            object.__setattr__(mine, "_relay", functools.partial(encode, encoder))
            object.__setattr__(mine, "_real", part)
        elif "scheduler" in name and callable(getattr(part, "step", None)):
            changed = name == "scheduler" and scheduler_changes
            mine = part.from_config(part.config, **scheduler_changes) if changed else copy.deepcopy(part)
            mine.__class__ = _watched(part.__class__)
            mine._impasto = hooks
        elif "tokenizer" in name and hasattr(part, "padding_side"):  # which pipelines set, and read back later
            mine = object.__new__(part.__class__)
            vars(mine).update(vars(part))
        elif "guider" in name or type(part) in (list, dict):
            mine = copy.deepcopy(part) if "guider" in name else part.copy()
        else:
            return part
        made[id(part)] = mine
        return mine

    return own("", pipeline)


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
    """The very module, down to its attributes, but for a plain call. Text that it writes is never cached."""
    members: dict[str, Any] = {"__slots__": ("_relay", "_real"), "__module__": stock.__module__}
    members["__call__"] = lambda self, *args, **kwargs: self._relay(*args, **kwargs)
    if hasattr(stock, "generate"):
        members["generate"] = property(lambda self: self._real.generate)
    return type(stock.__name__, (stock,), members)


@functools.cache
def _watched(stock: Any) -> type:
    @functools.wraps(stock.step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._impasto.step(self, stock.step, args, kwargs)

    members = {"step": step, "__module__": stock.__module__}
    if hasattr(stock, "set_timesteps"):

        @functools.wraps(stock.set_timesteps)
        def set_timesteps(self: Any, *args: Any, **kwargs: Any) -> Any:
            self._impasto.schedule_changed()
            return stock.set_timesteps(self, *args, **kwargs)

        members["set_timesteps"] = set_timesteps
    return type(stock.__name__, (stock,), members)
