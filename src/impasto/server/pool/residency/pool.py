"""The replica pool of a model that shares its devices with others."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import msgspec

from impasto.server.errors import ApiError, unavailable
from impasto.server.logs import log
from impasto.server.pool.fair_share import FairShare
from impasto.server.pool.placement import ReplicaSpecs
from impasto.server.pool.replica import Attempt, JobReturnedError, Replica, settle
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.pool.residency.exits import descendants_of, wait_for_exits
from impasto.server.pool.residency.needs import ModelNeeds
from impasto.server.pool.residency.policy import ModelState, Residency, Resources
from impasto.server.pool.supervisor import Launch, MakeQuery
from impasto.server.protocol import Accepted, Outcome, ReleaseMsg, ShareMsg, SleepMsg, WakeMsg

_SCALE_UP_SECONDS = 1.0  # for which room is kept for another replica; the autoscaler asks again sooner


@dataclass(eq=False)
class _Request:
    """A job, or other work that needs the model to be resident."""

    attempt: Attempt | None
    is_late: bool  # it came after the operator's /sleep
    is_admitted: bool = False  # it has passed the gate once
    working: int = 0  # the working memory that a worker has found it to need
    gate: asyncio.Future[None] | None = None  # while it waits for the model


class SwappablePool(ReplicaPool):
    """Keeps jobs waiting, ahead of the router, while its model is swapped out, and makes the moves that it is told to.

    `ResidencyManager` calls `report` before each plan, and `apply_plan` after it.
    """

    needs: ModelNeeds  # set by the manager, once it has surveyed the models

    def __init__(self, specs: ReplicaSpecs, capacity: int, stall_timeout: float, fair_share: FairShare | None) -> None:
        super().__init__(specs, capacity, stall_timeout, fair_share=fair_share)
        self.model_state = ModelState()
        self.moves: asyncio.Queue[Residency | Exception] = asyncio.Queue()  # an exception ends the server
        self.notify: Callable[[], None] = lambda: None  # asks for a new plan
        self.on_moved: Callable[[Residency], None] = lambda _: None
        self.on_measured: Callable[[], None] = lambda: None
        self.waits_for_stuck_model: Callable[[], bool] = lambda: False  # which holds the memory that it needs
        self.preloads = False  # it becomes resident at the next plan, if that evicts nothing
        self.defers_stored_jobs = False  # as one that began would hold up another model's first load
        self.swaps = {"in": 0, "out": 0}
        self.swap_seconds = {"in": 0.0, "out": 0.0}
        self._requests: dict[_Request, None] = {}  # in order of arrival
        self._working = 0  # the working memory that its workers may use
        self._releases: dict[asyncio.Task[None], int] = {}  # each with the working memory that may still be in use
        self._told: WeakKeyDictionary[Replica, ShareMsg] = WeakKeyDictionary()
        self._exits: dict[asyncio.Task[None], int] = {}  # each with the number of the replica that is being stopped
        self._is_moving = self._is_off_device = self._lacks_room = False
        self._scale_up_until = -math.inf

    @property
    def residency(self) -> str:
        """Where the model is, or which way it is moving."""
        if (target := self.model_state.target) is None:
            return self.model_state.residency
        return "swapping_in" if target == "resident" else "swapping_out"

    @property
    def state(self) -> str:
        if (state := super().state) == "restarting" and not self.model_state.is_in_place:
            return "asleep" if self.asleep else "ok"
        return state

    @property
    def held(self) -> int:
        return super().held + sum(bool(request.gate and request.attempt) for request in self._requests)

    @property
    def awaits_first_replica(self) -> bool:
        return self.model_state.target == "resident" and not self._ready()

    @property
    def symptoms(self) -> list[str]:
        return super().symptoms + ["a stuck model holds the device"] * self.waits_for_stuck_model()

    def health(self) -> str:
        status = super().health() if self.router.up else self.state
        return "stuck" if status == "ok" and self.waits_for_stuck_model() else status

    async def run(self, attempt: Attempt) -> Outcome:
        if not (attempt.stored or attempt.is_retry):
            self.require("ok")
        with self._track(attempt) as request:
            while True:
                await self._pass_gate(request)
                attempt.spec = msgspec.structs.replace(attempt.spec, working=max(request.working, self.needs.share))
                try:
                    return await self._run(attempt)
                except JobReturnedError as returned:
                    request.working = max(request.working, returned.working)
                    attempt.renew()

    @asynccontextmanager
    async def resident(self) -> AsyncIterator[None]:
        if self.asleep:  # the device stays free, and sleeping workers still answer queries
            if not self.replicas:
                raise unavailable("asleep")
            yield
            return
        with self._track(None) as request:
            await self._pass_gate(request)
            yield

    async def sleep(self) -> None:
        """Let the accepted jobs finish, which may take a swap, and then leave the device until `wake`."""
        async with self._sleep_lock:
            self.require("ok", "asleep")
            was_asleep, self.asleep = self.asleep, True
            try:
                self.notify()
                await self.wait_until(lambda: self.residency in ("asleep", "unloaded") and not self._due_requests())
            except BaseException:
                self.asleep = was_asleep
                self.notify()
                raise

    async def wake(self) -> None:
        """Take jobs again. The model returns at once if there is room, and otherwise for its next job."""
        async with self._sleep_lock:
            if self.description is None:
                raise unavailable(self.state)
            self.asleep, self.preloads = False, True
            for request in self._requests:
                request.is_late = False
            self.notify()
            await self.wait_until(lambda: not (self.preloads or self.model_state.target))

    def close(self) -> None:
        super().close()
        for request in self._requests:
            if request.gate and not (request.attempt and request.attempt.stored):
                settle(request.gate, unavailable("draining"))

    def make_room_for_replica(self) -> bool:
        if not self._is_open:
            return False
        self._scale_up_until = self.clock() + _SCALE_UP_SECONDS
        self.notify()
        optional_needs = self._optional_needs()
        return optional_needs is not None and optional_needs <= self.model_state.held

    def remove_replica(self, replica: Replica) -> None:
        exits = wait_for_exits(self._replica_tasks[replica], descendants_of(replica.worker.local_pid))
        self._exits[task := asyncio.create_task(exits)] = replica.number
        task.add_done_callback(self._on_exited)
        super().remove_replica(replica)

    def report(self, is_next_to_load: bool) -> None:
        """Describe the model to the policy. Models make their first load one at a time."""
        if self.asleep and self.model_state.is_in_place and self._is_stranded:  # or /sleep would wait for ever
            for request in self._requests:
                request.is_late = True
        model, needs, replicas = self.model_state, self.needs, self._numbers()
        requests = self._due_requests() if self.description is not None else []
        wanted = self._wanted_working()
        if model.is_in_place and wanted < self._working:
            self._set_working(wanted)
        model.needs = needs.resident(replicas, max([wanted, *self._releases.values()]))
        model.needs_asleep = needs.asleep(replicas) if self._can_sleep else None
        model.pinned = needs.resident(replicas, needs.share) if needs.is_pinned else None
        model.optional_needs = self._optional_needs()
        model.has_jobs = bool(requests) and not (model.is_in_place and self._is_stranded)
        model.is_running = bool(self._releases) or any(request.gate is None for request in self._requests)
        model.priority = max((self._priority_of(each.attempt) for each in requests if each.attempt), default=0)
        model.must_load = is_next_to_load or (needs.is_pinned and self.description is not None and not self.asleep)
        model.must_leave = self.asleep and not requests

    def apply_plan(self) -> None:
        """Act on the policy's plan."""
        self.preloads = False
        if self.model_state.target and not self._is_moving:
            self._is_moving = True
            self.moves.put_nowait(self.model_state.target)
        if self.model_state.is_in_place:
            self._update_working()
        if self.model_state.is_closed or self.model_state.must_leave:
            self._take_back_jobs()
        for request in self._requests:
            if request.gate and self._admits(request):
                settle(request.gate, None)
                request.gate = None
        self._changed.set()

    def on_no_room(self) -> None:
        """Hear that the cluster has not placed the replicas that are loading."""
        self._lacks_room = True
        self._changed.set()

    def on_ready(self, replica: Replica) -> None:
        self._told.pop(replica, None)
        self._lacks_room = False
        if not self.needs.is_measured:
            self.needs.use, self.needs.is_measured = replica.worker.memory or self.needs.use, True
            self.on_measured()
        self._tell_share(replica)
        super().on_ready(replica)

    def on_loss(self, replica: Replica, whole_worker: bool) -> None:
        super().on_loss(replica, whole_worker)
        if self._is_off_device:  # a new worker would load onto a device that another model holds
            self._stop_replicas()

    async def _manage_replicas(self) -> None:
        while not isinstance(target := await self.moves.get(), Exception):
            reached = await {"resident": self._swap_in, "asleep": self._go_to_sleep, "unloaded": self._unload}[target]()
            self._is_moving = False
            self.on_moved(reached)
        raise target

    def _launch(self, number: int) -> Launch:
        launch = super()._launch(number)
        if self.needs.is_on_ray:  # it has whole GPUs to itself
            return launch
        settings = launch.start.settings | {"device_bytes": self.needs.offload_bytes}
        return replace(launch, start=msgspec.structs.replace(launch.start, settings=settings))

    def _dispatch(self) -> None:
        """The router is never paused, since jobs that must wait for the operator's /wake_up do not reach it."""
        self._changed.set()
        self.notify()
        if self.description is not None:
            self.router.dispatch(self.description, paused=False)

    async def _sleep_again(self, replica: Replica) -> None:
        """Do nothing, as the policy moves the model out once it has no jobs."""

    @property
    def _is_open(self) -> bool:
        return self.model_state.is_in_place and not self.model_state.is_closed and self.description is not None

    @property
    def _is_stranded(self) -> bool:
        return not self.router.up and (self._lacks_room or all(r.worker.stranded for r in self.replicas.values()))

    @property
    def _can_sleep(self) -> bool:
        return bool(self.replicas) and len(self._ready()) == len(self.replicas)

    def _numbers(self) -> Collection[int]:
        """Return the replicas that take memory, or else those that the next load will start."""
        return {*self.replicas, *self._exits.values()} if self.replicas else self.needs.first_replicas

    def _due_requests(self) -> list[_Request]:
        return [request for request in self._requests if not self._is_deferred(request)]

    def _is_deferred(self, request: _Request) -> bool:
        is_stored = bool(request.attempt and request.attempt.stored)
        return (self.asleep and request.is_late) or (self.defers_stored_jobs and is_stored and not request.is_admitted)

    def _priority_of(self, attempt: Attempt) -> int:
        """Among named keys, only an admin's priority passes the jobs of others."""
        counts = not self._fair_share or self._fair_share.caller_named(attempt.spec.owner).is_admin
        return attempt.spec.priority if counts else 0

    def _wanted_working(self) -> int:
        return max([self.needs.share, *(request.working for request in self._due_requests())])

    def _optional_needs(self) -> Resources | None:
        if self.preloads and not self.model_state.is_in_place and not self.asleep:
            return self.model_state.needs
        more = [*self.replicas, self._next_number()]
        if self.clock() < self._scale_up_until and self._is_open and len(more) <= self.specs.max_replicas:
            return self.needs.resident(more, self._working) if self.needs.has_room_for(more) else None
        return None

    def _admits(self, request: _Request) -> bool:
        return self._is_open and not self._is_deferred(request) and request.working <= self._working

    @contextmanager
    def _track(self, attempt: Attempt | None) -> Iterator[_Request]:
        request = _Request(attempt, is_late=self.asleep)
        self._requests[request] = None
        try:
            yield request
        finally:
            del self._requests[request]
            self.notify()

    async def _pass_gate(self, request: _Request) -> None:
        attempt = request.attempt
        is_awaited = not (attempt and attempt.stored)
        while not self._admits(request):
            if self._closed and is_awaited:
                raise unavailable("draining")
            if attempt and attempt.spec.stream and attempt.listener:
                attempt.listener(Accepted())  # so that the stream opens, and its keep-alives begin
            request.gate = asyncio.Future()
            self.notify()
            await (self._unless_refused(attempt, request.gate) if attempt else request.gate)
        request.is_admitted = True
        if is_awaited and self._is_stranded:
            raise unavailable("restarting")
        self.notify()

    def _take_back_jobs(self) -> None:
        """Return to the gate each job that has not begun, so that a backlog does not hold up the swap."""
        unstarted = list(self.router.held)
        for replica in self.replicas.values():
            running = list(replica.running.values())
            if not any(attempt.is_suspect for attempt in running):  # beside a suspect, `active` is not all that began
                queued = [attempt for attempt in running if attempt.id not in replica.active]
                unstarted += queued[len(queued) == len(running) :]  # one is left to start, so that a turn is not lost
        for attempt in unstarted:
            settle(attempt.future, JobReturnedError())

    def _update_working(self) -> None:
        """Let the workers use all the working memory that the policy has given."""
        for working in (self._wanted_working(), self._working, self.needs.share):
            if self.needs.resident(self._numbers(), working) <= self.model_state.held:
                break
        self._set_working(working)

    def _set_working(self, working: int) -> None:
        if working < self._working:
            self._releases[task := asyncio.create_task(self._release())] = self._working
            task.add_done_callback(self._on_released)
        self._working = working
        for replica in self._ready():
            self._tell_share(replica)

    async def _release(self) -> None:
        """Wait for the workers to give memory back, as a large job that was cancelled may still be computing."""
        with suppress(ApiError):  # a worker that has died holds nothing
            await self._broadcast(ReleaseMsg)

    def _on_released(self, task: asyncio.Task[None]) -> None:
        del self._releases[task]
        self.notify()

    def _tell_share(self, replica: Replica) -> None:
        share = ShareMsg(max(self._working, self.needs.share), self.needs.device_bytes(replica.number))
        if not self.needs.is_on_ray and self._told.get(replica) != share:
            self._told[replica] = share
            replica.worker.send(share)

    async def _swap_in(self) -> Residency:
        if self.replicas:
            if await self._ask_all(WakeMsg, "wake up"):
                self._is_off_device = False
                return "resident"
            return await self._unload()  # its jobs then have it loaded afresh
        await self._unload()
        for _ in range(self.specs.min_replicas):
            self.add_replica()
        workers = [replica.worker for replica in self.replicas.values()]
        await self.wait_until(lambda: self._lacks_room or all(each.ready or each.stranded for each in workers))
        if self._lacks_room and not (self.needs.needs_whole_cluster or self.needs.awaits_nodes):
            log.warning("No node has room for the model beside the others, so it will take turns with all of them")
            self.needs.needs_whole_cluster = True
            return await self._unload()
        self.needs.found_no_node = self._lacks_room
        if self.needs.awaits_nodes:
            log.warning("The cluster has no room for the model, which waits for more nodes")
        return "resident"  # even if it has failed to load, which is then retried as after a crash

    async def _go_to_sleep(self) -> Residency:
        self._is_off_device, self._working = True, 0
        return "asleep" if self._can_sleep and await self._ask_all(SleepMsg, "go to sleep") else await self._unload()

    async def _ask_all(self, make: MakeQuery, what: str) -> bool:
        """Return whether every worker has done it. They have no jobs, so one that is stuck is not waited for."""
        asking = asyncio.create_task(self._broadcast(make))
        asking.add_done_callback(lambda _: self._changed.set())
        try:
            await self.wait_until(lambda: asking.done() or self.stuck)
            if asking.done():
                asking.result()
                return self._can_sleep
            cause = ", and ".join(self.symptoms)
        except ApiError as error:
            cause = str(error)
        finally:
            asking.cancel()
        log.error("The model did not %s, and is unloaded: %s", what, cause)
        return False

    async def _unload(self) -> Residency:
        self._stop_replicas()
        if self._exits:
            await asyncio.wait([*self._exits])
        self._is_off_device = self._lacks_room = False
        self._working = 0
        return "unloaded"

    def _stop_replicas(self) -> None:
        for replica in list(self.replicas.values()):
            self.remove_replica(replica)

    def _on_exited(self, task: asyncio.Task[None]) -> None:
        del self._exits[task]
        self.notify()
