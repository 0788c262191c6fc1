"""The tables of jobs.sqlite, as the steps that lead from each format version to the next. A new database takes all."""

import sqlite3

import msgspec

from impasto.server.jobs.record import Record


def _to_version_1(db: sqlite3.Connection) -> None:
    db.execute(
        """CREATE TABLE jobs (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            listed INTEGER NOT NULL,
            key TEXT UNIQUE,
            ended_at REAL,
            bytes INTEGER NOT NULL,
            record BLOB NOT NULL
        )"""
    )
    db.execute("CREATE INDEX by_age ON jobs (ended_at, bytes)")
    db.execute("CREATE TABLE orders (id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE, body BLOB NOT NULL)")


def _to_version_2(db: sqlite3.Connection) -> None:
    """Keep jobs by task, model and owner, and add the webhooks' outbox. SQLite changes a constraint only by a copy."""
    db.execute(
        """CREATE TABLE new_jobs (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            task TEXT NOT NULL,
            model TEXT NOT NULL,
            owner TEXT NOT NULL,
            listed INTEGER NOT NULL,
            key TEXT,
            ended_at REAL,
            bytes INTEGER NOT NULL,
            record BLOB NOT NULL,
            UNIQUE (owner, key)
        )"""
    )
    db.execute("INSERT INTO sqlite_sequence SELECT 'new_jobs', seq FROM sqlite_sequence WHERE name = 'jobs'")
    for number, id, *others, encoded in db.execute("SELECT number, id, listed, key, ended_at, bytes, record FROM jobs"):
        record = msgspec.msgpack.decode(encoded, type=Record)
        row = (number, id, record.task, record.model, *others, encoded)
        db.execute("INSERT INTO new_jobs VALUES (?, ?, ?, ?, '', ?, ?, ?, ?, ?)", row)
    db.execute("DROP TABLE jobs")
    db.execute("ALTER TABLE new_jobs RENAME TO jobs")
    db.execute("CREATE INDEX by_age ON jobs (ended_at, bytes)")
    db.execute("CREATE INDEX by_owner_and_age ON jobs (owner, ended_at, bytes)")
    db.execute("CREATE INDEX by_task ON jobs (task) WHERE listed")
    db.execute("CREATE INDEX by_owner ON jobs (owner, task) WHERE listed")
    # `job` is no foreign key, since a delivery outlives its job.
    db.execute(
        """CREATE TABLE outbox (
            job TEXT PRIMARY KEY,
            receiver TEXT NOT NULL,
            due_at REAL NOT NULL,
            delivery BLOB NOT NULL
        )"""
    )
    db.execute("CREATE INDEX by_receiver ON outbox (receiver, due_at)")


_STEPS = (_to_version_1, _to_version_2)
VERSION = len(_STEPS)


def migrate(db: sqlite3.Connection, version: int) -> None:
    """Bring a database from `version` to the current one in one transaction, so that a kill leaves one or the other."""
    db.execute("PRAGMA foreign_keys = OFF")  # or dropping a copied table would delete the unfinished jobs' specs
    with db:
        db.execute("BEGIN IMMEDIATE")
        for step in _STEPS[version:]:
            step(db)
        db.execute(f"PRAGMA user_version = {VERSION}")
    db.execute("PRAGMA foreign_keys = ON")
