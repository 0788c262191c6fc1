"""Finding the adapter for a folder."""

import inspect
import pkgutil
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from impasto.errors import ModelError, one_line
from impasto.external.api import ExternalModel
from impasto.external.builtin import BUILTINS

GROUP = "impasto.models"

Adapter = type[ExternalModel]


def adapter_for(folder: Path) -> Adapter | None:
    """One that is broken stands in no other's way."""
    adapters, faults = _adapters()
    for adapter in adapters:
        try:
            if adapter.recognizes(folder):
                return adapter
        except Exception as error:
            faults.append(f"{adapter.__name__} cannot read it ({one_line(error, 200)})")
    if faults:
        raise ModelError(f"no adapter knows {folder}, and {'; '.join(faults)}; repair that, or give another model")
    return None


def adapter_of_hub_id(name: str) -> Adapter | None:
    return next((adapter for adapter in _adapters()[0] if (adapter.hub_id or "").lower() == name.lower()), None)


def _adapters() -> tuple[list[Adapter], list[str]]:
    """A user's come before the built-in ones. Then why some entry points gave none."""
    builtins = [pkgutil.resolve_name(path) for path in BUILTINS]
    faults, registered = [], []
    for entry in entry_points(group=GROUP):
        try:
            if not issubclass(found := entry.load(), ExternalModel) or inspect.isabstract(found):
                raise TypeError("it is no complete subclass of ExternalModel")
            registered.append(found)
        except Exception as error:
            faults.append(f"{entry.value} cannot be imported ({one_line(error, 200)})")
    own = [
        adapter for adapter in _subclasses(ExternalModel) if not (adapter in builtins or inspect.isabstract(adapter))
    ]
    return list(dict.fromkeys([*registered, *own, *builtins])), faults


def _subclasses(adapter: Any) -> Iterator[Adapter]:
    for child in reversed(adapter.__subclasses__()):  # the newest and most special first
        yield from _subclasses(child)
        yield child
