"""The replicas as one service: its state, its room for jobs, and its sleep. Everything here runs on the event loop."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from impasto.server.errors import ApiError
from impasto.server.logs import log
from impasto.server.pool.attempt import Attempt, settle, unavailable
from impasto.server.pool.layout import Layout
from impasto.server.pool.replica import Replica
from impasto.server.pool.router import Router
from impasto.server.protocol import Data, Outcome, Query, SleepMsg, WakeMsg


class ReplicaPool:
    def __init__(self, layout: Layout, capacity: int, stall_timeout: float) -> None:
        self.layout = layout
        self.replicas: dict[int, Replica] = {}
        self.router = Router(self.replicas, layout.single, layout.metered)
        self.description: Data | None = None  # of the model, once the server has opened
        self.unfinished = 0
        self.deaths = 0
        self.asleep = False
        self.draining = False
        self.on_open: Callable[[], None] = lambda: None
        self._capacity, self._stall_timeout = capacity, stall_timeout
        self._tasks: asyncio.TaskGroup | None = None
        self._lives: dict[Replica, list[asyncio.Task[None]]] = {}
        self._changed = asyncio.Event()
        self._switching = asyncio.Lock()
        self._dozing: set[asyncio.Task[None]] = set()
        self._closed = False
        self._pace = 1.0  # seconds from one finished job to the next, smoothed
        self._last_end = 0.0

    @property
    def state(self) -> str:
        if self.draining:
            return "draining"
        if self.description is None:
            return "loading"
        if not self.router.up:
            return "restarting"
        return "asleep" if self.asleep else "ok"

    @property
    def held(self) -> int:
        return len(self.router.held)

    @property
    def census(self) -> dict[str, int]:
        states = Counter(replica.state for replica in self.replicas.values())
        return {state: states[state] for state in ("ready", "starting", "leaving")}

    @property
    def can_rerun(self) -> bool:
        """Whether a job that a client waits for has a replica to go to, now or soon."""
        hopeful = self.router.up or not all(replica.worker.stranded for replica in self.replicas.values())
        return self.layout.pooled and bool(hopeful) and not (self.asleep or self._closed)

    def require(self, *states: str) -> None:
        if (state := self.state) not in states:
            raise unavailable(state)

    def take_place(self, force: bool = False) -> None:
        if self.unfinished >= self._capacity and not force:
            message = f"the queue is full, at its limit of {self._capacity} jobs; try again later"
            raise ApiError(429, "queue_full", message, retry_after=min(60, max(1, round(self._pace))))
        if not self.unfinished:
            self._last_end = time.monotonic()
        self.unfinished += 1

    def leave_place(self) -> None:
        self.unfinished -= 1
        self._changed.set()

    @contextmanager
    def place(self) -> Iterator[None]:
        self.take_place()
        try:
            yield
        finally:
            self.leave_place()

    async def run(self, ticket: Attempt) -> Outcome:
        """The data of the job's last event. Cancelling this stops the job."""
        if not (ticket.stored or ticket.deaths):
            self.require("ok")
        self.router.hold(ticket)
        try:
            self._dispatch()
            return await ticket.answer
        finally:
            if replica := self.router.lanes.replica_of(ticket):
                replica.cancel(ticket)
            self.router.drop(ticket)
            self._dispatch()

    async def ask(self, query: Callable[[str], Query]) -> Data:
        """Of any one replica."""
        if takers := self.router.lanes.takers:
            return await self.router.lanes.least_busy(takers).ask(query)
        for replica in self._ready():
            return await replica.ask(query)
        raise unavailable(self.state)

    async def sleep(self) -> None:
        async with self._switching:
            self.require("ok", "asleep")
            was_asleep, self.asleep = self.asleep, True
            try:
                await self.until(self._is_empty)
                await self._tell_all(SleepMsg)
            except BaseException:
                if not was_asleep and not self.layout.single:  # some may have gone to sleep
                    with suppress(ApiError):
                        await self._tell_all(WakeMsg)
                self.asleep = was_asleep
                self._dispatch()
                raise

    async def wake(self) -> None:
        async with self._switching:
            await self._tell_all(WakeMsg)
            self.asleep = False
            self._dispatch()

    async def drain(self, timeout: float) -> None:
        """Take nothing new, and give the rest time to finish. Stored jobs that do not are resumed at the next start."""
        self.draining = True
        if self.description is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.until(lambda: self.unfinished <= (self.held if self.asleep else 0))

    async def supervise(self) -> None:
        """Keep the replicas alive. Raises if one of the first cannot load."""
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for _ in range(self.layout.fewest):
                    self.add_replica()
                await asyncio.Future()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def add_replica(self) -> None:
        assert self._tasks
        number = next(number for number in itertools.count() if number not in self.replicas)
        name = "the worker" if self.layout.single else f"replica {number}"
        replica = self.replicas[number] = Replica(number, name, self.layout.launch(number), self._stall_timeout, self)
        works = replica.worker.run(must_load=lambda: self.description is None), replica.watch()
        self._lives[replica] = [self._tasks.create_task(work) for work in works]

    def remove_replica(self, replica: Replica) -> None:
        """One that has no job."""
        del self.replicas[replica.number]
        self.router.forget(replica)
        replica.close(unavailable("restarting"))
        for task in self._lives.pop(replica):
            task.cancel()
        self._turn_away_if_stranded()
        self._dispatch()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def close(self) -> None:
        self._closed, error = True, unavailable("draining")
        self._turn_away(error)
        for replica in self.replicas.values():
            replica.close(error)

    def on_ready(self, replica: Replica) -> None:
        if self.asleep:  # the operator wanted the device left free
            self._dozing.add(task := asyncio.create_task(self._sleep_again(replica)))
            task.add_done_callback(self._dozing.discard)
        if self.layout.pooled:
            log.info("%s is ready", replica.name.capitalize())
        elif self.description is not None:
            self.description = replica.worker.description
            self.on_open()
        self.on_change(replica)

    def on_change(self, replica: Replica) -> None:
        self.router.review(replica)
        # The server opens with all of its replicas warm, but for those that a cluster has no room for.
        settled = (each.worker.ready or each.worker.stranded for each in self.replicas.values())
        if self.description is None and all(settled) and (ready := self._ready()):
            self.description = ready[0].worker.description
            self.on_open()
        self._turn_away_if_stranded()
        self._dispatch()

    def on_loss(self, replica: Replica, whole: bool) -> None:
        self.router.review(replica)
        if whole:
            self.deaths += 1
            self.layout.clean_up(replica.number)
        if not self.layout.pooled:
            self._turn_away(unavailable("restarting"))
        self._dispatch()

    def on_progress(self, ticket: Attempt, fraction: float) -> None:
        if self.router.lanes.advance(ticket, fraction):
            self._dispatch()

    def on_end(self, ticket: Attempt, completed: bool) -> None:
        self.router.drop(ticket, completed)
        if completed:
            now = time.monotonic()
            self._pace, self._last_end = 0.8 * self._pace + 0.2 * (now - self._last_end), now

    def _ready(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.worker.ready]

    def _is_empty(self) -> bool:
        coming = self.router.in_line and self.router.up
        return not (coming or any(replica.running for replica in self.replicas.values()))

    def _dispatch(self) -> None:
        self._changed.set()
        if self.description is not None:
            self.router.dispatch(self.description, paused=self.asleep)

    def _turn_away_if_stranded(self) -> None:
        if any(each.worker.stranded for each in self.replicas.values()) and not (self.router.up or self.can_rerun):
            self._turn_away(unavailable("restarting"))

    def _turn_away(self, error: ApiError) -> None:
        for ticket in [ticket for ticket in self.router.held if not ticket.stored]:
            self.router.drop(ticket)
            settle(ticket.answer, error)

    async def _tell_all(self, query: Callable[[str], Query]) -> None:
        if not (ready := self._ready()):
            raise unavailable(self.state)
        answers = await asyncio.gather(*(replica.ask(query) for replica in ready), return_exceptions=True)
        for replica, answer in zip(ready, answers, strict=True):
            if isinstance(answer, BaseException) and replica in self._lives:
                raise answer

    async def _sleep_again(self, replica: Replica) -> None:
        async with self._switching:
            try:
                if self.asleep:
                    await replica.ask(SleepMsg)
            except ApiError as error:
                log.error("The new worker did not go to sleep: %s", error)
