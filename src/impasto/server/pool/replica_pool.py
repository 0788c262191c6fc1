"""The replica pool, which makes all replicas look like one service. Everything here runs on the event loop."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TypeVar

from impasto.server.errors import ApiError, unavailable
from impasto.server.logs import log
from impasto.server.pool.fair_share import FairShare
from impasto.server.pool.load_balancer import LoadBalancer
from impasto.server.pool.placement import ReplicaSpecs
from impasto.server.pool.replica import Attempt, Replica, settle
from impasto.server.pool.router import Router
from impasto.server.pool.supervisor import Launch, MakeQuery
from impasto.server.protocol import Data, Outcome, PrecheckMsg, SleepMsg, WakeMsg

T = TypeVar("T")

_PRECHECK_DELAY = 0.25  # seconds; a job that reaches a worker this soon is checked only once


class ReplicaPool:
    """Owns the replicas and the server's state: the bounded queue, sleep and wake-up, and draining."""

    def __init__(
        self,
        specs: ReplicaSpecs,
        capacity: int,
        stall_timeout: float,
        clock: Callable[[], float] = time.monotonic,
        fair_share: FairShare | None = None,
    ) -> None:
        self.specs, self.clock = specs, clock
        self.replicas: dict[int, Replica] = {}
        self.balancer = LoadBalancer(specs.metered, clock, fair_share)
        self.router = Router(self.replicas, specs.single, self.balancer)
        self.description: Data | None = None  # the model card, once the first replicas have loaded
        self.unfinished = 0  # accepted jobs, each of which holds a slot
        self.deaths = 0
        self.replacements = 0  # of workers that were busy only with cancelled work
        self.asleep = False
        self.draining = False
        self.on_open: Callable[[], None] = lambda: None
        self._capacity, self._stall_timeout = capacity, stall_timeout
        self._fair_share = fair_share
        self._tasks: asyncio.TaskGroup | None = None
        self._replica_tasks: dict[Replica, list[asyncio.Task[None]]] = {}
        self._changed = asyncio.Event()
        self._sleep_lock = asyncio.Lock()
        self._resleep_tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._job_interval = 1.0  # smoothed seconds between completed jobs, for Retry-After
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
    def stuck(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.watchdog.symptom]

    @property
    def symptoms(self) -> list[str]:
        """The reasons that /health gives for a stuck model or stuck replicas."""
        return [f"{replica.name} {replica.watchdog.symptom}" for replica in self.stuck]

    @property
    def held(self) -> int:
        return len(self.router.held)

    @property
    def replica_counts(self) -> dict[str, int]:
        states = Counter(replica.state for replica in self.replicas.values())
        return {state: states[state] for state in ("ready", "starting", "leaving", "stuck")}

    @property
    def can_retry(self) -> bool:
        """Whether a job with a waiting client has a replica to be retried on, now or soon."""
        expected = self.router.up or not all(replica.worker.stranded for replica in self.replicas.values())
        return (self.specs.pooled or self._is_replacing) and bool(expected) and not (self.asleep or self._closed)

    def health(self) -> str:
        """Return the state, or "stuck" if every replica that is up is stuck."""
        return "stuck" if self.state in ("ok", "asleep") and self.router.up.issubset(self.stuck) else self.state

    def require(self, *states: str) -> None:
        state = self.state
        if state == "restarting" and self._is_replacing and self.can_retry:
            state = "ok"  # one client's cancelled work must not fail the others, so they wait
        if state not in states:
            raise unavailable(state)

    def acquire_slot(self, owner: str = "", force: bool = False) -> None:
        """Count a new job, or refuse it with 429 if the queue is full. `force` is for a job that is already stored."""
        if not force:
            self._require_slot(owner)
        if self._fair_share:
            self._fair_share.count_places(owner, 1)
        if not self.unfinished:
            self._last_end = self.clock()
        self.unfinished += 1

    def release_slot(self, owner: str = "") -> None:
        if self._fair_share:
            self._fair_share.count_places(owner, -1)
        self.unfinished -= 1
        self._changed.set()

    @contextmanager
    def slot(self, owner: str = "") -> Iterator[None]:
        self.acquire_slot(owner)
        try:
            yield
        finally:
            self.release_slot(owner)

    async def run(self, attempt: Attempt) -> Outcome:
        """Run an attempt on some replica and return its outcome. Cancelling this call stops the job."""
        if not (attempt.stored or attempt.is_retry):
            self.require("ok")
        return await self._run(attempt)

    @asynccontextmanager
    async def resident(self) -> AsyncIterator[None]:
        """Keep the model loaded during the block, and first wait for that. Only one that shares devices is swapped."""
        yield

    async def query(self, make: MakeQuery) -> Data:
        """Send a query to any one ready replica, the least loaded if possible."""
        if accepting := self.balancer.accepting:
            return await self.balancer.least_loaded(accepting).query(make)
        for replica in self._ready():
            if not replica.watchdog.is_silent:
                return await replica.query(make)
        raise unavailable(self.health())

    async def sleep(self) -> None:
        """Let queued and running jobs finish, then put every replica to sleep."""
        async with self._sleep_lock:
            self.require("ok", "asleep")
            was_asleep, self.asleep = self.asleep, True
            try:
                await self.wait_until(self._is_empty)
                await self._broadcast(SleepMsg)
            except BaseException:
                if not was_asleep and not self.specs.single:  # some may have gone to sleep
                    with suppress(ApiError):
                        await self._broadcast(WakeMsg)
                self.asleep = was_asleep
                self._dispatch()
                raise

    async def wake(self) -> None:
        async with self._sleep_lock:
            await self._broadcast(WakeMsg)
            self.asleep = False
            self._dispatch()

    async def drain(self, timeout: float) -> None:
        """Refuse new jobs, and wait for the others. Stored jobs that miss the timeout resume at the next start."""
        self.draining = True
        if self.description is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.wait_until(lambda: self.unfinished <= (self.held if self.asleep else 0))

    async def supervise(self) -> None:
        """Start the replicas and keep them alive. Raise if one of the initial replicas cannot load."""
        try:
            async with asyncio.TaskGroup() as self._tasks:
                await self._manage_replicas()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def make_room_for_replica(self) -> bool:
        """Return whether another replica may be added now."""
        return True

    def add_replica(self) -> None:
        assert self._tasks
        number = self._next_number()
        name = "the worker" if self.specs.single else f"replica {number}"
        replica = self.replicas[number] = Replica(number, name, self._launch(number), self._stall_timeout, self)
        loops = replica.worker.run(must_load=lambda: self.description is None), replica.watch(), replica.watchdog.run()
        self._replica_tasks[replica] = [self._tasks.create_task(loop) for loop in loops]

    def remove_replica(self, replica: Replica) -> None:
        """Stop a replica, which must have no jobs."""
        del self.replicas[replica.number]
        self.router.forget(replica)
        replica.close(unavailable("restarting"))
        for task in self._replica_tasks.pop(replica):
            task.cancel()
        self._reject_if_stranded()
        self._dispatch()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def close(self) -> None:
        self._closed, error = True, unavailable("draining")
        self._reject_held(error)
        for replica in self.replicas.values():
            replica.close(error)

    def on_ready(self, replica: Replica) -> None:
        if self.asleep:  # the operator wanted the device left free
            self._resleep_tasks.add(task := asyncio.create_task(self._sleep_again(replica)))
            task.add_done_callback(self._resleep_tasks.discard)
        if self.specs.pooled:
            log.info("%s is ready", replica.name.capitalize())
        elif self.description is not None:
            self.description = replica.worker.description
            self.on_open()
        self.on_change(replica)

    def on_change(self, replica: Replica) -> None:
        self.router.update(replica)
        # The server opens once every replica is warm, except those that the cluster has no resources for.
        settled = (each.worker.ready or each.worker.stranded for each in self.replicas.values())
        if self.description is None and all(settled) and (ready := self._ready()):
            self.description = ready[0].worker.description
            self.on_open()
        self._reject_if_stranded()
        self._dispatch()

    def on_loss(self, replica: Replica, whole_worker: bool) -> None:
        self.router.update(replica)
        if whole_worker:
            self.deaths += not replica.watchdog.is_replacing
            self.replacements += replica.watchdog.is_replacing
        if not (self.specs.pooled or self.can_retry):
            self._reject_held(unavailable("restarting"))
        self._dispatch()

    def on_progress(self, attempt: Attempt, fraction: float) -> None:
        if self.balancer.advance(attempt, fraction):
            self._dispatch()

    def on_cleared(self, attempt: Attempt) -> None:
        self.router.release(attempt)
        self._dispatch()

    def on_end(self, attempt: Attempt, completed: bool) -> None:
        self.router.drop(attempt, completed)
        if completed:
            now = self.clock()
            self._job_interval, self._last_end = 0.8 * self._job_interval + 0.2 * (now - self._last_end), now

    @property
    def _is_replacing(self) -> bool:
        return any(replica.watchdog.is_replacing for replica in self.replicas.values())

    def _require_slot(self, owner: str) -> None:
        if (free := self._capacity - self.unfinished) <= 0:
            cause = f"the queue is full, at its limit of {self._capacity} jobs"
        elif self._fair_share and not self._fair_share.has_place(owner, free):
            cause = f"this key has its share of the queue, whose limit is {self._capacity} jobs for all keys"
        else:
            return
        retry_after = min(60, max(1, round(self._job_interval)))
        raise ApiError(429, "queue_full", f"{cause}; try again later", retry_after=retry_after)

    async def _manage_replicas(self) -> None:
        for _ in range(self.specs.min_replicas):
            self.add_replica()
        await asyncio.Future()

    def _next_number(self) -> int:
        return next(number for number in itertools.count() if number not in self.replicas)

    def _launch(self, number: int) -> Launch:
        return self.specs.launch(number)

    async def _run(self, attempt: Attempt) -> Outcome:
        self.router.hold(attempt)
        try:
            self._dispatch()
            return await self._unless_refused(attempt, attempt.future)
        finally:
            if replica := self.balancer.replica_of(attempt):
                replica.cancel(attempt)
            self.router.drop(attempt)
            self._dispatch()

    async def _unless_refused(self, attempt: Attempt, awaited: asyncio.Future[T]) -> T:
        """Return the result of `awaited`. While a synchronous request is queued, validate it, so that it fails fast."""
        if attempt.stored or attempt.is_retry or self.balancer.replica_of(attempt):
            return await awaited
        precheck = asyncio.create_task(self._precheck(attempt, awaited))
        try:
            return await awaited
        finally:
            precheck.cancel()

    async def _precheck(self, attempt: Attempt, awaited: asyncio.Future[T]) -> None:
        await asyncio.sleep(_PRECHECK_DELAY)
        try:
            if not self.balancer.replica_of(attempt):
                await self.query(lambda id: PrecheckMsg(id, attempt.spec))
        except ApiError as error:
            if error.status < 500:  # any other error is the worker's, and may have passed by the job's turn
                settle(awaited, error)

    def _ready(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.worker.ready]

    def _is_empty(self) -> bool:
        coming = self.router.queued and self.router.up
        return not (coming or any(replica.running for replica in self.replicas.values()))

    def _dispatch(self) -> None:
        self._changed.set()
        if self.description is not None:
            self.router.dispatch(self.description, paused=self.asleep)

    def _reject_if_stranded(self) -> None:
        if any(each.worker.stranded for each in self.replicas.values()) and not (self.router.up or self.can_retry):
            self._reject_held(unavailable("restarting"))

    def _reject_held(self, error: ApiError) -> None:
        for attempt in [attempt for attempt in self.router.held if not attempt.stored]:
            self.router.drop(attempt)
            settle(attempt.future, error)

    async def _broadcast(self, make: MakeQuery) -> None:
        if not (ready := self._ready()):
            raise unavailable(self.state)
        replies = await asyncio.gather(*(replica.query(make) for replica in ready), return_exceptions=True)
        for replica, reply in zip(ready, replies, strict=True):
            if isinstance(reply, BaseException) and replica in self._replica_tasks:
                raise reply

    async def _sleep_again(self, replica: Replica) -> None:
        async with self._sleep_lock:
            try:
                if self.asleep:
                    await replica.query(SleepMsg)
            except ApiError as error:
                log.error("The new worker did not go to sleep: %s", error)
