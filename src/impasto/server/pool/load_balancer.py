"""The queue at the front, and the choice of a replica for each job in it.

Jobs of one priority and about one cost form a lane, as they do in the engine. A replica is given a few more of a lane's
jobs than it works on at once, and the rest wait here, where any replica can take them. Each lane has its own allowance,
so a short or urgent job never waits here behind others: it goes to an engine, which lets it pass.
"""

import math
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

from impasto.server.pool.attempt import Attempt
from impasto.server.pool.replica import Replica

_NARROWEST = 2  # an engine runs this many of a lane side by side, even if it cannot batch them
_QUICK = 1.0  # seconds; jobs that get through a replica in this time might as well all be there
_WORK = attrgetter("work")


@dataclass(eq=False)
class _Lane:
    priority: int
    size: int  # the logarithm of its jobs' cost
    open: set[Replica]  # those that would take another
    waiting: OrderedDict[Attempt, None] = field(default_factory=OrderedDict)
    sent: Counter[Replica] = field(default_factory=Counter)
    begun: Counter[Replica] = field(default_factory=Counter)
    jobs: int = 0


@dataclass(slots=True)
class _Entry:
    lane: _Lane
    cost: int
    replica: Replica | None = None
    sent_at: float = 0.0
    left: int = 0  # of its cost
    begun: bool = False


class LoadBalancer:
    def __init__(self, metered: bool) -> None:
        """Unless it is `metered`, there is one lane and a replica takes all of it."""
        self.takers: set[Replica] = set()
        self._metered = metered
        self._idle: OrderedDict[Replica, None] = OrderedDict()  # of the takers
        self._lanes: dict[tuple[int, int], _Lane] = {}
        self._queued: set[_Lane] = set()  # those with a job that waits
        self._entries: dict[Attempt, _Entry] = {}
        self._widths: dict[int, int] = {}  # by size, the most jobs that a replica has been seen working on at once

    @property
    def backed_up(self) -> bool:
        return bool(self._queued)

    @property
    def demand(self) -> float:
        """How many replicas the jobs would fill to their allowance."""
        return sum(lane.jobs / self._allowance(lane) for lane in self._lanes.values())

    def allow(self, replica: Replica, takes_jobs: bool) -> None:
        if takes_jobs != (replica in self.takers):
            (self.takers.add if takes_jobs else self.takers.remove)(replica)
            self._review_idleness(replica)
            for lane in self._lanes.values():
                self._review(lane, replica)

    def add(self, ticket: Attempt, cost: int) -> None:
        """It is known from now on, but does not wait in its lane until `queue`."""
        key = (ticket.order.priority, cost.bit_length()) if self._metered else (0, 0)
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = _Lane(*key, open=self.takers.copy())
        lane.jobs += 1
        self._entries[ticket] = _Entry(lane, cost)

    def queue(self, ticket: Attempt) -> None:
        lane = self._entries[ticket].lane
        lane.waiting[ticket] = None
        lane.waiting.move_to_end(ticket, last=not ticket.deaths)  # it has had its wait
        self._queued.add(lane)

    def next(self) -> tuple[Attempt, Replica] | None:
        lanes = (lane for lane in self._queued if lane.open)
        if (lane := max(lanes, key=lambda lane: (lane.priority, -lane.size), default=None)) is None:
            return None
        return next(iter(lane.waiting)), self.least_busy(lane.open)

    def least_busy(self, replicas: set[Replica]) -> Replica:
        """An idle one spares the search."""
        idle = next(iter(self._idle), None)
        return idle if idle and idle in replicas else min(replicas, key=_WORK)

    def assign(self, ticket: Attempt, replica: Replica) -> None:
        entry = self._entries[ticket]
        self._unqueue(ticket, entry.lane)
        entry.replica, entry.sent_at, entry.left = replica, time.monotonic(), entry.cost
        replica.work += entry.cost
        entry.lane.sent[replica] += 1
        self._idle.pop(replica, None)
        self._review(entry.lane, replica)

    def replica_of(self, ticket: Attempt) -> Replica | None:
        return entry.replica if (entry := self._entries.get(ticket)) else None

    def advance(self, ticket: Attempt, fraction: float) -> bool:
        """Whether that made room for more."""
        entry = self._entries[ticket]
        lane, replica, left = entry.lane, entry.replica, max(1, int(entry.cost * (1 - fraction)))
        assert replica
        replica.work, entry.left = replica.work - entry.left + left, left
        begun = fraction < 1  # after its last step, it has made way for another
        lane.begun[replica] += begun - entry.begun
        entry.begun = begun
        return self._widen(lane.size, lane.begun[replica])

    def remove(self, ticket: Attempt, completed: bool = False) -> None:
        if (entry := self._entries.pop(ticket, None)) is None:
            return
        lane = entry.lane
        self._unqueue(ticket, lane)
        if replica := entry.replica:
            if completed and time.monotonic() - entry.sent_at < _QUICK:
                self._widen(lane.size, lane.sent[replica])
            replica.work -= entry.left
            lane.begun[replica] -= entry.begun
            lane.sent[replica] -= 1
            if not lane.sent[replica]:
                del lane.sent[replica], lane.begun[replica]
            self._review_idleness(replica)
            self._review(lane, replica)
        lane.jobs -= 1
        if not lane.jobs:
            del self._lanes[lane.priority, lane.size]

    def _allowance(self, lane: _Lane) -> float:
        """More than has been seen, or a wider batch would never be."""
        return self._widths.get(lane.size, _NARROWEST) * 3 // 2 if self._metered else math.inf

    def _widen(self, size: int, width: int) -> bool:
        if not self._metered or width <= self._widths.get(size, _NARROWEST):
            return False
        self._widths[size] = width
        for lane in self._lanes.values():
            for replica in lane.sent if lane.size == size else ():
                self._review(lane, replica)
        return True

    def _unqueue(self, ticket: Attempt, lane: _Lane) -> None:
        lane.waiting.pop(ticket, None)
        if not lane.waiting:
            self._queued.discard(lane)

    def _review(self, lane: _Lane, replica: Replica) -> None:
        if replica in self.takers and lane.sent[replica] < self._allowance(lane):
            lane.open.add(replica)
        else:
            lane.open.discard(replica)

    def _review_idleness(self, replica: Replica) -> None:
        if replica in self.takers and not replica.work:
            self._idle[replica] = None
        else:
            self._idle.pop(replica, None)
