"""Idempotency-Key: requests with one key share one job, while it runs and for as long as it is kept."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from impasto.server.errors import ApiError
from impasto.server.jobs.store import AsyncJobStore, Record

HEADER = "Idempotency-Key"


@dataclass(frozen=True)
class Key:
    """A request's Idempotency-Key, with a digest of its route and body."""

    text: str
    digest: str


@dataclass
class _InFlight:
    digest: str
    task: asyncio.Task[Record]
    waiters: int = 0


class Deduplicator:
    """Runs at most one job for each key, and gives its record to every request with that key."""

    def __init__(self, storage: AsyncJobStore) -> None:
        self._storage = storage
        self._in_flight: dict[str, _InFlight] = {}

    async def once(self, key: Key | None, start: Callable[[], Awaitable[Record]]) -> Record:
        """Return the key's record, calling `start` to make and store it if needed. The last waiter to go cancels it."""
        if key is None:
            return await start()
        if (shared := self._in_flight.get(key.text)) is None:
            task = asyncio.create_task(self._find_or_start(key, start))
            shared = self._in_flight[key.text] = _InFlight(key.digest, task)
        _check(key, shared.digest)
        shared.waiters += 1
        try:
            return await asyncio.shield(shared.task)
        finally:
            shared.waiters -= 1
            if not shared.waiters:
                shared.task.cancel()
                del self._in_flight[key.text]

    async def _find_or_start(self, key: Key, start: Callable[[], Awaitable[Record]]) -> Record:
        if record := await self._storage.call(self._storage.store.with_key, key.text):
            _check(key, record.digest)
            return record
        return await start()


def _check(key: Key, digest: str | None) -> None:
    if digest != key.digest:
        raise ApiError(422, "idempotency_key_reused", f"{HEADER}: was used for another request; send a new key", HEADER)
