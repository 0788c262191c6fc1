"""The job store: records in SQLite, and outputs in files beside it."""

import asyncio
import copy
import itertools
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import msgspec

from impasto.errors import ImpastoError
from impasto.server.errors import StorageError, cannot_write, storage_failed
from impasto.server.jobs import recovery
from impasto.server.jobs.deliveries import Delivery, Outbox
from impasto.server.jobs.folder import StateFolder
from impasto.server.jobs.outputs import OutputFolder
from impasto.server.jobs.record import ID, JobFilter, without_bytes
from impasto.server.jobs.record import Record as Record
from impasto.server.jobs.schema import VERSION, migrate
from impasto.server.logs import log
from impasto.server.protocol import JobSpec
from impasto.utils.files import reason

_SETTINGS = (
    "auto_vacuum = FULL",
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    "wal_autocheckpoint = 64",
    "journal_size_limit = 1048576",
)
T = TypeVar("T")
Args = TypeVarTuple("Args")
_RETRY_DELAY = 60  # seconds, after a failure to delete old jobs
_CHECK_INTERVAL = 5  # seconds between looks at the state folder, when nothing else uses it
_CHECK_WAIT = 1  # seconds for which a request waits for a look, before it takes the last one's result
_HEALTH_WAIT = 0.2  # the same for /health, whose callers often give up after a second
_HUNG_AFTER = 60  # seconds without an answer, after which the disk counts as failed


class JobStore:
    """The database and the output files in a state folder. Calls block, and must come from one thread at a time."""

    def __init__(self, folder: Path, recover: bool = False, has_named_keys: bool = False) -> None:
        """With `recover`, a lost or damaged database is rebuilt from the outputs. Without, it is refused."""
        self.fault: str | None = None  # what the last check found wrong
        self._file = folder / "jobs.sqlite"
        self._voices = folder / "voices.sqlite"
        # The database file's size and time when it was last found right, and when it was last found wrong.
        self._verified: tuple[int, int] | None = None
        self._refuted: tuple[int, int] | None = None
        try:
            with ExitStack() as stack:
                self._folder = stack.enter_context(closing(StateFolder(folder)))
                self._outputs = OutputFolder(folder / "job-outputs")
                self._db = stack.enter_context(closing(self._open(recover)))
                self.outbox = Outbox(self._db)
                self._take_in_outputs(recover, has_named_keys)
                self._outputs.sweep()
                shutil.rmtree(folder / "job-scratch", ignore_errors=True)  # an earlier Impasto's temporary files
                for path in (self._file, folder / "jobs.sqlite-wal"):
                    self._folder.watch(path)
                # A running total, because `expire` runs after every job and a sum would read every row.
                self._bytes = self._total_bytes()
                self._note_own_change()
                self.close = stack.pop_all().close
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            remedy = recovery.REMEDY if _is_damage(error) else "give another --state-dir"
            raise ImpastoError(f"cannot keep jobs in {folder} ({reason(error)}); {remedy}") from error

    def check(self) -> None:
        """Raise unless what is written now would be found by the next server. Log each change of that."""
        with suppress(OSError):
            if self._voices.stat().st_size:  # it is made at the first upload
                self._folder.watch(self._voices)
        if (fault := self._folder.fault() or self._outputs.fault() or self._database_fault()) != self.fault:
            if fault:
                log.error("Taking no jobs, as %s. Put %s back as it was, or restart", fault, self._folder.path)
            else:
                log.warning("The state folder works again")
        self.fault = fault
        if fault:
            raise storage_failed(fault)

    def add(self, record: Record, spec: JobSpec) -> None:
        with self._transaction():
            self._put(record, 0)
            self._db.execute("INSERT INTO orders VALUES (?, ?)", (record.id, msgspec.msgpack.encode(spec)))

    def update(self, record: Record) -> None:
        """Update an unfinished job, if it is still there and the disk has room."""
        with suppress(StorageError, sqlite3.Error), self._unsynced(), self._transaction():
            change = "UPDATE jobs SET record = ? WHERE id = ? AND ended_at IS NULL"
            self._db.execute(change, (msgspec.msgpack.encode(record), record.id))

    def save(self, record: Record) -> None:
        """Write an ended job's files and then its row, so that a row never promises what is not there."""
        try:
            with self._transaction():
                if record.listed and not self._db.execute("SELECT 1 FROM orders WHERE id = ?", (record.id,)).fetchone():
                    return  # it has been deleted
                size = self._outputs.write(record) if record.outcome else 0
                self._end(record, size)
        except StorageError:
            if not record.listed:  # its client gets the error, while a stored job is saved again
                with suppress(OSError):
                    self._outputs.remove(record.id)
            raise
        self._bytes += size

    def update_delivery(self, delivery: Delivery) -> None:
        """Store the result of an attempt to send a webhook, also in its job's record if that is still kept."""
        with self._transaction():
            self.outbox.put(delivery)
            if record := self.get(delivery.job):
                record.webhook = delivery.webhook
                self._db.execute("UPDATE jobs SET record = ? WHERE id = ?", (msgspec.msgpack.encode(record), record.id))

    def get(self, id: str) -> Record | None:
        return next(iter(self._select("WHERE id = ?", id)), None)

    def with_key(self, key: str, owner: str = "") -> Record | None:
        self.check()
        return next(iter(self._select("WHERE owner = ? AND key = ?", owner, key)), None)

    def unfinished(self) -> list[tuple[Record, JobSpec]]:
        return _unfinished(self._db)

    def page(self, after: str | None, count: int, ascending: bool, only: JobFilter) -> list[Record] | None:
        """Return a page of listed jobs, or None if `after` is no id. Ids sort by age, so `after` may be deleted."""
        if after is not None and not ID.fullmatch(after):
            return None
        row = self._db.execute("SELECT number FROM jobs WHERE id = ?", (after,)).fetchone()
        column, start = ("number", row[0]) if row else ("id", after) if after else ("number", 0 if ascending else 2**62)
        beyond = "> ? ORDER BY number" if ascending else "< ? ORDER BY number DESC"
        allowed = {"task": [only.task], "model": only.models, "owner": None if only.owner is None else [only.owner]}
        wanted = {name: values for name, values in allowed.items() if values is not None}
        matches = "".join(f" AND {name} IN ({', '.join('?' * len(values))})" for name, values in wanted.items())
        clause = f"WHERE listed{matches} AND {column} {beyond} LIMIT ?"
        return self._select(clause, *itertools.chain(*wanted.values()), start, count)

    def file(self, id: str, index: int, format: str) -> Path:
        return self._outputs.file(id, index, format)

    def delete(self, *ids: str) -> None:
        with self._transaction():
            self._outputs.remove(*ids)  # first, since on a full disk even deleting a row needs room
            rows = [row for id in ids for row in self._db.execute("SELECT bytes FROM jobs WHERE id = ?", (id,))]
            self._db.executemany("DELETE FROM jobs WHERE id = ?", [(id,) for id in ids])
        self._bytes -= sum(size for (size,) in rows)

    def expire(self, seconds: float, max_bytes: float) -> float | None:
        """Delete the jobs that are past either limit. Return when the next is due for its age."""
        self._outputs.sweep()
        if aged := self._db.execute("SELECT id FROM jobs WHERE ended_at <= ?", (time.time() - seconds,)).fetchall():
            self.delete(*(id for (id,) in aged))
        if self._bytes > max_bytes and (surplus := self._surplus(self._bytes - max_bytes)):
            self.delete(*surplus)
        (oldest,) = self._db.execute("SELECT min(ended_at) FROM jobs").fetchone()
        return None if oldest is None else oldest + seconds

    def _surplus(self, excess: float) -> list[str]:
        """Choose jobs that free `excess` bytes: each time the oldest of the owner that stores the most.

        The newest job with outputs is spared, however large, as its client has yet to fetch them.
        """
        (newest,) = self._db.execute("SELECT max(ended_at) FROM jobs WHERE bytes").fetchone()
        stored = dict(self._db.execute("SELECT owner, sum(bytes) FROM jobs GROUP BY owner"))
        query = "SELECT id, bytes FROM jobs WHERE owner = ? AND ended_at < ? ORDER BY ended_at"
        chosen = []
        with ExitStack() as stack:
            oldest = {each: stack.enter_context(closing(self._db.execute(query, (each, newest)))) for each in stored}
            while excess > 0 and oldest:
                owner = max(oldest, key=stored.__getitem__)
                if stored[owner] and (row := oldest[owner].fetchone()):
                    id, size = row
                    chosen.append(id)
                    stored[owner] -= size
                    excess -= size
                else:
                    del oldest[owner]
        return chosen

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self.check()
        try:
            with self._db:
                yield
        except (OSError, sqlite3.Error) as error:
            if _is_damage(error):
                self._verified = None
            raise cannot_write(error) from error
        self._note_own_change()

    @contextmanager
    def _unsynced(self) -> Iterator[None]:
        """Skip the fsync, for a change that must outlive the process but may be lost in a power cut."""
        self._db.execute("PRAGMA synchronous = NORMAL")
        try:
            yield
        finally:
            self._db.execute("PRAGMA synchronous = FULL")

    def _put(self, record: Record, size: int) -> None:
        fixed = (record.id, record.task, record.model, record.owner, record.listed, record.key)
        self._db.execute(
            "INSERT INTO jobs (id, task, model, owner, listed, key, ended_at, bytes, record) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) "
            "DO UPDATE SET ended_at = excluded.ended_at, bytes = excluded.bytes, record = excluded.record",
            (*fixed, record.recovered_at or record.ended_at, size, msgspec.msgpack.encode(record)),
        )

    def _end(self, record: Record, size: int) -> None:
        self._put(without_bytes(record), size)
        self._db.execute("DELETE FROM orders WHERE id = ?", (record.id,))
        if record.webhook:
            self.outbox.put(Delivery.of(record))

    def _select(self, clause: str, *values: object) -> list[Record]:
        return [_decode(record) for (record,) in self._db.execute(f"SELECT record FROM jobs {clause}", values)]

    def _open(self, recover: bool) -> sqlite3.Connection:
        is_blank = not (self._file.exists() and self._file.stat().st_size)
        if is_blank and not recover and any(map(ID.fullmatch, self._outputs.names())):
            raise recovery.lost_database(self._folder.path, "is missing or empty")
        if not is_blank:
            try:
                return _connect(self._file)
            except (sqlite3.Error, msgspec.DecodeError) as error:
                if not (recover and _is_damage(error)):
                    raise
        if recover:
            recovery.set_aside(self._file)
        return _connect(self._file)

    def _take_in_outputs(self, recover: bool, has_named_keys: bool) -> None:
        """Give a row to each completed job that only its folder knows of, as after a crash or a restored backup."""
        sizes = dict(self._db.execute("SELECT id, bytes FROM jobs"))
        strays, is_empty, found = [name for name in self._outputs.names() if not sizes.get(name)], not sizes, {}
        for name in strays:
            # A job that has a row can run again, and files without a record may be only some of its outputs.
            from_media = is_empty or (recover and name not in sizes)
            if job := recovery.recovered(self._outputs, name, from_media, has_named_keys):
                found[name] = job
        # A kill can leave the files of one synchronous reply without a row. Anything more means that rows were lost.
        if is_empty and not recover and (len(found) > 1 or any(job.listed for job in found.values())):
            raise recovery.lost_database(self._folder.path, "has no jobs")
        with self._db:
            for job in found.values():
                if self._select("WHERE owner = ? AND key = ? AND id != ?", job.owner, job.key, job.id):
                    job.key = None
                self._end(job, self._outputs.size(job.id))
        if found:
            log.warning("Recovered %d completed jobs from their files", len(found))
        recovery.report_unknown(self._outputs, [name for name in strays if name not in found])

    def _note_own_change(self) -> None:
        self._verified = _stamp(self._file)
        self._last_number = self._highest_number()

    def _database_fault(self) -> str | None:
        """Check the database again if someone else has written to its file, as a copy over it does."""
        if (stamp := _stamp(self._file)) == self._verified:
            return None
        if stamp != self._refuted:
            try:
                self._db.execute("PRAGMA shrink_memory")  # or the pages in its cache would be checked
                _check_integrity(self._db)
                if (self._highest_number(), self._total_bytes()) == (self._last_number, self._bytes):
                    self._verified = stamp
                    return None
            except (sqlite3.Error, msgspec.DecodeError) as error:
                if not _is_damage(error):  # it may pass, so the next check looks again
                    return f"jobs.sqlite in the state folder cannot be read ({reason(error)})"
        self._refuted = stamp
        return "jobs.sqlite in the state folder has been overwritten or damaged"

    def _highest_number(self) -> int:
        return int(self._db.execute("SELECT total(seq) FROM sqlite_sequence").fetchone()[0])

    def _total_bytes(self) -> int:
        return int(self._db.execute("SELECT total(bytes) FROM jobs").fetchone()[0])


class AsyncJobStore:
    """Runs a `JobStore` on a thread of its own for the event loop, watches its folder, and expires old jobs."""

    def __init__(self, store: JobStore, hours: float, gigabytes: float) -> None:
        self.store = store
        self.lifetime = hours * 3600
        self._limits = self.lifetime, gigabytes * 2**30
        self._thread = ThreadPoolExecutor(1, "impasto-store")
        self.outbox_changed = asyncio.Event()
        self._grown = asyncio.Event()
        self._check: asyncio.Future[None] | None = None
        self._check_began = 0.0

    @property
    def fault(self) -> str | None:
        """What was wrong with the state folder at the last check."""
        is_hung = self._check and not self._check.done() and time.monotonic() - self._check_began > _HUNG_AFTER
        return "the state folder does not answer" if is_hung else self.store.fault

    async def check(self, wait: float = _HEALTH_WAIT) -> str | None:
        """Look at the state folder now, unless the store is busy for long, and return what is wrong with it."""
        if self._check is None or self._check.done():
            self._check, self._check_began = self.call(self.store.check), time.monotonic()
            self._check.add_done_callback(lambda done: done.cancelled() or done.exception())  # `fault` has it
        await asyncio.wait([self._check], timeout=wait)
        return self.fault

    async def confirm(self) -> None:
        """Look at the state folder, and refuse the request if it has failed."""
        if fault := await self.check(_CHECK_WAIT):
            raise storage_failed(fault)

    async def require(self) -> None:
        """Like `confirm`, but trust a folder that worked at the last look, so as not to wait behind other writes."""
        if self.fault:
            await self.confirm()

    def call(self, method: Callable[[*Args], T], *arguments: *Args) -> asyncio.Future[T]:
        """Run one of the store's methods. Calls run in the order in which they are made."""
        return asyncio.wrap_future(self._thread.submit(method, *arguments))

    def update(self, record: Record) -> None:
        """Queue an update of an unfinished job, without waiting for it."""
        self._thread.submit(self.store.update, copy.copy(record))

    async def save(self, record: Record) -> None:
        try:
            await self.call(self.store.save, record)
        finally:
            self._grown.set()
            if record.webhook:
                self.outbox_changed.set()

    async def expire_forever(self) -> None:
        """Delete jobs as they expire, and keep `fault` up to date."""
        while True:
            self._grown.clear()
            delay: float = _CHECK_INTERVAL
            try:
                if not await self.check(_CHECK_WAIT) and (due := await self.call(self.store.expire, *self._limits)):
                    delay = min(delay, due - time.time())
            except (StorageError, sqlite3.Error) as error:
                log.error("Old jobs were not deleted: %s", error)
                delay = _RETRY_DELAY
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._grown.wait()

    def close(self) -> None:
        self._thread.shutdown()
        self.store.close()


_decode = msgspec.msgpack.Decoder(Record).decode


def _connect(path: Path) -> sqlite3.Connection:
    path.touch(mode=0o600)  # it holds prompts and images
    with ExitStack() as stack:
        # A cached statement would keep a copy of its last values, which may be a job's files.
        db = stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False, cached_statements=0)))
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            found = f"{path} has schema version {version}, and this Impasto reads {VERSION}"
            raise ImpastoError(f"{found}; upgrade, or give another --state-dir")
        for setting in _SETTINGS:
            db.execute(f"PRAGMA {setting}")
        if version:
            _check_integrity(db)  # first, as a migration would write over what can still be saved
        if version < VERSION:
            migrate(db, version)
            if version:
                log.info("Migrated %s from format %d to %d", path, version, VERSION)
        stack.pop_all()
    return db


def _check_integrity(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("jobs.sqlite is damaged")
    _unfinished(db)


def _unfinished(db: sqlite3.Connection) -> list[tuple[Record, JobSpec]]:
    rows = db.execute("SELECT record, body FROM jobs JOIN orders USING (id) ORDER BY number")
    return [(_decode(record), msgspec.msgpack.decode(spec, type=JobSpec)) for record, spec in rows]


def _is_damage(error: Exception) -> bool:
    """Tell a database with bad content from one that cannot be reached, for which sqlite3 raises a subclass."""
    return type(error) is sqlite3.DatabaseError or isinstance(error, msgspec.DecodeError)


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns
