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


def adapter_for(folder: Path) -> type[ExternalModel] | None:
    """A user's adapter beats a built-in one. One that is broken stands in no other's way."""
    builtins = [pkgutil.resolve_name(path) for path in BUILTINS]
    faults, registered = [], []
    for entry in entry_points(group=GROUP):
        try:
            if not issubclass(found := entry.load(), ExternalModel) or inspect.isabstract(found):
                raise TypeError("it is no complete subclass of ExternalModel")
            registered.append(found)
        except Exception as error:
            faults.append(f"{entry.value} cannot be imported ({one_line(error, 200)})")
    own = [adapter for adapter in _subclasses(ExternalModel) if adapter not in builtins]
    for adapter in dict.fromkeys([*registered, *own, *builtins]):
        try:
            if not inspect.isabstract(adapter) and adapter.recognizes(folder):
                return adapter
        except Exception as error:
            faults.append(f"{adapter.__name__} cannot read it ({one_line(error, 200)})")
    if faults:
        raise ModelError(f"no adapter knows {folder}, and {'; '.join(faults)}; repair that, or give another model")
    return None


def _subclasses(adapter: Any) -> Iterator[type[ExternalModel]]:
    for child in reversed(adapter.__subclasses__()):  # the newest and most special first
        yield from _subclasses(child)
        yield child
