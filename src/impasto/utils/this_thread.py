"""Changes to process-wide state that only the calling thread sees, since other threads take none of our locks."""

import functools
import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_lock = threading.Lock()
_patches: dict[tuple[object, str], "_Patch"] = {}
_users: Counter[tuple[object, str]] = Counter()


class _Patch:
    """Takes a function's place while any thread has replaced it, and calls each thread's own version."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original, self.thread = original, threading.local()
        self.function = functools.wraps(original)(lambda *args, **kwargs: self.current(*args, **kwargs))

    @property
    def current(self) -> Callable[..., Any]:
        return getattr(self.thread, "function", self.original)


# Pickle and TorchScript know a function by its identity, so it has one patch, under all of its names and for good.
_patch_of = functools.cache(_Patch)


@contextmanager
def replaced(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a module's function or a class's method. `replacement` is given the former one, then its arguments."""
    with _lock:
        if (patch := _patches.get((owner, name))) is None:
            patch = _patches[owner, name] = _patch_of(getattr(owner, name))
            setattr(owner, name, patch.function)
        _users[owner, name] += 1
    outer = patch.current
    patch.thread.function = functools.partial(replacement, outer)
    try:
        yield
    finally:
        patch.thread.function = outer
        with _lock:
            _users[owner, name] -= 1
            if not _users[owner, name]:
                del _patches[owner, name]
                if getattr(owner, name) is patch.function:  # or else other code has replaced it since
                    setattr(owner, name, patch.original)


class _ThreadMatcher:
    """Stands for the pattern of a warnings filter, and matches every message on the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def warnings_ignored(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore this thread's warnings. `catch_warnings` would ignore all, and for good if two threads overlap in it."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _ThreadMatcher(), category, None, 0))
    try:
        yield
    finally:
        current: Any = warnings.filters  # another thread's `catch_warnings` may have copied the list
        for each in (filters, current):
            with suppress(ValueError):
                each.remove(entry)


@contextmanager
def logs_dropped(name: str) -> Iterator[None]:
    """Drop what this thread logs under a logger or its children, in the handlers that it has now."""
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        return record.thread != thread or not f"{record.name}.".startswith(f"{name}.")

    with ExitStack() as stack:
        for handler in (*logging.getLogger(name).handlers, *logging.root.handlers):
            handler.addFilter(keep)
            stack.callback(handler.removeFilter, keep)
        yield
