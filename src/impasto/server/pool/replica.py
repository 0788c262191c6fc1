"""One copy of the model: a supervised worker, and the jobs and questions that it has."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from impasto.runtime.process import cause_of
from impasto.server.errors import ApiError
from impasto.server.logs import log
from impasto.server.pool.attempt import Attempt, WorkerDiedError, settle, unavailable
from impasto.server.pool.supervisor import Launch, Supervisor
from impasto.server.protocol import (
    Accepted,
    CancelMsg,
    Completed,
    Data,
    EventMsg,
    Failed,
    FromWorker,
    JobEvent,
    ProgressEvent,
    Query,
    ReplyMsg,
    StageDiedMsg,
    StagesMsg,
    StatsMsg,
    SubmitMsg,
)

_LOOKS = 5  # at a busy worker, within the time that it may stand still


class ReplicaListener(Protocol):
    def on_ready(self, replica: "Replica") -> None: ...

    def on_change(self, replica: "Replica") -> None:
        """In whether it can take jobs."""

    def on_loss(self, replica: "Replica", whole: bool) -> None:
        """Of its jobs, with the whole worker or with a stage."""

    def on_progress(self, ticket: Attempt, fraction: float) -> None: ...

    def on_end(self, ticket: Attempt, completed: bool) -> None: ...


class Replica:
    def __init__(self, number: int, name: str, launch: Launch, stall_timeout: float, audience: ReplicaListener) -> None:
        self.number, self.name = number, name
        self.worker = Supervisor(launch, name, self)
        self.running: dict[str, Attempt] = {}
        self.work = 0  # what remains of them, as the router estimates it
        self.completed = 0
        self.leaving = False  # it takes no more, and is removed once it is empty
        self.stages_down: list[str] = []  # of a graph, while they restart
        self._stall_timeout = stall_timeout
        self._audience = audience
        self._questions: dict[str, asyncio.Future[Data]] = {}
        self._given_work = asyncio.Event()
        self._heard = 0  # messages that show work going on

    @property
    def up(self) -> bool:
        return self.worker.ready and not self.stages_down

    @property
    def state(self) -> str:
        return "leaving" if self.leaving else "ready" if self.up else "starting"

    def submit(self, ticket: Attempt) -> None:
        self.running[ticket.id] = ticket
        ticket.on_sent()
        self.worker.send(SubmitMsg(ticket.id, ticket.order))
        self._given_work.set()

    def cancel(self, ticket: Attempt) -> None:
        if self.running.pop(ticket.id, None):
            self.worker.send(CancelMsg(ticket.id))
            self._audience.on_end(ticket, False)

    async def ask(self, query: Callable[[str], Query]) -> Data:
        """A worker that leaves this unanswered has stalled, though it may have no job that shows it."""
        alarm = asyncio.get_running_loop().call_later(self._stall_timeout, self._end_stall, "given no answer")
        try:
            return await self._ask(query)
        finally:
            alarm.cancel()

    async def stats(self, patience: float) -> Data | None:
        with suppress(ApiError, TimeoutError):
            return await asyncio.wait_for(self._ask(StatsMsg), patience)
        return None

    async def watch(self) -> None:
        """Kill a worker that has work and stands still. To its jobs, that is a death like any other."""
        pause = self._stall_timeout / _LOOKS
        while True:
            while not self.running:
                self._given_work.clear()
                await self._given_work.wait()
            last, still, deaths = None, 0, self.worker.deaths
            while still < _LOOKS:
                await asyncio.sleep(pause)
                if (stats := await self.stats(pause)) is None:
                    stats = {"active": True}
                if not (self.running or stats.get("active")) or not self.worker.ready or self.worker.deaths > deaths:
                    break
                pulse = self._heard, stats.get("batch_sizes"), stats.get("pauses")
                last, still = pulse, still + 1 if pulse == last else 0
            else:
                self._end_stall("made no step")

    def close(self, error: ApiError) -> None:
        for answer in self._questions.values():
            settle(answer, error)
        for ticket in self.running.values():
            if not ticket.stored:
                settle(ticket.answer, error)

    def on_ready(self) -> None:
        self._audience.on_ready(self)

    def on_change(self) -> None:
        self._audience.on_change(self)

    def on_message(self, message: FromWorker) -> None:
        match message:
            case EventMsg(id, event) if id in self.running:
                self._on_event(self.running[id], event)
            case ReplyMsg(id, result, error) if id in self._questions:
                settle(self._questions[id], ApiError.from_event(error) if error else result)
            case StagesMsg():
                self.stages_down, self.worker.stranded = message.down, message.stranded
                self._audience.on_change(self)
            case StageDiedMsg():
                self._on_stage_death(message)

    def on_death(self, status: int) -> None:
        self.stages_down = []
        for answer in self._questions.values():
            settle(answer, WorkerDiedError(status, alone=False))
        self._lose_jobs(status, "the worker")
        self._audience.on_loss(self, whole=True)

    async def _ask(self, query: Callable[[str], Query]) -> Data:
        if not self.worker.ready:
            raise unavailable("restarting")
        id = uuid.uuid4().hex
        self._questions[id] = answer = asyncio.Future[Data]()
        try:
            self.worker.send(query(id))
            return await answer
        finally:
            del self._questions[id]

    def _end_stall(self, sign: str) -> None:
        log.error("%s has %s in %g s, the --stall-timeout", self.name.capitalize(), sign, self._stall_timeout)
        self.worker.kill()

    def _on_event(self, ticket: Attempt, event: JobEvent) -> None:
        self._heard += not isinstance(event, Accepted | Failed)  # which need no device
        if isinstance(event, Completed | Failed):
            del self.running[ticket.id]
            self.completed += isinstance(event, Completed)
            settle(ticket.answer, event.outcome if isinstance(event, Completed) else ApiError.from_event(event))
            self._audience.on_end(ticket, isinstance(event, Completed))
            return
        if isinstance(event, ProgressEvent):
            self._audience.on_progress(ticket, event.fraction)
        if ticket.listener and (ticket.order.progress or not isinstance(event, ProgressEvent)):
            ticket.listener(event)

    def _on_stage_death(self, death: StageDiedMsg) -> None:
        """Treat the running jobs as if the whole worker had died. Stored jobs start over once the stage is back."""
        self.stages_down = death.down
        who = f"stage {', '.join(death.died)}"
        log.error("The process of %s died (%s). Starting another", who, cause_of(death.status))
        for id in self.running:
            self.worker.send(CancelMsg(id))
        self._lose_jobs(death.status, who)
        self._audience.on_loss(self, whole=False)

    def _lose_jobs(self, status: int, who: str) -> None:
        running, self.running = self.running, {}
        for ticket in running.values():
            settle(ticket.answer, WorkerDiedError(status, len(running) == 1, who, self.number))
            self._audience.on_end(ticket, False)
