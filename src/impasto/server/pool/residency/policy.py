"""The residency policy: it decides which models hold a device, and does no I/O.

A model that needs room takes it from the least recently used. One that is in use first has its turn, whose length is
proportional to the cost of the swap. It is then closed to new jobs, and leaves once those that have begun are done.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Resources = Counter[str]  # bytes by device, or a cluster's CPUs and GPUs
Residency = Literal["resident", "asleep", "unloaded"]

# Two models that take turns each serve for twice the cost of both swaps, so swapping takes a fifth of the time.
TURN_PER_SWAP = 2
MIN_TURN, MAX_TURN = 1.0, 300.0  # seconds
URGENT_TURN_SHARE = 1 / 4  # is what remains of a turn if a more urgent job waits
_LINGER_PER_SWAP = 1 / 4  # an idle model stays this long, since a client often sends its next request at once
_OVERDUE = 300.0  # seconds of waiting, after which priorities no longer pass a model


@dataclass(eq=False)
class Tenant:
    """A model as the policy sees it. Its pool keeps the first group of fields up to date, and the policy the second."""

    needs: Resources = field(default_factory=Counter)  # to be resident, and to run all its jobs
    needs_asleep: Resources | None = None  # None if it cannot sleep
    pinned: Resources | None = None  # the part of its needs that is never taken from it
    optional_needs: Resources | None = None  # what it could use, if that keeps no other model from its jobs
    has_jobs: bool = False  # waiting or running
    is_running: bool = False  # it has jobs that must end before it leaves
    priority: int = 0  # of its most urgent job
    must_load: bool = False  # even with no jobs
    must_leave: bool = False  # even if no other model needs the room

    residency: Residency = "unloaded"
    target: Residency | None = None  # of the move that is under way
    held: Resources = field(default_factory=Counter)
    is_closed: bool = False  # it is about to leave, and must start no more jobs
    waiting_since: float | None = None
    last_used: float = -math.inf
    turn_began: float = -math.inf
    move_began: float = 0.0
    seconds_in: float = 0.0  # that its last swap took, in each direction
    seconds_out: float = 0.0

    @property
    def is_in_place(self) -> bool:
        return self.residency == "resident" and self.target is None

    @property
    def swap_seconds(self) -> float:
        return self.seconds_in + self.seconds_out

    @property
    def reclaimable(self) -> Resources:
        """What it frees by leaving, or by the move that it is making."""
        stays = self.needs_asleep if self.target == "asleep" else self.pinned if self.is_in_place else None
        return self.held - (stays or Counter())


class ResidencyPolicy:
    """Shares `capacity` among tenants. A resource that it does not list is unlimited."""

    def __init__(self, tenants: Sequence[Tenant], capacity: dict[str, int], clock: Callable[[], float]) -> None:
        self.tenants, self.capacity = tenants, capacity
        self._clock = clock
        self._now = self._next_plan = 0.0
        self._closing: set[Tenant] = set()
        self._in_use: set[Tenant] = set()

    @property
    def used(self) -> Resources:
        return sum((tenant.held for tenant in self.tenants), Counter())

    def plan(self) -> float:
        """Set each tenant's `target`, `held` and `is_closed`. Return when to plan again if nothing changes sooner."""
        self._now, self._next_plan, self._closing = self._clock(), math.inf, set()
        for tenant in self.tenants:
            self._refresh(tenant)
        for tenant in self.tenants:
            if tenant.must_leave and tenant.is_in_place and not tenant.is_running:
                self._swap_out(tenant, self.used - tenant.held)
        promised = self.used  # with what is set aside for the tenants that are further ahead
        contested: set[str] = set()
        waiting = [tenant for tenant in self.tenants if tenant.waiting_since is not None]
        for tenant in sorted(waiting, key=self._place_in_line):
            promised = self._provide(tenant, tenant.needs, promised, contested, self.tenants)
        idle = [tenant for tenant in self.tenants if not (tenant.has_jobs or tenant.must_load)]
        for tenant in self.tenants:
            if tenant.optional_needs and tenant.waiting_since is None:
                promised = self._provide(
                    tenant, tenant.optional_needs, promised, contested, idle if tenant.is_in_place else ()
                )
        for tenant in self.tenants:
            tenant.is_closed = tenant in self._closing and tenant.is_in_place
        return self._next_plan

    def finish(self, tenant: Tenant, residency: Residency, is_swap: bool = True) -> float:
        """End a tenant's move, which may have missed its target, and return its seconds. A first load is no swap."""
        now = self._clock()
        seconds = now - tenant.move_began
        if is_swap and tenant.target == "resident":
            tenant.seconds_in = seconds
        elif is_swap and tenant.residency == "resident":
            tenant.seconds_out = seconds
        tenant.residency, tenant.target = residency, None
        if residency == "resident":
            tenant.turn_began = now
        elif residency == "unloaded":
            tenant.held = Counter()
        return seconds

    def _refresh(self, tenant: Tenant) -> None:
        """Take back what a tenant no longer needs, and note whether it is in use and whether it waits."""
        if tenant.has_jobs or tenant in self._in_use:
            tenant.last_used = self._now
        (self._in_use.add if tenant.has_jobs else self._in_use.discard)(tenant)
        if tenant.is_in_place:
            tenant.held &= tenant.needs | (tenant.optional_needs or Counter())
        elif tenant.residency == "asleep" and tenant.target is None:
            if tenant.needs_asleep is None:  # its worker has died
                self._move(tenant, "unloaded")
            else:
                tenant.held &= tenant.needs_asleep
        if tenant.is_in_place:
            waits = not tenant.needs <= tenant.held
        else:
            waits = (tenant.has_jobs or tenant.must_load) and tenant.target != "resident"
        if not waits:
            tenant.waiting_since = None
        elif tenant.waiting_since is None:
            tenant.waiting_since = self._now

    def _place_in_line(self, tenant: Tenant) -> tuple[float, float]:
        assert tenant.waiting_since is not None
        is_overdue = self._now - tenant.waiting_since >= _OVERDUE
        return -math.inf if is_overdue else -tenant.priority, tenant.waiting_since

    def _provide(
        self, tenant: Tenant, amount: Resources, promised: Resources, contested: set[str], evictable: Iterable[Tenant]
    ) -> Resources:
        """Give a tenant this amount, or make room for it. Return `promised` with its part."""
        if tenant in self._closing:
            return promised
        extra = amount - tenant.held
        if not (excess := self._excess(promised + extra, extra)):
            if tenant.target is None and (extra or not tenant.is_in_place):
                self._admit(tenant, amount, passes_another=bool(contested))
            return promised + extra
        if not contested.isdisjoint(excess):
            return promised
        contested.update(excess)
        others = [other for other in evictable if other is not tenant]
        if (victims := self._choose_victims(excess, others)) is None:
            return promised
        after = promised + extra - _reclaimable([*victims, *_leaving(others)])
        self._evict(victims, tenant, after)
        return promised | after

    def _admit(self, tenant: Tenant, amount: Resources, passes_another: bool) -> None:
        tenant.held |= amount
        if not tenant.is_in_place:
            self._move(tenant, "resident")
        elif tenant.waiting_since is not None and not passes_another:  # the job that needed more gets a turn
            tenant.turn_began = self._now
        tenant.waiting_since = None

    def _excess(self, usage: Resources, among: Iterable[str]) -> Resources:
        return +Counter({name: usage[name] - self.capacity[name] for name in among if name in self.capacity})

    def _choose_victims(self, excess: Resources, candidates: Sequence[Tenant]) -> list[Tenant] | None:
        """Return those that must leave to free `excess`, besides those that are leaving, or None if none can."""
        leaving = _leaving(candidates)
        excess = excess - _reclaimable(leaving)
        victims = sorted((each for each in candidates if each not in leaving), key=_eviction_order)
        if not excess <= _reclaimable(victims):
            return None
        for tenant in victims[::-1]:  # spare each that can be spared, the most recently used first
            if excess <= _reclaimable(rest := [each for each in victims if each is not tenant]):
                victims = rest
        return victims

    def _evict(self, victims: Sequence[Tenant], waiter: Tenant, after: Resources) -> None:
        """Close the victims when all their turns are over, and move them out when all are empty."""
        if (due := max((self._turn_end(each, waiter) for each in victims), default=-math.inf)) > self._now:
            self._next_plan = min(self._next_plan, due)
            return
        self._closing.update(victims)
        if any(victim.is_running for victim in victims):
            return
        for victim in victims:
            if victim.target is not None:  # it was unloaded to let another sleep
                continue
            if victim.residency == "asleep":
                self._move(victim, "unloaded")
            elif victim.pinned is None:
                after = self._swap_out(victim, after)
            else:
                victim.held &= victim.pinned
                self._next_plan = self._now

    def _turn_end(self, tenant: Tenant, waiter: Tenant) -> float:
        if tenant.target == "resident":
            return math.inf
        if tenant.is_closed or not tenant.is_in_place:
            return -math.inf
        cost = tenant.swap_seconds + waiter.swap_seconds
        turn = min(max(TURN_PER_SWAP * cost, MIN_TURN), MAX_TURN)
        end = tenant.turn_began + turn * (URGENT_TURN_SHARE if waiter.priority > tenant.priority else 1)
        return end if tenant.has_jobs else min(end, tenant.last_used + _LINGER_PER_SWAP * cost)

    def _swap_out(self, tenant: Tenant, after: Resources) -> Resources:
        """Put a tenant to sleep if there is room both now and `after` the swap, or else unload it. Return `after`."""
        if (asleep := tenant.needs_asleep) is None:
            self._move(tenant, "unloaded")
            return after
        if not (excess := self._excess((self.used + (asleep - tenant.held)) | (after + asleep), asleep)):
            tenant.held |= asleep
            self._move(tenant, "asleep")
            return after + asleep
        sleepers = [each for each in self.tenants if each.residency == "asleep" and each.target != "resident"]
        older = [each for each in sleepers if each.last_used <= tenant.last_used and each.waiting_since is None]
        unloaded = self._choose_victims(excess, older)
        for each in [tenant] if unloaded is None else unloaded:  # the tenant sleeps once the older ones have gone
            self._move(each, "unloaded")
        return after

    def _move(self, tenant: Tenant, target: Residency) -> None:
        tenant.target, tenant.move_began = target, self._now


def _leaving(tenants: Iterable[Tenant]) -> list[Tenant]:
    return [tenant for tenant in tenants if tenant.target in ("asleep", "unloaded")]


def _reclaimable(tenants: Iterable[Tenant]) -> Resources:
    return sum((tenant.reclaimable for tenant in tenants), Counter())


def _eviction_order(tenant: Tenant) -> tuple[bool, bool, float, float]:
    """Tenants with jobs go last and in the order of their turns, which stays the same while one of them empties."""
    if tenant.target == "resident":
        return True, True, math.inf, math.inf
    return not tenant.is_closed, tenant.has_jobs, tenant.last_used, tenant.turn_began
