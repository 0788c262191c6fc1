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
class ModelState:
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
    """Shares `capacity` among models. A resource that it does not list is unlimited."""

    def __init__(self, models: Sequence[ModelState], capacity: dict[str, int], clock: Callable[[], float]) -> None:
        self.models, self.capacity = models, capacity
        self._clock = clock
        self._now = self._next_plan = 0.0
        self._closing: set[ModelState] = set()
        self._in_use: set[ModelState] = set()

    @property
    def used(self) -> Resources:
        return sum((model.held for model in self.models), Counter())

    def plan(self) -> float:
        """Set each model's `target`, `held` and `is_closed`. Return when to plan again if nothing changes sooner."""
        self._now, self._next_plan, self._closing = self._clock(), math.inf, set()
        for model in self.models:
            self._refresh(model)
        for model in self.models:
            if model.must_leave and model.is_in_place and not model.is_running:
                self._swap_out(model, self.used - model.held)
        promised = self.used  # with what is set aside for the models that are further ahead
        contested: set[str] = set()
        waiting = [model for model in self.models if model.waiting_since is not None]
        for model in sorted(waiting, key=self._place_in_line):
            promised = self._provide(model, model.needs, promised, contested, self.models)
        idle = [model for model in self.models if not (model.has_jobs or model.must_load)]
        for model in self.models:
            if model.optional_needs and model.waiting_since is None:
                promised = self._provide(
                    model, model.optional_needs, promised, contested, idle if model.is_in_place else ()
                )
        for model in self.models:
            model.is_closed = model in self._closing and model.is_in_place
        return self._next_plan

    def finish(self, model: ModelState, residency: Residency, is_swap: bool = True) -> float:
        """End a model's move, which may have missed its target, and return its seconds. A first load is no swap."""
        now = self._clock()
        seconds = now - model.move_began
        if is_swap and model.target == "resident":
            model.seconds_in = seconds
        elif is_swap and model.residency == "resident":
            model.seconds_out = seconds
        model.residency, model.target = residency, None
        if residency == "resident":
            model.turn_began = now
        elif residency == "unloaded":
            model.held = Counter()
        return seconds

    def must_wait_for(self, model: ModelState, holders: Sequence[ModelState]) -> bool:
        """Return whether a model cannot become resident until one of `holders` has left."""
        if not holders or "resident" in (model.residency, model.target):
            return False
        kept = (each.held if each in holders else each.pinned for each in self.models if each is not model)
        return bool(self._excess(sum(filter(None, kept), model.needs), model.needs - model.held))

    def _refresh(self, model: ModelState) -> None:
        """Take back what a model no longer needs, and note whether it is in use and whether it waits."""
        if model.has_jobs or model in self._in_use:
            model.last_used = self._now
        (self._in_use.add if model.has_jobs else self._in_use.discard)(model)
        if model.is_in_place:
            model.held &= model.needs | (model.optional_needs or Counter())
        elif model.residency == "asleep" and model.target is None:
            if model.needs_asleep is None:  # its worker has died
                self._move(model, "unloaded")
            else:
                model.held &= model.needs_asleep
        if model.is_in_place:
            waits = not model.needs <= model.held
        else:
            waits = (model.has_jobs or model.must_load) and model.target != "resident"
        if not waits:
            model.waiting_since = None
        elif model.waiting_since is None:
            model.waiting_since = self._now

    def _place_in_line(self, model: ModelState) -> tuple[float, float]:
        assert model.waiting_since is not None
        is_overdue = self._now - model.waiting_since >= _OVERDUE
        return -math.inf if is_overdue else -model.priority, model.waiting_since

    def _provide(
        self,
        model: ModelState,
        amount: Resources,
        promised: Resources,
        contested: set[str],
        evictable: Iterable[ModelState],
    ) -> Resources:
        """Give a model this amount, or make room for it. Return `promised` with its part."""
        if model in self._closing:
            return promised
        extra = amount - model.held
        if not (excess := self._excess(promised + extra, extra)):
            if model.target is None and (extra or not model.is_in_place):
                self._admit(model, amount, passes_another=bool(contested))
            return promised + extra
        if not contested.isdisjoint(excess):
            return promised
        contested.update(excess)
        others = [other for other in evictable if other is not model]
        if (victims := self._choose_victims(excess, others)) is None:
            return promised
        after = promised + extra - _reclaimable([*victims, *_leaving(others)])
        self._evict(victims, model, after)
        return promised | after

    def _admit(self, model: ModelState, amount: Resources, passes_another: bool) -> None:
        model.held |= amount
        if not model.is_in_place:
            self._move(model, "resident")
        elif model.waiting_since is not None and not passes_another:  # the job that needed more gets a turn
            model.turn_began = self._now
        model.waiting_since = None

    def _excess(self, usage: Resources, among: Iterable[str]) -> Resources:
        return +Counter({name: usage[name] - self.capacity[name] for name in among if name in self.capacity})

    def _choose_victims(self, excess: Resources, candidates: Sequence[ModelState]) -> list[ModelState] | None:
        """Return those that must leave to free `excess`, besides those that are leaving, or None if none can."""
        leaving = _leaving(candidates)
        excess = excess - _reclaimable(leaving)
        victims = sorted((each for each in candidates if each not in leaving), key=_eviction_order)
        if not excess <= _reclaimable(victims):
            return None
        for model in victims[::-1]:  # spare each that can be spared, the most recently used first
            if excess <= _reclaimable(rest := [each for each in victims if each is not model]):
                victims = rest
        return victims

    def _evict(self, victims: Sequence[ModelState], waiter: ModelState, after: Resources) -> None:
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

    def _turn_end(self, model: ModelState, waiter: ModelState) -> float:
        if model.target == "resident":
            return math.inf
        if model.is_closed or not model.is_in_place:
            return -math.inf
        cost = model.swap_seconds + waiter.swap_seconds
        turn = min(max(TURN_PER_SWAP * cost, MIN_TURN), MAX_TURN)
        end = model.turn_began + turn * (URGENT_TURN_SHARE if waiter.priority > model.priority else 1)
        return end if model.has_jobs else min(end, model.last_used + _LINGER_PER_SWAP * cost)

    def _swap_out(self, model: ModelState, after: Resources) -> Resources:
        """Put a model to sleep if there is room both now and `after` the swap, or else unload it. Return `after`."""
        if (asleep := model.needs_asleep) is None:
            self._move(model, "unloaded")
            return after
        if not (excess := self._excess((self.used + (asleep - model.held)) | (after + asleep), asleep)):
            model.held |= asleep
            self._move(model, "asleep")
            return after + asleep
        sleepers = [each for each in self.models if each.residency == "asleep" and each.target != "resident"]
        older = [each for each in sleepers if each.last_used <= model.last_used and each.waiting_since is None]
        unloaded = self._choose_victims(excess, older)
        for each in [model] if unloaded is None else unloaded:  # the model sleeps once the older ones have gone
            self._move(each, "unloaded")
        return after

    def _move(self, model: ModelState, target: Residency) -> None:
        model.target, model.move_began = target, self._now


def _leaving(models: Iterable[ModelState]) -> list[ModelState]:
    return [model for model in models if model.target in ("asleep", "unloaded")]


def _reclaimable(models: Iterable[ModelState]) -> Resources:
    return sum((model.reclaimable for model in models), Counter())


def _eviction_order(model: ModelState) -> tuple[bool, bool, float, float]:
    """Models with jobs go last and in the order of their turns, which stays the same while one of them empties."""
    if model.target == "resident":
        return True, True, math.inf, math.inf
    return not model.is_closed, model.has_jobs, model.last_used, model.turn_began
