"""One copy of the model: a supervised worker, with the jobs and queries that it has been sent."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from impasto.runtime.process import cause_of
from impasto.server import protocol
from impasto.server.errors import ApiError, WorkerDiedError, unavailable
from impasto.server.file_sync import FileGroup
from impasto.server.logs import log
from impasto.server.pool.submitter import Checkpoints, Submitter
from impasto.server.pool.supervisor import Launch, MakeQuery, Supervisor
from impasto.server.pool.suspicion import Suspicion
from impasto.server.pool.watchdog import Watchdog
from impasto.server.protocol import Accepted, CancelMsg, Completed, Data, Emit, Failed, JobSpec, Outcome, ProgressEvent

T = TypeVar("T")

_POLLS = 5  # of a busy worker, in each stall timeout


class JobReturnedError(Exception):
    """A job that had not begun is back in the HTTP process: its model is leaving, or it needs more `working` memory."""

    def __init__(self, working: int = 0) -> None:
        self.working = working


@dataclass(eq=False)
class Attempt:
    """One try at a job. If its worker dies, `JobManager` makes a new attempt with the same `suspicion`."""

    spec: JobSpec
    listener: Emit | None = None
    stored: bool = False  # no client is connected, so the job may wait for a worker as long as it takes
    suspicion: Suspicion = field(default_factory=Suspicion)
    last_death: WorkerDiedError | None = None  # None also if the whole server died
    on_change: Callable[[], None] = lambda: None  # of the suspicion, which a stored job must keep
    checkpoints: Checkpoints | None = None  # of earlier attempts
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    future: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)

    def __post_init__(self) -> None:
        self.is_retry = bool(self.last_death or self.suspicion.deaths or self.suspicion.unseen_deaths)
        self.is_suspect = self.suspicion.deaths > 0
        self.runs_alone = self.suspicion.seconds_alone > 0

    def renew(self) -> None:
        """Get ready to be sent again after a `JobReturnedError`, under an id that no late event carries."""
        self.id, self.future = uuid.uuid4().hex, asyncio.Future()
        if self.suspicion.in_worker:
            self.suspicion.leave_worker()
            self.on_change()


def settle(future: asyncio.Future[T], result: T | Exception) -> None:
    """Give a future its result or its error, unless it is done already."""
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)


class ReplicaListener(Protocol):
    """The callbacks through which a replica reports to its pool."""

    def on_ready(self, replica: "Replica") -> None: ...

    def on_change(self, replica: "Replica") -> None:
        """Called when the replica may have started or stopped taking jobs."""

    def on_loss(self, replica: "Replica", whole_worker: bool) -> None:
        """Called after the replica lost its jobs, because its worker or one of its stages died."""

    def on_progress(self, attempt: Attempt, fraction: float) -> None: ...

    def on_cleared(self, attempt: Attempt) -> None:
        """Called when a suspect has got past the point at which its last worker died."""

    def on_end(self, attempt: Attempt, completed: bool) -> None: ...


class Replica:
    """The HTTP process's view of one copy of the model. It outlives the worker processes that it supervises."""

    def __init__(self, number: int, name: str, launch: Launch, stall_timeout: float, listener: ReplicaListener) -> None:
        self.number, self.name = number, name
        self.worker = Supervisor(launch, name, self)
        self.watchdog = Watchdog(self, stall_timeout)
        self.running: dict[str, Attempt] = {}
        self.active: set[str] = set()  # the jobs and queries that the worker is working on, cancelled ones included
        self.load = 0  # the remaining cost of the running jobs, kept by the load balancer
        self.completed = 0
        self.leaving = False  # takes no new jobs, and is removed once it is empty
        self.stages_down: list[str] = []  # a graph's stages that are restarting
        self._stall_timeout = stall_timeout
        self._listener = listener
        self._queries: dict[str, asyncio.Future[Data]] = {}
        self._submitter = Submitter(self.worker, lambda id: id in self.running)
        self._got_job = asyncio.Event()
        self._heartbeats = 0  # events that prove that the device is working

    @property
    def up(self) -> bool:
        return self.worker.ready and not self.stages_down

    @property
    def state(self) -> str:
        if self.watchdog.symptom:
            return "stuck"
        return "leaving" if self.leaving else "ready" if self.up else "starting"

    @property
    def runs_only_cancelled(self) -> bool:
        return bool(self.active) and self.active.isdisjoint({*self.running, *self._queries})

    def submit(self, attempt: Attempt, spec: JobSpec) -> None:
        """Send an attempt. `spec` is its own, as the load balancer has adjusted it for this replica."""
        self.running[attempt.id] = attempt
        attempt.suspicion.in_worker = True
        attempt.on_change()
        self._submitter.submit(protocol.SubmitMsg(attempt.id, spec, attempt.is_suspect), attempt.checkpoints)
        self._got_job.set()
        if attempt.runs_alone:
            asyncio.get_running_loop().call_later(attempt.suspicion.seconds_alone, self._admit_others, attempt)

    def cancel(self, attempt: Attempt) -> None:
        if self.running.pop(attempt.id, None):
            self.worker.send(CancelMsg(attempt.id))
            self._listener.on_end(attempt, False)

    async def query(self, make: MakeQuery) -> Data:
        """Send a query and return its reply. Kill a worker that stalls on it, since `watch` only sees jobs."""
        timer = asyncio.get_running_loop().call_later(self._stall_timeout, self._kill_stalled, "given no answer")
        try:
            return await self._query(make)
        finally:
            timer.cancel()

    async def ask(self, files: Sequence[FileGroup], make: MakeQuery) -> Data:
        """Send files and then a query. It has no time limit, since it may download; the watchdog still probes."""
        await self.worker.send_files(files)
        return await self._query(make)

    async def stats(self, timeout: float) -> Data | None:
        with suppress(ApiError, TimeoutError):
            return await asyncio.wait_for(self._query(protocol.StatsMsg), timeout)
        return None

    async def watch(self) -> None:
        """Kill a worker that has jobs and makes no step within the stall timeout. Its jobs see an ordinary death."""
        interval = self._stall_timeout / _POLLS
        while True:
            while not self.running:
                self._got_job.clear()
                await self._got_job.wait()
            last, unchanged, deaths = None, 0, self.worker.deaths
            while unchanged < _POLLS:
                await asyncio.sleep(interval)
                if (stats := await self.stats(interval)) is None:
                    stats = {"active": True}
                if not (self.running or stats.get("active")) or not self.worker.ready or self.worker.deaths > deaths:
                    break
                counters = self._heartbeats, stats.get("batch_sizes"), stats.get("pauses")
                last, unchanged = counters, unchanged + 1 if counters == last else 0
            else:
                self._kill_stalled("made no step")

    def close(self, error: ApiError) -> None:
        """Fail everything that a client is waiting for. Stored jobs are left for the next start."""
        for future in self._queries.values():
            settle(future, error)
        for attempt in self.running.values():
            if not attempt.stored:
                settle(attempt.future, error)

    def on_ready(self) -> None:
        self.watchdog.on_ready()
        self._listener.on_ready(self)

    def on_change(self) -> None:
        self._listener.on_change(self)

    def on_message(self, message: protocol.FromWorker) -> None:
        match message:
            case protocol.EventMsg(id, event) if id in self.running:
                self._on_event(self.running[id], event)
            case protocol.ReplyMsg(id, result, error) if id in self._queries:
                settle(self._queries[id], ApiError.from_event(error) if error else result)
            case protocol.RunningMsg(ids):
                self._on_running(set(ids))
            case protocol.StagesMsg():
                self.stages_down, self.worker.stranded = message.down, message.stranded
                self._listener.on_change(self)
            case protocol.StageDiedMsg():
                self._on_stage_death(message)

    def on_death(self, status: int) -> None:
        self.stages_down = []
        self.watchdog.on_death()
        for id, future in self._queries.items():
            settle(future, WorkerDiedError(status, alone=self.active == {id}))
        self._lose_jobs(status, "the worker")
        self.active = set()
        self._listener.on_loss(self, whole_worker=True)

    async def _query(self, make: MakeQuery) -> Data:
        if not self.worker.ready:
            raise unavailable("restarting")
        id = uuid.uuid4().hex
        self._queries[id] = future = asyncio.Future[Data]()
        try:
            self.worker.send(make(id))
            return await future
        finally:
            del self._queries[id]

    def _kill_stalled(self, symptom: str) -> None:
        log.error("%s has %s in %g s, the --stall-timeout", self.name.capitalize(), symptom, self._stall_timeout)
        self.worker.kill()

    def _admit_others(self, attempt: Attempt) -> None:
        attempt.runs_alone = False
        if attempt.id in self.running:
            self.on_change()

    def _on_running(self, ids: set[str]) -> None:
        changed, self.active = ids ^ self.active, ids
        for id in changed & self.running.keys():
            self.running[id].suspicion.running = id in ids
            self.running[id].on_change()

    def _on_event(self, attempt: Attempt, event: protocol.JobEvent) -> None:
        self._heartbeats += not isinstance(event, (Accepted, Failed))  # a worker whose device hangs still sends these
        if isinstance(event, protocol.LastEvent):
            del self.running[attempt.id]
            self.completed += isinstance(event, Completed)
            settle(attempt.future, _result_of(event))
            self._listener.on_end(attempt, isinstance(event, Completed))
            return
        if isinstance(event, ProgressEvent):
            self._on_progress(attempt, event.fraction)
        if attempt.listener and (attempt.spec.progress or not isinstance(event, ProgressEvent)):
            attempt.listener(event)

    def _on_progress(self, attempt: Attempt, fraction: float) -> None:
        self._listener.on_progress(attempt, fraction)
        if attempt.suspicion.advance(fraction) and attempt.is_retry:  # a job that has met no death is spared the writes
            attempt.on_change()
            if attempt.is_suspect:
                attempt.is_suspect = attempt.runs_alone = False
                self.worker.send(protocol.ClearMsg(attempt.id))
                self._listener.on_cleared(attempt)

    def _on_stage_death(self, death: protocol.StageDiedMsg) -> None:
        """Treat the running jobs as if the whole worker had died. Stored jobs start over once the stage is back."""
        self.stages_down = death.down
        who = f"stage {', '.join(death.died)}"
        log.error("The process of %s died (%s). Starting another", who, cause_of(death.status))
        for id in self.running:
            self.worker.send(CancelMsg(id))
        self._lose_jobs(death.status, who)
        self._listener.on_loss(self, whole_worker=False)

    def _lose_jobs(self, status: int, who: str) -> None:
        running, self.running = self.running, {}
        for attempt in running.values():
            death = WorkerDiedError(status, (self.active or running.keys()) == {attempt.id}, who, self.number)
            if self.watchdog.is_replacing:
                attempt.suspicion.leave_worker()
            else:
                attempt.suspicion.count_death(death.alone, death.crashed)
            attempt.on_change()
            settle(attempt.future, death)
            self._listener.on_end(attempt, False)


def _result_of(event: protocol.LastEvent) -> Outcome | Exception:
    if isinstance(event, Completed):
        return event.outcome
    return ApiError.from_event(event) if isinstance(event, Failed) else JobReturnedError(event.working)
