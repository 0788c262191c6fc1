"""The watchdog of a replica: it notices a stuck worker, and replaces one that is busy only with cancelled work."""

import asyncio
import itertools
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
_SILENT, _LATE = "does not answer", "has been in one call for far too long"


class Watchdog:
    """Probes a worker once a second."""

    def __init__(self, replica: "Replica", stall_timeout: float) -> None:
        self.symptom: str | None = None  # what shows that the worker is stuck, if it is
        self.is_blocked = False  # it is stuck, or busy with cancelled work, so jobs had better go elsewhere
        self.is_replacing = False  # from the kill until a new worker is ready
        self._replica = replica
        self._patience = max(_MIN_SECONDS, _PATIENCE * stall_timeout)
        self._next_replacement = -math.inf

    @property
    def is_silent(self) -> bool:
        return self.symptom == _SILENT

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            with suppress(ApiError):  # there is no worker, or it has died
                await self._probe()

    def on_ready(self) -> None:
        if self.is_replacing:
            pause = _SERVING_PER_LOADING * self._replica.worker.load_seconds
            self.is_replacing, self._next_replacement = False, asyncio.get_running_loop().time() + pause

    def on_death(self) -> None:
        self.symptom, self.is_blocked = None, False

    async def _probe(self) -> None:
        silence = asyncio.create_task(self._count_silence())
        try:
            status = msgspec.convert(await self._replica.query(ProbeMsg), DeviceStatus)
        finally:
            silence.cancel()
        is_late = status.expected is not None and status.seconds > max(self._patience, _SLOWDOWN * status.expected)
        self._act(_LATE if is_late else None, status)

    async def _count_silence(self) -> None:
        """Judge a worker that does not answer, as in a native call that holds the GIL, by what it last reported.

        Intervals are counted, and not the clock's time, so that a pause of the whole host is no silence.
        """
        replica, abandoned = self._replica, 0
        for silent in itertools.count(_INTERVAL, _INTERVAL):
            await asyncio.sleep(_INTERVAL)
            abandoned = abandoned + _INTERVAL if replica.runs_only_cancelled else 0
            self._act(_SILENT if silent >= self._patience else self.symptom, DeviceStatus(abandoned=abandoned))

    def _act(self, symptom: str | None, status: DeviceStatus) -> None:
        replica = self._replica
        self._report(symptom, bool(symptom) or status.abandoned >= _MIN_SECONDS)
        is_due = asyncio.get_running_loop().time() >= self._next_replacement
        if replica.worker.ready and not self.is_replacing and is_due and self._is_worth_replacing(status):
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
