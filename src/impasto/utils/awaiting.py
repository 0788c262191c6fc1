"""Waiting in asyncio for work that ends on another thread."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol


class Cancellable(Protocol):
    def add_done_callback(self, callback: Callable[[Any], object]) -> None: ...

    def cancel(self) -> bool: ...


async def until_done(work: Cancellable) -> None:
    """Return once the work has ended in any way. If this task is cancelled first, so is the work."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(ended.set)

    work.add_done_callback(wake)
    try:
        await ended.wait()
    except asyncio.CancelledError:
        work.cancel()
        raise
