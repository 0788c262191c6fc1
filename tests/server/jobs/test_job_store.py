"""The job store, in the states that a server cannot be put in from outside."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from impasto.server.errors import StorageError
from impasto.server.jobs import outputs
from impasto.server.jobs.store import JobStore, Record
from impasto.server.protocol import JobSpec, Outcome, Output

JOB = Record(id=f"video_{'1' * 32}", model="m", created_at=1, listed=True)
DONE = replace(JOB, ended_at=2, outcome=Outcome([Output("mp4", b"clip", {})], {}))


@pytest.fixture
def store(tmp_path):
    with closing(JobStore(tmp_path)) as store:
        store.add(JOB, JobSpec("video", {}))
        yield store


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_no_space_for_an_output(store, tmp_path):
    (folder := tmp_path / "job-outputs" / f"{JOB.id}.tmp").mkdir()
    (folder / "0.mp4").symlink_to("/dev/full")
    with pytest.raises(StorageError, match="No space left"):
        store.save(DONE)
    assert len(store.unfinished()) == 1 and not list(folder.parent.iterdir())
    store.save(DONE)
    assert store.file(JOB.id, 0, "mp4").read_bytes() == b"clip" and not store.unfinished()


def test_no_space_for_a_row(store):
    store._db.execute("PRAGMA max_page_count = 1")  # which SQLite raises to the present size
    with pytest.raises(StorageError, match="disk is full"):
        store.save(done := replace(DONE, facts={"prompt": "x" * 100_000}))
    store.check()
    assert len(store.unfinished()) == 1
    store._db.execute("PRAGMA max_page_count = 1000")
    store.save(done)
    assert store.get(JOB.id).facts == done.facts and not store.unfinished()


def test_a_deletion_reaches_the_disk_before_its_row_goes(store, tmp_path, monkeypatch):
    store.save(DONE)
    syncs = []
    monkeypatch.setattr(outputs, "sync", lambda path: syncs.append(((path / JOB.id).exists(), store.get(JOB.id).id)))
    store.delete(JOB.id)
    assert syncs == [(False, JOB.id)] and store.get(JOB.id) is None


def test_a_check_that_is_interrupted_is_made_again(store, tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as db:  # as a backup tool may
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    store._db.set_progress_handler(lambda: 1, 1)
    with pytest.raises(StorageError):
        store.check()
    store._db.set_progress_handler(None, 1)
    store.check()
    assert store.fault is None


@pytest.mark.parametrize(
    ("jobs", "limit", "kept"),
    [
        ("a1 b1 a4 a4 a4", 10, "b1 a4 a4"),
        ("b1 b1 a4 a4 a4 b1", 8, "b1 b1 a4 b1"),
        ("a3 a3 a3 b3 b3 b3", 12, "a3 a3 b3 b3"),
        ("a1 a1 b9", 10, "a1 b9"),
        ("c0 a1 b9 b0", 5, "c0 b9 b0"),
        ("a0 a2 a2 a2", 4, "a2 a2"),
    ],
)
def test_the_owner_that_stores_the_most_loses_its_oldest_jobs_but_the_newest_stays(tmp_path, jobs, limit, kept):
    """Each word is a job's owner and its size in units of 100 kB, oldest first. A job of no size has failed."""
    words, now = {f"video_{number:032}": word for number, word in enumerate(jobs.split())}, time.time()
    with closing(JobStore(tmp_path)) as store:
        for number, (id, (owner, size)) in enumerate(words.items()):
            outcome = Outcome([Output("mp4", bytes(int(size) * 100_000), {})], {}) if int(size) else None
            store.save(Record(id=id, model="m", owner=owner, created_at=1, ended_at=now + number, outcome=outcome))
        store.expire(3600, (limit + 0.5) * 100_000)
        assert [word for id, word in words.items() if store.get(id)] == kept.split()
