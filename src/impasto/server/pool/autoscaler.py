"""The autoscaler, which runs when --max-replicas is given."""

import asyncio
import math
from collections import deque

from impasto.server.logs import log
from impasto.server.pool.replica import Replica
from impasto.server.pool.replica_pool import ReplicaPool

_TICK = 0.25  # seconds between steps, while there is a job or a spare replica
_SCALE_DOWN_DELAY = 300  # seconds
_SCALE_UP_DELAY = 2.0  # seconds that a backlog must last before a replica is added
_HEADROOM = 3  # a replica is removed only if the rest would be at most a third full, so the count does not flap


class Autoscaler:
    """Adds replicas while jobs keep waiting, and removes those that have not been needed for `delay` seconds."""

    def __init__(self, pool: ReplicaPool, delay: float | None) -> None:
        self._pool, self._delay = pool, _SCALE_DOWN_DELAY if delay is None else delay
        self._min, self._max = pool.specs.min_replicas, pool.specs.max_replicas
        self._backlog_since: float | None = None
        self._peaks: deque[tuple[float, int]] = deque()  # (time, replicas needed), in decreasing order of need

    async def run(self) -> None:
        pool = self._pool
        while True:
            if not self._may_scale():
                self._backlog_since = None
                await pool.wait_until(self._may_scale)
            self.step()
            await asyncio.sleep(_TICK)

    def step(self) -> None:
        pool, balancer, now = self._pool, self._pool.balancer, self._pool.clock()
        staying = [replica for replica in pool.replicas.values() if not replica.leaving]
        backlog = balancer.has_backlog and not (pool.asleep or pool.draining)
        if not backlog or self._backlog_since is None:
            self._backlog_since = now if backlog else None
        needed = self._peak_need(now, max(self._min, math.ceil(_HEADROOM * balancer.demand - 1e-9)))
        if self._backlog_since is not None and now - self._backlog_since >= _SCALE_UP_DELAY:
            for _ in range(min(self._max, math.ceil(balancer.demand - 1e-9)) - len(staying)):
                self._add()
        elif len(staying) > needed:
            for replica in sorted(staying, key=_removal_order)[: len(staying) - needed]:
                self._mark(replica, leaving=True)
        for replica in [replica for replica in pool.replicas.values() if replica.leaving and not replica.running]:
            log.info("Removing %s, which is no longer needed", replica.name)
            pool.remove_replica(replica)

    def _may_scale(self) -> bool:
        pool = self._pool
        return pool.description is not None and (pool.unfinished > 0 or len(pool.replicas) > self._min)

    def _peak_need(self, now: float, count: int) -> int:
        """Record that `count` replicas are needed now, and return the most that were needed within the delay."""
        while self._peaks and self._peaks[-1][1] <= count:
            self._peaks.pop()
        self._peaks.append((now, count))
        while self._peaks[0][0] < now - self._delay:
            self._peaks.popleft()
        return self._peaks[0][1]

    def _add(self) -> None:
        if warm := next((replica for replica in self._pool.replicas.values() if replica.leaving), None):
            self._mark(warm, leaving=False)
        elif self._pool.make_room_for_replica():
            log.info("Adding a replica, as %d jobs wait", self._pool.held)
            self._pool.add_replica()

    def _mark(self, replica: Replica, leaving: bool) -> None:
        replica.leaving = leaving
        self._pool.on_change(replica)


def _removal_order(replica: Replica) -> tuple[bool, int, int]:
    return replica.up, replica.load, -replica.number
