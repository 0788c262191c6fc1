"""The store as the event loop uses it: on a thread of its own, and with old jobs expiring."""

import asyncio
import copy
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from impasto.errors import OutputError
from impasto.server.jobs.store import JobStore, Record
from impasto.server.logs import log

T = TypeVar("T")
_PAUSE_AFTER_FAILURE = 60


class AsyncJobStore:
    def __init__(self, store: JobStore, hours: float, gigabytes: float) -> None:
        self.store = store
        self.lifetime = hours * 3600
        self._most_bytes = gigabytes * 2**30
        self._thread = ThreadPoolExecutor(1, "impasto-store")
        self._grown = asyncio.Event()

    def call(self, method: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Calls run in the order in which they are made."""
        return asyncio.wrap_future(self._thread.submit(method, *arguments))

    def note(self, record: Record) -> None:
        """Nobody waits for this."""
        self._thread.submit(self.store.note, copy.copy(record))

    async def save(self, record: Record) -> None:
        try:
            await self.call(self.store.save, record)
        finally:
            self._grown.set()

    async def expire_forever(self) -> None:
        while True:
            self._grown.clear()
            try:
                due = await self.call(self.store.expire, self.lifetime, self._most_bytes)
            except OutputError as error:
                log.error("Old jobs were not deleted: %s", error)
                due = time.time() + _PAUSE_AFTER_FAILURE
            timer = asyncio.get_running_loop().call_later(due - time.time(), self._grown.set) if due else None
            await self._grown.wait()
            if timer:
                timer.cancel()

    def close(self) -> None:
        self._thread.shutdown()
        self.store.close()
