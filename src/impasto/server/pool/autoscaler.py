"""Adding and removing replicas with the queue."""

import asyncio
import math
import time
from collections import deque

from impasto.server.logs import log
from impasto.server.pool.replica import Replica
from impasto.server.pool.replica_pool import ReplicaPool

_TICK = 0.25  # seconds between looks, while there is a job or a replica to spare
_DELAY = 300  # seconds
_BURST = 2.0  # seconds for which a queue must last to be worth a replica
_SLACK = 3  # a replica goes only if the rest would be a third full, so that the count does not swing


class Autoscaler:
    def __init__(self, broker: ReplicaPool, delay: float | None) -> None:
        """A replica goes once it has not been needed for `delay` seconds."""
        self._broker, self._delay = broker, _DELAY if delay is None else delay
        self._fewest, self._most = broker.layout.fewest, broker.layout.most
        self._queue_since: float | None = None
        self._needs: deque[tuple[float, int]] = deque()  # within the delay; each is the largest from its time on

    async def run(self) -> None:
        broker = self._broker
        while True:
            if not self._has_cause():
                self._queue_since = None
                await broker.until(self._has_cause)
            self.look(time.monotonic())
            await asyncio.sleep(_TICK)

    def look(self, now: float) -> None:
        broker, lanes = self._broker, self._broker.router.lanes
        staying = [replica for replica in broker.replicas.values() if not replica.leaving]
        queue = lanes.backed_up and not (broker.asleep or broker.draining)
        self._queue_since = (self._queue_since or now) if queue else None
        needed = self._most_needed(now, max(self._fewest, math.ceil(_SLACK * lanes.demand - 1e-9)))
        if self._queue_since and now - self._queue_since >= _BURST:
            for _ in range(min(self._most, math.ceil(lanes.demand - 1e-9)) - len(staying)):
                self._add()
        elif len(staying) > needed:
            for replica in sorted(staying, key=_worth)[: len(staying) - needed]:
                self._mark(replica, leaving=True)
        for replica in [replica for replica in broker.replicas.values() if replica.leaving and not replica.running]:
            log.info("Removing %s, which is no longer needed", replica.name)
            broker.remove_replica(replica)

    def _has_cause(self) -> bool:
        broker = self._broker
        return broker.description is not None and (broker.unfinished > 0 or len(broker.replicas) > self._fewest)

    def _most_needed(self, now: float, count: int) -> int:
        while self._needs and self._needs[-1][1] <= count:
            self._needs.pop()
        self._needs.append((now, count))
        while self._needs[0][0] < now - self._delay:
            self._needs.popleft()
        return self._needs[0][1]

    def _add(self) -> None:
        if warm := next((replica for replica in self._broker.replicas.values() if replica.leaving), None):
            self._mark(warm, leaving=False)
        else:
            log.info("Adding a replica, as %d jobs wait", self._broker.held)
            self._broker.add_replica()

    def _mark(self, replica: Replica, leaving: bool) -> None:
        replica.leaving = leaving
        self._broker.on_change(replica)


def _worth(replica: Replica) -> tuple[bool, int, int]:
    return replica.up, replica.work, -replica.number
