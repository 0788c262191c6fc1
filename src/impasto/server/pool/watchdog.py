"""The watchdog of a replica: it notices a stuck worker, and replaces one that is busy only with cancelled work."""

import asyncio
import math
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from impasto.server.errors import ApiError
from impasto.server.logs import log
from impasto.server.protocol import DeviceStatus, ProbeMsg

if TYPE_CHECKING:
    from impasto.server.pool.replica import Replica

_INTERVAL = 1  # seconds between probes
_MIN_SECONDS = 2  # for which a worker may be silent, or busy with cancelled work
_PATIENCE = 1 / 60  # of the stall timeout: 30 s by default
_SLOWDOWN = 10  # times its expected length, after which a call is stuck
_SERVING_PER_LOADING = 4  # so that replacements take a fifth of the time at most, whatever clients cancel


class Watchdog:
    """Probes a worker once a second while it has work."""

    def __init__(self, replica: "Replica", stall_timeout: float) -> None:
        self.symptom: str | None = None  # what shows that the worker is stuck, if it is
        self.is_blocked = False  # it is stuck, or busy with cancelled work, so jobs had better go elsewhere
        self.is_replacing = False  # from the kill until a new worker is ready
        self._replica = replica
        self._patience = max(_MIN_SECONDS, _PATIENCE * stall_timeout)
        self._wanted = asyncio.Event()
        self._next_replacement = -math.inf

    def wake(self) -> None:
        """Probe the worker soon, and from then on for as long as it has work."""
        self._wanted.set()

    async def run(self) -> None:
        while await self._wanted.wait():
            await asyncio.sleep(_INTERVAL)
            if not (self._replica.running or self._replica.active):
                self._wanted.clear()
            with suppress(ApiError):  # there is no worker, or it has died
                await self._probe()

    def on_ready(self) -> None:
        if self.is_replacing:
            pause = _SERVING_PER_LOADING * self._replica.worker.load_seconds
            self.is_replacing, self._next_replacement = False, asyncio.get_running_loop().time() + pause

    def on_death(self) -> None:
        self.symptom, self.is_blocked = None, False

    async def _probe(self) -> None:
        loop, replica = asyncio.get_running_loop(), self._replica
        timer = loop.call_later(self._patience, self._report, "does not answer", True)
        try:
            status = msgspec.convert(await replica.query(ProbeMsg), DeviceStatus)
        finally:
            timer.cancel()
        is_late = status.expected is not None and status.seconds > max(self._patience, _SLOWDOWN * status.expected)
        symptom = "has been in one call for far too long" if is_late else None
        self._report(symptom, is_late or status.abandoned >= _MIN_SECONDS)
        if replica.worker.ready and loop.time() >= self._next_replacement and self._is_worth_replacing(status):
            log.warning("Replacing %s, which has run only cancelled work for %.0f s", replica.name, status.abandoned)
            self.is_replacing = True
            replica.worker.kill()

    def _is_worth_replacing(self, status: DeviceStatus) -> bool:
        """A call may end at any time, so wait as long as a replacement takes, which at worst doubles the loss."""
        price = self._replica.worker.load_seconds + status.invested
        ends_sooner = status.expected is not None and 0 < status.expected - status.seconds < price
        return status.abandoned >= max(_MIN_SECONDS, price) and not ends_sooner

    def _report(self, symptom: str | None, is_blocked: bool) -> None:
        if symptom and not self.symptom:
            log.error("%s is stuck: it %s", self._replica.name.capitalize(), symptom)
        elif self.symptom and not symptom:
            log.info("%s is no longer stuck", self._replica.name.capitalize())
        was_blocked, self.symptom, self.is_blocked = self.is_blocked, symptom, is_blocked
        if is_blocked != was_blocked:
            self._replica.on_change()
