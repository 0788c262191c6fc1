"""Snapshots that tell whether a pipeline's objects have changed. They are quick enough to check for each request."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from impasto.models.in_memory.copies import is_plain
from impasto.models.in_memory.fingerprint import weights_of

_SAMPLED_VALUES = 64
_CONTAINERS = (dict, OrderedDict, list, set)
_WEIGHT_TABLES = ("_parameters", "_buffers")
# The attributes and hooks that an ordinary call leaves on modules. They do not change the next call's output.
_LEFT_BY_CALLS = re.compile(r"output_capturing|^_diffusers_hook$|^_(enc_)?(feat_map|conv_idx|conv_num)$")


class Snapshot:
    """The contents of some lists, sets and dicts, such as objects' attributes."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._containers = list({id(each): each for each in containers}.values())
        self._saved = [each.copy() for each in self._containers]

    def has_changed(self) -> bool:
        if _equal(self._containers, self._saved):
            return False
        for index, (now, before) in enumerate(zip(self._containers, self._saved, strict=True)):
            if not _equal(now, before):
                now = now.copy()  # another thread may be changing it
                if not (isinstance(now, dict) and _equal(_settings(now), _settings(before))):
                    return True
                self._saved[index] = now
        return False

    def restore(self) -> None:
        for container, saved in zip(self._containers, self._saved, strict=True):
            container.clear()
            container.extend(saved) if isinstance(container, list) else container.update(saved)


class ModuleSnapshot:
    """The layers, settings, hooks and weights of some modules.

    Values are sampled too, as fusing a LoRA and unloading it leaves no other trace.
    """

    def __init__(self, modules: Collection[Module], offloaded: Collection[Module]) -> None:
        """Hooks move the weights of the `offloaded` modules at each call, so their place is not compared."""
        moving = {layer for module in offloaded for layer in module.modules()}
        layers = dict.fromkeys(layer for module in modules for layer in module.modules())
        self._settings = Snapshot(
            container
            for layer in layers
            for owner in (layer, vars(layer).get("processor"), vars(layer).get("config"))
            for container in containers_of(owner, without=_WEIGHT_TABLES if layer in moving else ())
        )
        weights = {module: list(filter(is_plain, weights_of(module).values())) for module in modules}
        self._placed = [weight for module in modules if module not in offloaded for weight in weights[module]]
        self._versioned = [weight for weight in self._placed if not weight.is_inference()]
        self._heads = defaultdict[object, list[torch.Tensor]](list)  # views, by device and dtype
        for weight in (weight for own in weights.values() for weight in own if weight.numel() and not weight.is_meta):
            row = torch.atleast_1d(weight.detach())[(0,) * (weight.ndim - 1)]
            self._heads[weight.device, weight.dtype].append(row[:_SAMPLED_VALUES])
        self._places, self._values = self._read_places(), self._read_values()
        self._missed_layers = any(layer not in layers for module in modules for layer in module.modules())

    def has_changed(self) -> bool:
        return (
            self._missed_layers  # another thread was adding them
            or self._settings.has_changed()
            or self._read_places() != self._places
            or not all(map(torch.equal, self._read_values(), self._values))
        )

    def _read_places(self) -> object:
        return [weight.data_ptr() for weight in self._placed], [weight._version for weight in self._versioned]

    def _read_values(self) -> list[torch.Tensor]:
        return [torch.cat(heads).view(torch.uint8) for heads in self._heads.values()]  # as bytes, for NaN


def containers_of(owner: object, without: Collection[str] = ()) -> Iterator[Any]:
    """Yield an object's attributes, and those of them that are lists, sets or dicts."""
    if members := getattr(owner, "__dict__", None):
        yield members
        yield from (value for name, value in members.items() if type(value) in _CONTAINERS and name not in without)


def _equal(first: object, second: object) -> bool:
    try:
        return first == second  # items that are the same object are not compared
    except (RuntimeError, ValueError):  # a tensor or an array was replaced
        return False


def _settings(members: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in members.items()
        if not _LEFT_BY_CALLS.search(key if isinstance(key, str) else str(getattr(value, "__module__", "")))
    }
