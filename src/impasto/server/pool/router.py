"""Which job goes to which replica, and when. Suspects of a death are kept to a few replicas, the wards."""

from collections import OrderedDict
from collections.abc import Mapping

from impasto.server.pool.attempt import ISOLATED, Attempt
from impasto.server.pool.costs import cost_of
from impasto.server.pool.load_balancer import LoadBalancer
from impasto.server.pool.replica import Replica
from impasto.server.protocol import Data


class Router:
    def __init__(self, replicas: Mapping[int, Replica], single: bool, metered: bool) -> None:
        """`single` says that there will never be a second replica."""
        self.held: set[Attempt] = set()
        self.up: set[Replica] = set()
        self.lanes = LoadBalancer(metered)
        self._replicas, self._single = replicas, single
        self._new: OrderedDict[Attempt, None] = OrderedDict()  # their cost cannot be told before a model has loaded
        self._confined: OrderedDict[Attempt, None] = OrderedDict()
        self._wards: dict[Replica, Attempt | None] = {}  # each runs one suspect at a time

    @property
    def in_line(self) -> int:
        return len(self.held) - len(self._new)

    def hold(self, ticket: Attempt) -> None:
        self.held.add(ticket)
        self._new[ticket] = None

    def drop(self, ticket: Attempt, completed: bool = False) -> None:
        if (ward := self.lanes.replica_of(ticket)) and self._wards.get(ward) is ticket:
            self._wards[ward] = None
        self.held.discard(ticket)
        self._new.pop(ticket, None)
        self._confined.pop(ticket, None)
        self.lanes.remove(ticket, completed)

    def review(self, replica: Replica) -> None:
        (self.up.add if replica.up else self.up.discard)(replica)
        suspect = replica in self._wards and (self._wards[replica] or next(iter(self._confined), None))
        # Nothing passes one that must run alone, so that the worker empties.
        closed = suspect and suspect.deaths >= ISOLATED
        self.lanes.allow(replica, replica.up and not replica.leaving and not closed)

    def forget(self, replica: Replica) -> None:
        self.up.discard(replica)
        self._wards.pop(replica, None)
        self.lanes.allow(replica, False)

    def dispatch(self, card: Data, paused: bool) -> None:
        """While it is `paused`, only the jobs that were in line already go on."""
        while self._new and not paused:
            self._sort(self._new.popitem(last=False)[0], card)
        if self._confined or self._wards:
            self._tend_wards()
        while found := self.lanes.next():
            self._send(*found)

    def _sort(self, ticket: Attempt, card: Data) -> None:
        """One death in a pool is no cause for more than a rerun, unless another such crash would leave no replica."""
        self.lanes.add(ticket, cost_of(ticket.order, card))
        death = ticket.last_death
        risky = self._single or (death and death.crashed and len(self.up) < 2)
        if ticket.deaths < (1 if risky else ISOLATED):
            self.lanes.queue(ticket)
            return
        self._confined[ticket] = None
        if death and (scene := self._replicas.get(death.replica)) and self._lacks_wards():
            self._wards.setdefault(scene, None)

    def _tend_wards(self) -> None:
        for ward in [ward for ward, suspect in self._wards.items() if not suspect]:
            if ward.leaving or ward.worker.stranded:
                del self._wards[ward]
        while self._lacks_wards() and (others := self.lanes.takers - self._wards.keys()):
            self._wards[self.lanes.least_busy(others)] = None
        for ward, suspect in self._wards.items():
            first = next(iter(self._confined), None)
            if first and not suspect and ward.up and not (first.deaths >= ISOLATED and ward.running):
                del self._confined[first]
                self._wards[ward] = first
                self._send(first, ward)
        for ward, suspect in list(self._wards.items()):
            if not (suspect or self._confined):
                del self._wards[ward]
            self.review(ward)

    def _lacks_wards(self) -> bool:
        suspects = len(self._confined) + sum(map(bool, self._wards.values()))
        return len(self._wards) < min(suspects, max(1, len(self._replicas) // 2))

    def _send(self, ticket: Attempt, replica: Replica) -> None:
        self.held.remove(ticket)
        self.lanes.assign(ticket, replica)
        replica.submit(ticket)
