"""The API for writing a stage: the `stage` decorator and the per-request `Context`."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from impasto.errors import RequestError

F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True)
class Context:
    """Per-request state, passed to a stage that has a `context` parameter."""

    request_id: str
    request: Any  # the client's original payload
    cancelled: threading.Event
    payload: Callable[[], Any]  # blocks until the payload arrives, for a stage that started on a chunk


@dataclass(frozen=True)
class Settings:
    """The arguments of the `stage` decorator, which stores them on the decorated function."""

    concurrency: int = 1
    batch: int | None = None


def stage(*, concurrency: int = 1, batch: int | None = None) -> Callable[[F], F]:
    """Let `concurrency` calls run at once, each on a thread, or give each call a list of up to `batch` payloads."""
    for name, value in (("concurrency", concurrency), ("batch", 1 if batch is None else batch)):
        if type(value) is not int or not 1 <= value <= 4096:
            raise RequestError(f"must be a whole number from 1 to 4096, not {value!r}", name)

    def decorate(function: F) -> F:
        # Attributes cannot be set on a bound method, so it is wrapped.
        decorated: Any = functools.partial(function) if hasattr(function, "__self__") else function
        decorated._impasto_stage = Settings(concurrency, batch)
        return cast(F, decorated)

    return decorate


def settings_of(function: object) -> Settings | None:
    """Return the `stage` settings on a function, on an object's class or `__call__`, or inside a partial."""
    for owner in (function, type(function).__call__):
        if isinstance(found := getattr(owner, "_impasto_stage", None), Settings):
            return found
    return settings_of(function.func) if isinstance(function, functools.partial) else None
