"""The job store: records in SQLite, and outputs in files beside it."""

import asyncio
import copy
import fcntl
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import msgspec
from msgspec.structs import replace

from impasto.errors import ImpastoError, OutputError
from impasto.server.errors import cannot_write
from impasto.server.logs import log
from impasto.server.pool.suspicion import Suspicion
from impasto.server.protocol import Data, JobSpec, Outcome
from impasto.utils.files import reason

VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    listed INTEGER NOT NULL,
    key TEXT UNIQUE,
    ended_at REAL,
    bytes INTEGER NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX by_age ON jobs (ended_at, bytes);
CREATE TABLE orders (id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE, body BLOB NOT NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_SETTINGS = (
    "auto_vacuum = FULL",
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    "wal_autocheckpoint = 64",
    "journal_size_limit = 1048576",
)
_ID = re.compile(r"[a-z]+_[0-9a-f]{32}")
T = TypeVar("T")
Args = TypeVarTuple("Args")
_RETRY_DELAY = 60  # seconds, after a failure to delete old jobs


class Record(Suspicion, kw_only=True):
    """The stored state of one job. Its encoded field names are part of the database schema."""

    id: str
    model: str
    created_at: float
    listed: bool = False  # true for an asynchronous job, false for the kept reply to a synchronous request
    key: str | None = None  # the Idempotency-Key, and the digest of the request that came with it
    digest: str | None = None
    facts: Data = msgspec.field(default_factory=dict)  # the prompt, and what admission knew of the outputs
    ended_at: float | None = None
    outcome: Outcome | None = None  # stored without its bytes, which are in files
    error: Data | None = None


class JobStore:
    """The database and the output files in a state folder. Calls block, and must come from one thread at a time."""

    def __init__(self, folder: Path) -> None:
        self.scratch = folder / "job-scratch"
        self._outputs = folder / "job-outputs"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = _lock(folder)
            self._db = _connect(folder / "jobs.sqlite")
            self._outputs.mkdir(mode=0o700, exist_ok=True)
            self.scratch.mkdir(mode=0o700, exist_ok=True)
            for entry in self.scratch.glob("*"):
                shutil.rmtree(entry, ignore_errors=True)
            self._check_integrity()
            self._remove_orphans()
            # A running total, because `expire` runs after every job and a sum would read every row.
            (self._bytes,) = self._db.execute("SELECT total(bytes) FROM jobs").fetchone()
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            raise ImpastoError(f"cannot keep jobs in {folder} ({reason(error)}); give another --state-dir") from error

    def close(self) -> None:
        self._db.close()
        os.close(self._lock)

    def add(self, record: Record, spec: JobSpec) -> None:
        with self._transaction():
            self._put(record, 0)
            self._db.execute("INSERT INTO orders VALUES (?, ?)", (record.id, msgspec.msgpack.encode(spec)))

    def update(self, record: Record) -> None:
        """Update an unfinished job, if it is still there and the disk has room."""
        with suppress(OutputError, sqlite3.Error), self._unsynced(), self._transaction():
            change = "UPDATE jobs SET record = ? WHERE id = ? AND ended_at IS NULL"
            self._db.execute(change, (msgspec.msgpack.encode(record), record.id))

    def save(self, record: Record) -> None:
        """Write an ended job's files and then its row, so that a row never promises what is not there."""
        try:
            with self._transaction():
                size = self._write(record.id, record.outcome) if record.outcome else 0
                if record.outcome:
                    outputs = [replace(output, data=b"", thumbnail=b"") for output in record.outcome.outputs]
                    record = replace(record, outcome=replace(record.outcome, outputs=outputs))
                self._put(record, size)
                self._db.execute("DELETE FROM orders WHERE id = ?", (record.id,))
        except OutputError:
            shutil.rmtree(self._outputs / record.id, ignore_errors=True)
            raise
        self._bytes += size

    def get(self, id: str) -> Record | None:
        return next(iter(self._select("WHERE id = ?", id)), None)

    def with_key(self, key: str) -> Record | None:
        return next(iter(self._select("WHERE key = ?", key)), None)

    def unfinished(self) -> list[tuple[Record, JobSpec]]:
        rows = self._db.execute("SELECT record, body FROM jobs JOIN orders USING (id) ORDER BY number")
        return [(_decode(record), msgspec.msgpack.decode(spec, type=JobSpec)) for record, spec in rows]

    def page(self, after: str | None, count: int, ascending: bool) -> list[Record] | None:
        """Return a page of listed jobs, or None if `after` is no id. Ids sort by age, so `after` may be deleted."""
        if after is not None and not _ID.fullmatch(after):
            return None
        row = self._db.execute("SELECT number FROM jobs WHERE id = ?", (after,)).fetchone()
        column, start = ("number", row[0]) if row else ("id", after) if after else ("number", 0 if ascending else 2**62)
        beyond = "> ? ORDER BY number" if ascending else "< ? ORDER BY number DESC"
        return self._select(f"WHERE listed AND {column} {beyond} LIMIT ?", start, count)

    def file(self, id: str, index: int, format: str) -> Path:
        return self._outputs / id / f"{index}.{format}"

    def delete(self, *ids: str) -> None:
        for id in ids:  # first, since on a full disk even deleting a row needs room
            shutil.rmtree(self._outputs / id, ignore_errors=True)
        with self._transaction():
            rows = [row for id in ids for row in self._db.execute("SELECT bytes FROM jobs WHERE id = ?", (id,))]
            self._db.executemany("DELETE FROM jobs WHERE id = ?", [(id,) for id in ids])
        self._bytes -= sum(size for (size,) in rows)

    def expire(self, seconds: float, max_bytes: float) -> float | None:
        """Delete the oldest jobs past either limit, but never the newest for its size. Return when the next is due."""
        total = self._bytes
        rows = self._db.execute("SELECT id, ended_at, bytes FROM jobs WHERE ended_at NOT NULL ORDER BY ended_at")
        expired, due = [], None
        for id, ended_at, size in rows:
            if ended_at + seconds > time.time() and (total <= max_bytes or total == size):
                due = ended_at + seconds
                break
            expired.append(id)
            total -= size
        rows.close()
        if expired:
            self.delete(*expired)
        return due

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except (OSError, sqlite3.Error) as error:
            raise cannot_write(error) from error

    @contextmanager
    def _unsynced(self) -> Iterator[None]:
        """Skip the fsync, for a change that must outlive the process but may be lost in a power cut."""
        self._db.execute("PRAGMA synchronous = NORMAL")
        try:
            yield
        finally:
            self._db.execute("PRAGMA synchronous = FULL")

    def _put(self, record: Record, size: int) -> None:
        self._db.execute(
            "INSERT INTO jobs (id, listed, key, ended_at, bytes, record) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) "
            "DO UPDATE SET ended_at = excluded.ended_at, bytes = excluded.bytes, record = excluded.record",
            (record.id, record.listed, record.key, record.ended_at, size, msgspec.msgpack.encode(record)),
        )

    def _select(self, clause: str, *values: object) -> list[Record]:
        return [_decode(record) for (record,) in self._db.execute(f"SELECT record FROM jobs {clause}", values)]

    def _write(self, id: str, outcome: Outcome) -> int:
        self._outputs.mkdir(mode=0o700, exist_ok=True)  # someone may have deleted it to free the disk
        (self._outputs / id).mkdir(exist_ok=True)
        size = 0
        for index, output in enumerate(outcome.outputs):
            for format, data in ((output.format, output.data), ("thumbnail", output.thumbnail)):
                if data:
                    size += self.file(id, index, format).write_bytes(data)
                    _sync(self.file(id, index, format))
        _sync(self._outputs / id)
        _sync(self._outputs)
        return size

    def _check_integrity(self) -> None:
        """Detect damage at start-up, before serving and before deciding which files are orphans."""
        if self._db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("jobs.sqlite is damaged")
        self.unfinished()

    def _remove_orphans(self) -> None:
        kept = {id for (id,) in self._db.execute("SELECT id FROM jobs WHERE bytes")}
        for entry in self._outputs.iterdir():
            if entry.name not in kept and _ID.fullmatch(entry.name):
                shutil.rmtree(entry, ignore_errors=True)


class AsyncJobStore:
    """Runs a `JobStore` on a thread of its own for the event loop, and expires old jobs."""

    def __init__(self, store: JobStore, hours: float, gigabytes: float) -> None:
        self.store = store
        self.lifetime = hours * 3600
        self._max_bytes = gigabytes * 2**30
        self._thread = ThreadPoolExecutor(1, "impasto-store")
        self._grown = asyncio.Event()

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

    async def expire_forever(self) -> None:
        while True:
            self._grown.clear()
            try:
                due = await self.call(self.store.expire, self.lifetime, self._max_bytes)
            except OutputError as error:
                log.error("Old jobs were not deleted: %s", error)
                due = time.time() + _RETRY_DELAY
            timer = asyncio.get_running_loop().call_later(due - time.time(), self._grown.set) if due else None
            await self._grown.wait()
            if timer:
                timer.cancel()

    def close(self) -> None:
        self._thread.shutdown()
        self.store.close()


_decode = msgspec.msgpack.Decoder(Record).decode


def _lock(folder: Path) -> int:
    lock = os.open(folder / "jobs.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise ImpastoError(f"another server is using {folder}; stop it, or give another --state-dir") from None
    return lock


def _connect(path: Path) -> sqlite3.Connection:
    path.touch(mode=0o600)  # it holds prompts and images
    db = sqlite3.connect(path, check_same_thread=False)
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        db.close()
        found = f"{path} has schema version {version}, and this Impasto reads {VERSION}"
        raise ImpastoError(f"{found}; upgrade, or give another --state-dir")
    for setting in _SETTINGS:
        db.execute(f"PRAGMA {setting}")
    if version == 0:
        db.executescript(_SCHEMA)
    return db


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
