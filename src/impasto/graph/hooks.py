"""Hooks, the functions that a graph names by import path: importing them and validating what they return."""

import importlib
import pkgutil
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from impasto.errors import GenerationError, RequestError, one_line

_IMPORT_LOCK = threading.RLock()
importing: ContextVar[bool] = ContextVar("importing", default=False)  # true while this thread imports a hook


def import_hook(path: str, field: str, folder: Path | None = None) -> Callable[..., Any]:
    """Import `module.name` or `module:name`, looking in `folder` first. Errors name the config field `field`."""
    token = importing.set(True)
    try:
        with _prefer_folder(folder, path.replace(":", ".").partition(".")[0]):
            hook: object = pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise RequestError(f"cannot import {path} ({cause}); correct the path or the module", field) from error
    finally:
        importing.reset(token)
    if not callable(hook):
        raise RequestError(f"{path} is a {type(hook).__name__}; name a function", field)
    return hook


def selected_stages(answer: Any, allowed: Collection[str], hook: str, *, may_be_empty: bool = False) -> list[str]:
    """Validate the stage names that a routing hook returned, and return them in the order of `allowed`."""
    names = [answer] if isinstance(answer, str) else answer
    is_names = isinstance(names, list | tuple | set | frozenset) and all(isinstance(name, str) for name in names)
    if not is_names or not set(names) <= set(allowed) or not (names or may_be_empty):
        raise GenerationError(f"{hook} returned {one_line(repr(answer), 80)}; return some of: {', '.join(allowed)}")
    return [name for name in allowed if name in names]


@contextmanager
def _prefer_folder(folder: Path | None, package: str) -> Iterator[None]:
    """Import `package` from `folder`, hiding a loaded module of that name: two graphs may each have a `stages.py`."""
    if folder is None or not ((folder / f"{package}.py").is_file() or (folder / package).is_dir()):
        yield
        return
    with _IMPORT_LOCK:
        origin = getattr(sys.modules.get(package), "__file__", None)
        candidates = folder / f"{package}.py", folder / package / "__init__.py"
        local_files = [file.resolve() for file in candidates if file.is_file()]
        shadowed = origin is not None and local_files and Path(origin).resolve() not in local_files
        hidden = {
            name: sys.modules.pop(name) for name in list(sys.modules) if shadowed and name.split(".")[0] == package
        }
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.path.remove(str(folder))
            sys.modules.update(hidden)
