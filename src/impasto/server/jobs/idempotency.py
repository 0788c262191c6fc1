"""Idempotency-Key: requests with one key share one job, while it runs and for as long as it is kept."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from impasto.server.errors import ApiError
from impasto.server.jobs.async_store import AsyncJobStore
from impasto.server.jobs.store import Record

HEADER = "Idempotency-Key"


@dataclass(frozen=True)
class Key:
    text: str
    digest: str  # of the route and the body


@dataclass
class _Flight:
    digest: str
    task: asyncio.Task[Record]
    waiters: int = 0


class Keys:
    def __init__(self, archive: AsyncJobStore) -> None:
        self._archive = archive
        self._flights: dict[str, _Flight] = {}

    async def once(self, key: Key | None, start: Callable[[], Awaitable[Record]]) -> Record:
        """`start` stores its record under the key. It is cancelled when the last who waits for it is."""
        if key is None:
            return await start()
        if (flight := self._flights.get(key.text)) is None:
            flight = self._flights[key.text] = _Flight(key.digest, asyncio.create_task(self._find_or(key, start)))
        _check(key, flight.digest)
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()
                del self._flights[key.text]

    async def _find_or(self, key: Key, start: Callable[[], Awaitable[Record]]) -> Record:
        if record := await self._archive.call(self._archive.store.with_key, key.text):
            _check(key, record.digest)
            return record
        return await start()


def _check(key: Key, digest: str | None) -> None:
    if digest != key.digest:
        raise ApiError(422, "idempotency_key_reused", f"{HEADER}: was used for another request; send a new key", HEADER)
