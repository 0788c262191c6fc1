"""The life of a job: one that a client waits for, or one that is stored first and survives any death."""

import asyncio
import functools
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from impasto.errors import OutputError
from impasto.server.errors import ApiError, explain, not_found
from impasto.server.jobs.async_store import AsyncJobStore
from impasto.server.jobs.idempotency import Key, Keys
from impasto.server.jobs.store import Record
from impasto.server.logs import log
from impasto.server.pool.attempt import Attempt, WorkerDiedError
from impasto.server.pool.metrics import Metrics
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.protocol import (
    AdmitMsg,
    ChunkEvent,
    Data,
    Emit,
    JobEvent,
    JobSpec,
    Outcome,
    PreviewEvent,
    ProgressEvent,
)

# Making an order may fetch URLs, which a repeated or refused request should not.
MakeOrder = Callable[[], Awaitable[JobSpec]]

# A job that is alone in a worker is blamed for its death. It fails at the third crash, or the fifth kill.
_MOST_BLAME, _FOR_A_CRASH, _FOR_A_KILL = 5, 2, 1


@dataclass
class Live:
    """What is known only in memory of a stored job."""

    record: Record
    task: asyncio.Task[None] | None = None
    progress: ProgressEvent | None = None
    preview: PreviewEvent | None = None
    previews: int = 0

    def hear(self, event: JobEvent) -> None:
        if isinstance(event, ProgressEvent):
            self.progress = event
        elif isinstance(event, PreviewEvent):
            self.preview = event
            self.previews += 1


class EventForwarder:
    """Passes a job's events to its client, and spares it the previews that a rerun makes again."""

    def __init__(self, listener: Emit) -> None:
        self.midway = False  # through an answer, which cannot be begun again
        self._listener = listener
        self._previews: set[tuple[int, int]] = set()

    def __call__(self, event: JobEvent) -> None:
        self.midway |= isinstance(event, ChunkEvent)
        if isinstance(event, PreviewEvent):
            if (place := (event.output, event.index)) in self._previews:
                return
            self._previews.add(place)
        self._listener(event)


class JobManager:
    def __init__(self, model: str, broker: ReplicaPool, archive: AsyncJobStore, metrics: Metrics) -> None:
        self.live: dict[str, Live] = {}
        self._model = model
        self._broker = broker
        self._archive = archive
        self._store = archive.store
        self._metrics = metrics
        self._keys = Keys(archive)

    async def run(self, make: MakeOrder, key: Key | None, keep: bool = False, listener: Emit | None = None) -> Record:
        """A synchronous job, with its outputs' bytes. It touches the disk only if it has a key or is to be kept."""

        async def start() -> Record:
            self._broker.require("ok")
            with self._broker.place():
                order = await make()
                record = self._new(order, key)
                with self._metrics.job(order.task):
                    record.outcome = await self._while_awaited(order, listener)
                    record.ended_at = time.time()
                    if keep or key:
                        await self._archive.save(record)
                return record

        record = await self._keys.once(key, start)
        assert record.outcome
        return record if record.outcome.outputs[0].data else await asyncio.to_thread(self._with_bytes, record)

    async def create(self, make: MakeOrder, key: Key | None) -> Record:
        """An asynchronous job. By the time this returns, it has its seed and is on the disk."""

        async def start() -> Record:
            self._broker.require("ok", "asleep", "restarting")
            with self._broker.place():
                order = await make()
                admitted = await self._admit(order)
                order = replace(order, values=order.values | admitted["pinned"])
                record = replace(self._new(order, key), listed=True, facts=admitted["facts"])
                await self._archive.call(self._store.add, record, order)
                self._start(record, order)
                return record

        return self._freshest(await self._keys.once(key, start))

    def resume(self) -> int:
        unfinished = self._store.unfinished()
        # A job may take the server down with its worker: out of memory, a container is killed whole.
        suspects = [record for record, _ in unfinished if record.in_worker]
        for record in suspects:
            self._count_death(record, alone=len(suspects) == 1, crashed=False)
        for record, order in unfinished:
            self._start(record, order)
        return len(unfinished)

    async def get(self, what: str, id: str) -> Record:
        record = live.record if (live := self.live.get(id)) else await self._archive.call(self._store.get, id)
        if record is None or not id.startswith(f"{what}_"):
            raise not_found(what, id)
        return record

    async def page(self, after: str | None, count: int, ascending: bool) -> list[Record]:
        records = await self._archive.call(self._store.page, after, count, ascending)
        if records is None:
            raise ApiError(400, "invalid_value", "after: names no job; start the list again", "after")
        return [self._freshest(record) for record in records]

    async def delete(self, id: str) -> None:
        if (live := self.live.pop(id, None)) and live.task:
            live.task.cancel()
        await self._archive.call(self._store.delete, id)

    async def close(self) -> None:
        tasks = [live.task for live in self.live.values() if live.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for live in self.live.values():
            if live.record.in_worker and live.record.ended_at is None:
                self._mark(live.record, False)

    async def _admit(self, order: JobSpec) -> Data:
        try:
            return await self._broker.ask(lambda id: AdmitMsg(id, order))
        except ApiError as error:
            if error.status != 503:
                raise
        # A new worker takes longer to load than clients keep trying, so the job is checked when it starts instead.
        pinned = {"seed": order.values.get("seed", secrets.randbelow(2**32))}
        return {"pinned": pinned, "facts": pinned | {name: order.values.get(name) for name in ("prompt", "quality")}}

    def _new(self, order: JobSpec, key: Key | None) -> Record:
        id = f"{order.task}_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"  # in order of age, for paging
        record = Record(id=id, model=self._model, created_at=time.time())
        return replace(record, key=key.text, digest=key.digest) if key else record

    def _freshest(self, record: Record) -> Record:
        return self.live[record.id].record if record.id in self.live else record

    def _start(self, record: Record, order: JobSpec) -> None:
        self._broker.take_place(force=True)
        live = self.live[record.id] = Live(record)
        live.task = asyncio.create_task(self._see_through(live, order))
        live.task.add_done_callback(lambda _: self._broker.leave_place())

    async def _see_through(self, live: Live, order: JobSpec) -> None:
        try:
            with self._metrics.job(order.task):
                outcome = await self._outlive_workers(live, order)
                await self._archive.save(replace(live.record, outcome=outcome, ended_at=time.time()))
        except Exception as error:
            failed = replace(live.record, error=explain(error).body(), ended_at=time.time())
            log.warning("%s failed: %s", failed.id, error)
            try:
                await self._archive.save(failed)
            except OutputError:  # not even this fits, so it is told from memory, and a restart tries the job again
                live.record, live.preview = failed, None
                return
        del self.live[live.record.id]

    async def _while_awaited(self, order: JobSpec, listener: Emit | None) -> Outcome:
        if order.previews and self._broker.layout.pooled:  # so that a rerun ends on the image that they showed
            order = replace(order, values={"seed": secrets.randbelow(2**32)} | order.values)
        hearer, deaths, blame, last = EventForwarder(listener) if listener else None, 0, 0, None
        while blame < _MOST_BLAME:
            try:
                return await self._outcome(Attempt(order, hearer, deaths=deaths, last_death=last))
            except WorkerDiedError as death:
                if not self._broker.can_rerun or (hearer and hearer.midway):
                    raise
                deaths, blame, last = deaths + 1, blame + _blame(death.alone, death.crashed), death
        raise _given_up(deaths)

    async def _outlive_workers(self, live: Live, order: JobSpec) -> Outcome:
        record = live.record
        if record.model != self._model:
            message = f"the job was for {record.model}, and the server now runs {self._model}; send it again"
            raise ApiError(500, "model_changed", message)
        on_sent, last = functools.partial(self._mark, record, True), None
        while record.blame < _MOST_BLAME:
            ticket = Attempt(order, live.hear, stored=True, deaths=record.deaths, last_death=last, on_sent=on_sent)
            try:
                return await self._outcome(ticket)
            except WorkerDiedError as death:
                live.progress, live.preview, live.previews = None, None, 0
                self._count_death(record, death.alone, death.crashed)
                last = death
        raise _given_up(record.deaths)

    def _count_death(self, record: Record, alone: bool, crashed: bool) -> None:
        record.deaths += 1
        record.blame += _blame(alone, crashed)
        self._mark(record, False)

    def _mark(self, record: Record, in_worker: bool) -> None:
        record.in_worker = in_worker
        self._archive.note(record)

    async def _outcome(self, ticket: Attempt) -> Outcome:
        outcome = await self._broker.run(ticket)
        self._metrics.observe(outcome.report)
        return outcome

    def _with_bytes(self, record: Record) -> Record:
        assert record.outcome
        try:
            outputs = [
                replace(output, data=self._store.file(record.id, index, output.format).read_bytes())
                for index, output in enumerate(record.outcome.outputs)
            ]
        except FileNotFoundError:
            raise not_found("output", record.id) from None
        return replace(record, outcome=replace(record.outcome, outputs=outputs))


def _blame(alone: bool, crashed: bool) -> int:
    return alone * (_FOR_A_CRASH if crashed else _FOR_A_KILL)


def _given_up(deaths: int) -> ApiError:
    return ApiError(500, "worker_died", f"the worker died {deaths} times while running this job; try a smaller request")
