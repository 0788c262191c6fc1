"""Which jobs go to the worker, and when. Everything here runs on the event loop."""

import asyncio
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from impasto.cluster.child import cause_of
from impasto.server.errors import ApiError, log
from impasto.server.protocol import ACCEPTED, DONE, FAILED, STAGES, Data, Emit, Message, Order
from impasto.server.supervisor import Supervisor

_ISOLATED = 2  # a job that was there at this many deaths runs with nothing beside it
_RETRY_AFTER = 5
_LOOKS = 5  # at a busy worker, within the time that it may stand still


class WorkerDiedError(ApiError):
    def __init__(self, status: int, alone: bool, who: str = "the worker") -> None:
        self.alone = alone
        self.crashed = status != -signal.SIGKILL  # a kill may have come from anyone
        guilty = alone and self.crashed
        cure = "change the request" if guilty else "send the request again"
        message = f"{who} died ({cause_of(status)}) and is being restarted; {cure}"
        super().__init__(500 if guilty else 503, "worker_died", message, retry_after=None if guilty else _RETRY_AFTER)


@dataclass(eq=False)
class Ticket:
    order: Order
    listener: Emit | None = None
    stored: bool = False  # nobody waits on the line, so it can wait for a worker
    deaths: int = 0  # of workers that had it; with any, it is a suspect
    on_sent: Callable[[], None] = lambda: None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    answer: asyncio.Future[Data] = field(default_factory=asyncio.Future)


class Broker:
    def __init__(self, worker: Supervisor, capacity: int) -> None:
        self.worker = worker
        self.unfinished = 0
        self.asleep = False
        self.draining = False
        self.stages_down: list[str] = []  # of a graph, while they restart
        self._capacity = capacity
        self._held: dict[str, Ticket] = {}
        self._running: dict[str, Ticket] = {}
        self._suspects: list[Ticket] = []  # those that may be running, so that no job's start looks at all the others
        self._questions: dict[str, asyncio.Future[Data]] = {}
        self._changed = asyncio.Event()
        self._switching = asyncio.Lock()
        self._dozing: asyncio.Task[None] | None = None
        self._pace = 1.0  # seconds from one finished job to the next, smoothed
        self._last_end = 0.0
        self._heard = 0  # messages that show work going on

    @property
    def state(self) -> str:
        if self.draining:
            return "draining"
        if not self.worker.ready or self.stages_down:
            return "loading" if self.worker.description is None else "restarting"
        return "asleep" if self.asleep else "ok"

    @property
    def held(self) -> int:
        return len(self._held)

    def require(self, *states: str) -> None:
        if (state := self.state) not in states:
            raise _unavailable(state)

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

    async def run(self, ticket: Ticket) -> Data:
        """The data of the job's last event. Cancelling this stops the job."""
        if not ticket.stored:
            self.require("ok")
        self._held[ticket.id] = ticket
        try:
            self._dispatch()
            return await ticket.answer
        finally:
            self._held.pop(ticket.id, None)
            if self._running.pop(ticket.id, None):
                self.worker.send(Message("cancel", ticket.id))
            self._dispatch()

    async def ask(self, kind: str, **data: object) -> Data:
        if not self.worker.ready:
            raise _unavailable(self.state)
        id = uuid.uuid4().hex
        self._questions[id] = answer = asyncio.Future[Data]()
        try:
            self.worker.send(Message(kind, id, data))
            return await answer
        finally:
            del self._questions[id]

    async def sleep(self) -> None:
        async with self._switching:
            self.require("ok", "asleep")
            was_asleep, self.asleep = self.asleep, True
            self._turn_away(_unavailable("asleep"))
            try:
                await self._until(lambda: not self._running)
                await self.ask("sleep")
            except BaseException:
                self.asleep = was_asleep
                self._dispatch()
                raise

    async def wake(self) -> None:
        async with self._switching:
            await self.ask("wake")
            self.asleep = False
            self._dispatch()

    async def drain(self, timeout: float) -> None:
        """Take nothing new, and give the rest time to finish. Stored jobs that do not are resumed at the next start."""
        self.draining = True
        if self.worker.description is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._until(lambda: self.unfinished <= (self.held if self.asleep else 0))

    async def watch(self, seconds: float) -> None:
        """Kill a worker that has work and stands still for so long. To its jobs, that is a death like any other."""
        while True:
            await self._until(lambda: bool(self._running))
            last, still, deaths = None, 0, self.worker.deaths
            while still < _LOOKS:
                await asyncio.sleep(seconds / _LOOKS)
                stats = {"active": True}
                with suppress(ApiError, TimeoutError):
                    stats = await asyncio.wait_for(self.ask("stats"), seconds / _LOOKS)
                if not (self._running or stats.get("active")) or not self.worker.ready or self.worker.deaths > deaths:
                    break
                pulse = self._heard, stats.get("batch_sizes"), stats.get("pauses")
                last, still = pulse, still + 1 if pulse == last else 0
            else:
                log.error("The worker has made no step in %g s, the --stall-timeout", seconds)
                self.worker.kill()

    def close(self) -> None:
        error = _unavailable("draining")
        self._turn_away(error)
        for answer in [*self._questions.values(), *(t.answer for t in self._running.values() if not t.stored)]:
            _settle(answer, error)

    def on_ready(self) -> None:
        if self.asleep:  # the operator wanted the device left free
            self._dozing = asyncio.create_task(self._sleep_again())
        self._dispatch()

    def on_message(self, message: Message) -> None:
        if message.kind == STAGES:
            self._on_stages(message.data)
            return
        ticket = self._running.get(message.id)
        self._heard += bool(ticket) and message.kind not in (ACCEPTED, FAILED)  # which need no device
        if message.kind not in (DONE, FAILED):
            if ticket and ticket.listener:
                ticket.listener(message.kind, message.data)
            return
        result = message.data if message.kind == DONE else ApiError(**message.data)
        if ticket:
            del self._running[ticket.id]
            _settle(ticket.answer, result)
            if message.kind == DONE:
                now = time.monotonic()
                self._pace, self._last_end = 0.8 * self._pace + 0.2 * (now - self._last_end), now
        elif message.id in self._questions:
            _settle(self._questions[message.id], result)

    def on_death(self, status: int) -> None:
        self.stages_down = []
        for answer in self._questions.values():
            _settle(answer, WorkerDiedError(status, alone=False))
        self._lose_jobs(status, "the worker")

    def _on_stages(self, news: Data) -> None:
        """To the jobs, a stage's death is the worker's: stored ones start over once it is back."""
        self.stages_down = news["down"]
        if "died" in news:
            who = f"stage {', '.join(news['died'])}"
            log.error("The process of %s died (%s). Starting another", who, cause_of(news["status"]))
            for id in self._running:
                self.worker.send(Message("cancel", id))
            self._lose_jobs(news["status"], who)
        self._dispatch()

    def _lose_jobs(self, status: int, who: str) -> None:
        running, self._running = self._running, {}
        for ticket in running.values():
            _settle(ticket.answer, WorkerDiedError(status, len(running) == 1, who))
        self._turn_away(_unavailable("restarting"))
        self._changed.set()

    def _dispatch(self) -> None:
        """The engine has a fair queue of its own, so only suspects wait here: they run one at a time."""
        self._changed.set()
        if self.asleep or self.stages_down or not self.worker.ready or not self._held:
            return
        self._suspects = [ticket for ticket in self._suspects if ticket.id in self._running]
        worst = max((ticket.deaths for ticket in self._suspects), default=0)
        for ticket in list(self._held.values()):
            if worst >= _ISOLATED:
                return
            if ticket.deaths and worst:
                continue
            if ticket.deaths >= _ISOLATED and self._running:
                return  # and nothing passes it, so that the worker empties
            self._running[ticket.id] = self._held.pop(ticket.id)
            ticket.on_sent()
            self.worker.send(Message("submit", ticket.id, {"order": ticket.order}))
            if ticket.deaths:
                self._suspects.append(ticket)
                worst = ticket.deaths

    def _turn_away(self, error: ApiError) -> None:
        for ticket in [ticket for ticket in self._held.values() if not ticket.stored]:
            _settle(self._held.pop(ticket.id).answer, error)

    async def _sleep_again(self) -> None:
        async with self._switching:
            try:
                if self.asleep:
                    await self.ask("sleep")
            except ApiError as error:
                log.error("The new worker did not go to sleep: %s", error)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


def _settle(answer: asyncio.Future[Data], result: Data | ApiError) -> None:
    if answer.done():
        return
    if isinstance(result, ApiError):
        answer.set_exception(result)
    else:
        answer.set_result(result)


def _unavailable(state: str) -> ApiError:
    if state == "asleep":
        return ApiError(503, state, "the server is asleep; POST /wake_up first")
    return ApiError(503, state, f"the server is {state}; try again shortly", retry_after=_RETRY_AFTER)
