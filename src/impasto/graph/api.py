"""What the author of a stage sees."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from impasto.errors import RequestError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Context:
    request_id: str
    request: Any  # what the client submitted
    cancelled: threading.Event
    payload: Callable[[], Any]  # waits for the payload, in a stage that started on a chunk without it


@dataclass(frozen=True)
class Settings:
    concurrency: int = 1
    batch: int | None = None


def stage(*, concurrency: int = 1, batch: int | None = None) -> Callable[[F], F]:
    """Let `concurrency` calls run at once, each on a thread, or give each call a list of up to `batch` payloads."""
    for name, value in (("concurrency", concurrency), ("batch", 1 if batch is None else batch)):
        if type(value) is not int or not 1 <= value <= 4096:
            raise RequestError(f"must be a whole number from 1 to 4096, not {value!r}", name)

    def mark(function: F) -> F:
        # A bound method takes no attributes.
        marked: Any = functools.partial(function) if hasattr(function, "__self__") else function
        marked._impasto_stage = Settings(concurrency, batch)
        return cast(F, marked)

    return mark


def settings_of(function: Any) -> Settings | None:
    """The mark on a function, on an object's class or `__call__`, or under a partial."""
    for owner in (function, type(function).__call__):
        if isinstance(found := getattr(owner, "_impasto_stage", None), Settings):
            return found
    return settings_of(function.func) if isinstance(function, functools.partial) else None
