"""Importing the functions that a graph names."""

import importlib
import pkgutil
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

from impasto.errors import GenerationError, RequestError, one_line

_IMPORTING = threading.RLock()
importing: ContextVar[bool] = ContextVar("importing", default=False)  # this thread is inside a hook's module


def import_hook(path: str, field: str, folder: Path | None = None) -> Callable[..., Any]:
    """`path` is `module.name` or `module:name`. A module in `folder` comes first."""
    token = importing.set(True)
    try:
        with _beside(folder, path.replace(":", ".").partition(".")[0]):
            hook = pkgutil.resolve_name(path)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise RequestError(f"cannot import {path} ({cause}); correct the path or the module", field) from error
    finally:
        importing.reset(token)
    if not callable(hook):
        raise RequestError(f"{path} is a {type(hook).__name__}; name a function", field)
    return cast(Callable[..., Any], hook)


def chosen(answer: Any, allowed: Collection[str], hook: str, *, may_be_empty: bool = False) -> list[str]:
    """The names in a hook's answer, in the graph's order."""
    names = [answer] if isinstance(answer, str) else answer
    listed = isinstance(names, list | tuple | set | frozenset) and all(isinstance(name, str) for name in names)
    if not listed or not set(names) <= set(allowed) or not (names or may_be_empty):
        raise GenerationError(f"{hook} returned {one_line(repr(answer), 80)}; return some of: {', '.join(allowed)}")
    return [name for name in allowed if name in names]


@contextmanager
def _beside(folder: Path | None, top: str) -> Iterator[None]:
    """Two graphs may each have a `stages.py`, so one that is not this folder's is put aside during the import."""
    if folder is None or not ((folder / f"{top}.py").is_file() or (folder / top).is_dir()):
        yield
        return
    with _IMPORTING:
        origin = getattr(sys.modules.get(top), "__file__", None)
        mine = [file.resolve() for file in (folder / f"{top}.py", folder / top / "__init__.py") if file.is_file()]
        foreign = origin is not None and mine and Path(origin).resolve() not in mine
        aside = {name: sys.modules.pop(name) for name in list(sys.modules) if foreign and name.split(".")[0] == top}
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.path.remove(str(folder))
            sys.modules.update(aside)
