"""The router: sends ordinary jobs through the load balancer, and jobs that may have crashed a worker to quarantine."""

from collections import OrderedDict
from collections.abc import Mapping

from impasto.server.pool.load_balancer import LoadBalancer
from impasto.server.pool.replica import Attempt, Replica
from impasto.server.protocol import Data

_QUARANTINE_AFTER = 2  # worker deaths, where there are replicas to spare


class Router:
    """Holds every attempt until a replica has it.

    A job that was running when a worker died may be the cause. It is retried on a quarantine replica, which runs one
    such retry at a time beside ordinary jobs. At most half of the replicas (but at least one) are in quarantine.
    """

    def __init__(self, replicas: Mapping[int, Replica], single: bool, balancer: LoadBalancer) -> None:
        """`single` says that there will never be a second replica."""
        self.held: set[Attempt] = set()  # not sent to a replica yet
        self.up: set[Replica] = set()
        self.balancer = balancer
        self._replicas, self._single = replicas, single
        self._new: OrderedDict[Attempt, None] = OrderedDict()  # no cost yet, which needs the model card
        self._retries: OrderedDict[Attempt, None] = OrderedDict()  # waiting for a quarantine replica
        self._quarantine: dict[Replica, Attempt | None] = {}  # each with the one retry that it is running

    @property
    def queued(self) -> int:
        return len(self.held) - len(self._new)

    def hold(self, attempt: Attempt) -> None:
        self.held.add(attempt)
        self._new[attempt] = None

    def drop(self, attempt: Attempt, completed: bool = False) -> None:
        self.release(attempt)
        self.held.discard(attempt)
        self._new.pop(attempt, None)
        self._retries.pop(attempt, None)
        self.balancer.remove(attempt, completed)

    def release(self, attempt: Attempt) -> None:
        """Free the attempt's place in quarantine, if it has one."""
        if (replica := self.balancer.replica_of(attempt)) and self._quarantine.get(replica) is attempt:
            self._quarantine[replica] = None

    def update(self, replica: Replica) -> None:
        """Recompute whether a replica takes ordinary jobs, after a change in its state."""
        (self.up.add if replica.up else self.up.discard)(replica)
        retry = replica in self._quarantine and (self._quarantine[replica] or self._next_retry())
        # While a retry has to run alone, the replica gets no other job, so that it empties.
        blocked = (retry and retry.runs_alone) or replica.watchdog.is_blocked
        self.balancer.set_accepting(replica, replica.up and not replica.leaving and not blocked)

    def forget(self, replica: Replica) -> None:
        self.up.discard(replica)
        self._quarantine.pop(replica, None)
        self.balancer.set_accepting(replica, False)

    def dispatch(self, card: Data, paused: bool) -> None:
        """Send every job that a replica can take now. While `paused`, only jobs that are already queued go."""
        while self._new and not paused:
            self._classify(self._new.popitem(last=False)[0], card)
        if self._retries or self._quarantine:
            self._dispatch_retries()
        while found := self.balancer.pick():
            self._send(*found)

    def _classify(self, attempt: Attempt, card: Data) -> None:
        """Queue or quarantine an attempt. After one death it is just queued, unless a repeat would leave no replica."""
        self.balancer.add(attempt, card)
        death = attempt.last_death
        risky = self._single or (death and death.crashed and len(self.up) < 2)
        if attempt.suspicion.deaths < (1 if risky else _QUARANTINE_AFTER):
            self.balancer.enqueue(attempt)
            return
        self._retries[attempt] = None
        if death and (origin := self._replicas.get(death.replica)) and self._needs_quarantine():
            self._quarantine.setdefault(origin, None)

    def _dispatch_retries(self) -> None:
        for replica in [replica for replica, retry in self._quarantine.items() if not retry]:
            if replica.leaving or replica.worker.stranded or replica.watchdog.is_blocked:
                del self._quarantine[replica]
        while self._needs_quarantine() and (others := self.balancer.accepting - self._quarantine.keys()):
            self._quarantine[self.balancer.least_loaded(others)] = None
        for replica, retry in self._quarantine.items():
            first = None if retry else self._next_retry()
            if first and replica.up and not (first.runs_alone and replica.running):
                del self._retries[first]
                self._quarantine[replica] = first
                self._send(first, replica)
        for replica, retry in list(self._quarantine.items()):
            if not (retry or self._retries):
                del self._quarantine[replica]
            self.update(replica)

    def _next_retry(self) -> Attempt | None:
        """Return the most urgent retry, then the shortest. One that runs alone goes first, while a worker is empty."""

        def rank(attempt: Attempt) -> tuple[bool, int, int]:
            return attempt.runs_alone, attempt.spec.priority, -self.balancer.cost_of(attempt).bit_length()

        return max(self._retries, key=rank, default=None)

    def _needs_quarantine(self) -> bool:
        retries = len(self._retries) + sum(map(bool, self._quarantine.values()))
        return len(self._quarantine) < min(retries, max(1, len(self._replicas) // 2))

    def _send(self, attempt: Attempt, replica: Replica) -> None:
        self.held.remove(attempt)
        self.balancer.assign(attempt, replica)
        replica.submit(attempt, self.balancer.worker_spec(attempt, replica))
