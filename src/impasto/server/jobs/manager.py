"""The life of a job: synchronous, with a client waiting, or asynchronous, stored first so that it survives a crash."""

import asyncio
import dataclasses
import functools
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from impasto.server.errors import ApiError, WorkerDiedError, explain, not_found
from impasto.server.jobs.checkpoints import CheckpointStore, JobCheckpoints
from impasto.server.jobs.record import JobFilter, SavedRequest, Webhook
from impasto.server.jobs.retry import despite_shortages, until_stored, waited_for_folder
from impasto.server.jobs.store import AsyncJobStore, Record
from impasto.server.keys import current_owner
from impasto.server.logs import log, logged_model
from impasto.server.pool.replica import Attempt
from impasto.server.pool.suspicion import Suspicion, count_server_death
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
from impasto.server.served_model import ServedModel
from impasto.server.upload_budget import UploadBudget

KEY_HEADER = "Idempotency-Key"
# Building a spec may fetch URLs, so it is put off until the request is known to be neither a repeat nor refused.
MakeSpec = Callable[[], Awaitable[JobSpec]]


@dataclass(frozen=True)
class Key:
    """A request's Idempotency-Key, with a digest of its route and body."""

    text: str
    digest: str


@dataclass
class _InFlight:
    digest: str
    task: asyncio.Task[Record]
    waiters: int = 0


class Deduplicator:
    """Runs at most one job for each owner's key, and gives its record to every request with that key."""

    def __init__(self, storage: AsyncJobStore) -> None:
        self._storage = storage
        self._in_flight: dict[tuple[str, str], _InFlight] = {}

    async def once(self, key: Key | None, start: Callable[[], Awaitable[Record]]) -> Record:
        """Return the key's record, calling `start` to make and store it if needed. The last waiter to go cancels it."""
        if key is None:
            return await start()
        owned = current_owner.get(), key.text
        if (shared := self._in_flight.get(owned)) is None:
            task = asyncio.create_task(self._find_or_start(key, start))
            shared = self._in_flight[owned] = _InFlight(key.digest, task)
        _check(key, shared.digest)
        shared.waiters += 1
        try:
            return await asyncio.shield(shared.task)
        finally:
            shared.waiters -= 1
            if not shared.waiters:
                shared.task.cancel()
                del self._in_flight[owned]

    async def _find_or_start(self, key: Key, start: Callable[[], Awaitable[Record]]) -> Record:
        if record := await self._storage.call(self._storage.store.with_key, key.text, current_owner.get()):
            _check(key, record.digest)
            return record
        return await start()


def _check(key: Key, digest: str | None) -> None:
    if digest != key.digest:
        raise ApiError(
            422, "idempotency_key_reused", f"{KEY_HEADER}: was used for another request; send a new key", KEY_HEADER
        )


@dataclass
class LiveJob:
    """The in-memory state of a stored job that has not finished."""

    record: Record
    checkpoints: JobCheckpoints
    task: asyncio.Task[None] | None = None
    progress: ProgressEvent | None = None
    preview: PreviewEvent | None = None
    previews: int = 0
    warning: str | None = None  # for the client: why the job cannot start

    def on_event(self, event: JobEvent) -> None:
        self.checkpoints.on_event(event)
        if isinstance(event, ProgressEvent):
            self.progress = event
        elif isinstance(event, PreviewEvent):
            self.preview = event
            self.previews += 1


class EventForwarder:
    """Passes a job's events to its client, and drops the previews that a retry makes again."""

    def __init__(self, listener: Emit) -> None:
        self.sent_chunks = False  # the client has part of the answer, so the job cannot be retried
        self._listener = listener
        self._previews: set[tuple[int, int]] = set()

    def __call__(self, event: JobEvent) -> None:
        self.sent_chunks |= isinstance(event, ChunkEvent)
        if isinstance(event, PreviewEvent):
            if (seen := (event.output, event.index)) in self._previews:
                return
            self._previews.add(seen)
        self._listener(event)


class JobManager:
    """Runs every model's jobs for the routes, retries them when a worker dies, and stores what must be kept.

    Ownership is enforced here: a job belongs to the `current_owner` that made it, and does not exist for any other.
    """

    def __init__(
        self, models: Sequence[ServedModel], storage: AsyncJobStore, uploads: UploadBudget, checkpoints: CheckpointStore
    ) -> None:
        self.live: dict[str, LiveJob] = {}
        self._models = models
        self._storage = storage
        self._store = storage.store
        self.uploads = uploads
        self._checkpoints = checkpoints
        self._deduplicator = Deduplicator(storage)

    async def run(
        self, model: ServedModel, make: MakeSpec, key: Key | None, keep: bool = False, listener: Emit | None = None
    ) -> Record:
        """Run a synchronous job and return its record with the bytes. Only a `key` or `keep` makes it use the disk."""

        async def start() -> Record:
            await self._storage.require()
            model.pool.require("ok")
            with model.pool.slot(owner := current_owner.get()):
                spec = replace(await make(), owner=owner)
                record = self._new_record(model, spec, key)
                with model.metrics.job(spec.task):
                    record.outcome = await self._retry_awaited(model, spec, listener)
                    record.ended_at = time.time()
                    if keep or key:
                        await self._storage.save(record)
                return record

        record = await self._deduplicator.once(key, start)
        assert record.outcome
        return record if record.outcome.outputs[0].data else await asyncio.to_thread(self._read_outputs, record)

    async def create(
        self,
        model: ServedModel,
        make: MakeSpec,
        key: Key | None,
        saved_request: Callable[[JobSpec], SavedRequest],
        webhook_url: str | None,
    ) -> Record:
        """Start an asynchronous job. On return, its seed is chosen and its record is stored."""

        async def start() -> Record:
            await self._storage.require()
            model.pool.require("ok", "asleep", "restarting")
            with model.pool.slot(owner := current_owner.get()):
                spec = replace(await make(), owner=owner)
                admitted = await self._admit(model, spec)
                spec = replace(spec, values=spec.values | admitted["pinned"], is_admitted="unchecked" not in admitted)
                record = replace(self._new_record(model, spec, key), listed=True, facts=admitted["facts"])
                record.request, record.webhook = saved_request(spec), Webhook(webhook_url) if webhook_url else None
                await self._storage.call(self._store.add, record, spec)
                self._start(record, spec)
                return record

        return self._latest(await self._deduplicator.once(key, start))

    def resume(self) -> int:
        """Restart the stored jobs that the last server left unfinished, and return their number."""
        unfinished = self._store.unfinished()
        begun = self._checkpoints.keep_only({record.id for record, _ in unfinished})
        interrupted = [record for record, _ in unfinished if record.in_worker]
        count_server_death(interrupted)
        for record in interrupted:
            self._storage.update(record)
        for record, spec in unfinished:
            self._start(record, spec, has_begun=record.id in begun)
        return len(unfinished)

    async def get(self, what: str, id: str) -> Record:
        record = live.record if (live := self.live.get(id)) else await self._storage.call(self._store.get, id)
        if record is None or record.task != what or record.owner != current_owner.get():
            raise not_found(what, id)
        return record

    async def page(self, after: str | None, count: int, ascending: bool, only: JobFilter) -> list[Record]:
        only = dataclasses.replace(only, owner=current_owner.get())
        records = await self._storage.call(self._store.page, after, count, ascending, only)
        if records is None:
            raise ApiError(400, "invalid_value", "after: names no job; start the list again", "after")
        return [self._latest(record) for record in records]

    async def delete(self, id: str) -> None:
        await self.get(id.partition("_")[0], id)
        await self._storage.call(self._store.delete, id)  # first, so that the job goes on if this fails
        if (live := self.live.pop(id, None)) and live.task:
            live.task.cancel()
            live.checkpoints.remove()
        await self._checkpoints.flush()

    async def close(self) -> None:
        tasks = [live.task for live in self.live.values() if live.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for live in self.live.values():
            if live.record.in_worker and live.record.ended_at is None:
                live.record.leave_worker()
                self._storage.update(live.record)

    async def _admit(self, model: ServedModel, spec: JobSpec) -> Data:
        try:
            return await model.pool.query(lambda id: AdmitMsg(id, spec))
        except ApiError as error:
            if error.status != 503:
                raise
        # A new worker takes longer to load than clients keep trying, so the job is validated when it starts.
        pinned = {"seed": spec.values.get("seed", secrets.randbelow(2**32))}
        asked = ("prompt", "quality", "width", "height", "num_frames", "fps")
        return {"pinned": pinned, "facts": pinned | {name: spec.values.get(name) for name in asked}, "unchecked": True}

    def _new_record(self, model: ServedModel, spec: JobSpec, key: Key | None) -> Record:
        id = f"{spec.task}_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"  # in order of age, for paging
        record = Record(id=id, model=model.name, owner=spec.owner, created_at=time.time())
        return replace(record, key=key.text, digest=key.digest) if key else record

    def _latest(self, record: Record) -> Record:
        return self.live[record.id].record if record.id in self.live else record

    def _start(self, record: Record, spec: JobSpec, has_begun: bool = False) -> None:
        live = self.live[record.id] = LiveJob(record, JobCheckpoints(self._checkpoints, record.id, has_begun))
        if model := next((model for model in self._models if record.model in model.spec.stored_names), None):
            model.pool.acquire_slot(record.owner, force=True)
            live.task = asyncio.create_task(self._run_stored(model, live, spec))
            model.additions.hold_until(live.task, spec.additions)
            live.task.add_done_callback(lambda _: model.pool.release_slot(record.owner))
            self.uploads.hold_until(live.task, spec.values)
        else:
            live.task = asyncio.create_task(self._fail_without_model(live))

    async def _fail_without_model(self, live: LiveJob) -> None:
        """Fail a job whose model is not served. With --models it first waits, as an edit of the file may be undone."""
        record, served = live.record, ", ".join(model.name for model in self._models)
        if self._models[0].options.models:
            hours = self._storage.lifetime / 3600
            live.warning = f"its model, {record.model}, is not served; it fails unless that is back in {hours:g} hours"
            log.warning("%s waits, as %s", record.id, live.warning)
            await asyncio.sleep(self._storage.lifetime)
            live.warning = None
        message = f"the job was for {record.model}, and the server now runs {served}; send it again"
        await self._fail(live, ApiError(500, "model_changed", message))

    async def _run_stored(self, model: ServedModel, live: LiveJob, spec: JobSpec) -> None:
        logged_model.set(model.label)
        try:
            with model.metrics.job(spec.task):
                outcome = await despite_shortages(live.record.id, lambda: self._retry_stored(model, live, spec))
                await self._save(replace(live.record, outcome=outcome, ended_at=time.time()))
        except Exception as error:
            await self._fail(live, error)
        else:
            self._forget(live)

    async def _fail(self, live: LiveJob, error: Exception) -> None:
        failed = replace(live.record, error=explain(error).body(), ended_at=time.time())
        log.warning("%s failed: %s", failed.id, error)
        live.checkpoints.remove()
        await self._checkpoints.flush()
        live.record, live.preview = failed, None
        await self._save(failed)
        self._forget(live)

    def _forget(self, live: LiveJob) -> None:
        del self.live[live.record.id]
        live.checkpoints.remove()

    async def _save(self, record: Record) -> None:
        await until_stored(record.id, lambda: self._storage.save(record))

    async def _retry_awaited(self, model: ServedModel, spec: JobSpec, listener: Emit | None) -> Outcome:
        if spec.previews:  # pin the seed, so that a retry matches the previews
            spec = replace(spec, values={"seed": secrets.randbelow(2**32)} | spec.values)
        forwarder, suspicion, last = EventForwarder(listener) if listener else None, Suspicion(), None
        while not suspicion.is_at_fault:
            try:
                return await self._run_attempt(model, Attempt(spec, forwarder, suspicion=suspicion, last_death=last))
            except WorkerDiedError as death:
                if not model.pool.can_retry or (forwarder and forwarder.sent_chunks):
                    raise
                last = death
        raise _too_many_deaths(suspicion.deaths)

    async def _retry_stored(self, model: ServedModel, live: LiveJob, spec: JobSpec) -> Outcome:
        record = live.record
        save, last = functools.partial(self._storage.update, record), None
        while not record.is_at_fault:
            spec, saved = live.checkpoints.next_attempt(spec)
            attempt = Attempt(
                spec, live.on_event, stored=True, suspicion=record, last_death=last, on_change=save, checkpoints=saved
            )
            try:
                return await self._run_attempt(model, attempt, live.checkpoints.explain)
            except WorkerDiedError as death:
                live.progress, live.preview, live.previews = None, None, 0
                last = death
            except ApiError:  # its uploaded LoRA is a file in the state folder
                if not (spec.additions and await waited_for_folder(record.id, self._storage.confirm)):
                    raise
        raise _too_many_deaths(record.deaths)

    async def _run_attempt(
        self, model: ServedModel, attempt: Attempt, amend: Callable[[Outcome], Outcome] = lambda outcome: outcome
    ) -> Outcome:
        outcome = amend(await model.pool.run(attempt))
        model.metrics.observe(outcome.report)
        return outcome

    def _read_outputs(self, record: Record) -> Record:
        assert record.outcome
        try:
            outputs = [
                replace(output, data=self._store.file(record.id, index, output.format).read_bytes())
                for index, output in enumerate(record.outcome.outputs)
            ]
        except FileNotFoundError:
            raise not_found("output", record.id) from None
        return replace(record, outcome=replace(record.outcome, outputs=outputs))


def _too_many_deaths(deaths: int) -> ApiError:
    return ApiError(500, "worker_died", f"the worker died {deaths} times while running this job; try a smaller request")
