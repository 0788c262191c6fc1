"""The job store's formats: the migration from the first, and the models and owners of the second."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from impasto.errors import ImpastoError
from impasto.server.jobs.record import JobFilter, Record
from impasto.server.jobs.store import JobStore
from impasto.server.protocol import JobSpec, Outcome, Output

FIRST = Path(__file__).parents[2] / "promises/stored/jobs-v1"
# Opens a copy of the sample for each SQL statement of a start, and is killed as that statement begins.
KILLS = """
import itertools, os, shutil, signal, sqlite3, sys
from pathlib import Path
from impasto.server.jobs.store import JobStore

def connect(*arguments, real=sqlite3.connect, **options):
    db, count = real(*arguments, **options), itertools.count()
    db.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the disk, as a large store's do
    db.set_trace_callback(lambda _: next(count) == fatal and os.kill(os.getpid(), signal.SIGKILL))
    return db

sqlite3.connect = connect
for fatal in itertools.count():
    folder = shutil.copytree(sys.argv[1], Path(sys.argv[2], str(fatal)))
    if not os.fork():
        JobStore(folder)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def contents(folder):
    """Return the format's version, and all that the first format holds."""
    queries = (
        "SELECT number, id, listed, key, ended_at, bytes, record FROM jobs ORDER BY number",
        "SELECT * FROM orders",
        "SELECT * FROM sqlite_sequence",
    )
    outputs = {path.relative_to(folder): path.read_bytes() for path in folder.glob("job-outputs/*/*")}
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], [*(list(db.execute(q)) for q in queries), outputs]


def add(store, number, task="video", model="m", owner="", key=None):
    record = Record(id=f"{task}_{number:032x}", model=model, owner=owner, created_at=1, listed=True, key=key)
    store.add(record, JobSpec(task, {}))
    return record


def test_a_kill_at_any_statement_of_the_migration_loses_nothing(tmp_path):
    _, before = contents(shutil.copytree(FIRST, tmp_path / "before"))
    assert all(before)
    subprocess.run([sys.executable, "-c", KILLS, FIRST, tmp_path / "killed"], check=True)
    versions = set()
    for folder in (tmp_path / "killed").iterdir():
        version, found = contents(shutil.copytree(folder, tmp_path / folder.name))  # reading would tidy the log
        assert found == before
        versions.add(version)
        JobStore(folder).close()
        assert contents(folder) == (2, before)
    assert versions == {1, 2}


def test_migrated_jobs_have_their_model_and_no_owner(tmp_path):
    with closing(JobStore(shutil.copytree(FIRST, tmp_path / "state"))) as store:
        completed, unfinished = store.page(None, 9, True, JobFilter("video", ["clips"], ""))
        assert store.with_key("first") == completed and store.with_key("first", "design") is None
        assert [record for record, _ in store.unfinished()] == [unfinished]
        store.delete(unfinished.id)
    assert contents(tmp_path / "state")[1][1] == []  # a job's spec still goes with its row


def test_a_damaged_record_stops_the_migration_and_changes_nothing(tmp_path):
    folder = shutil.copytree(FIRST, tmp_path / "state")
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as db, db:
        db.execute("UPDATE jobs SET record = x'c1' WHERE ended_at NOT NULL")
    before = contents(folder)
    with pytest.raises(ImpastoError, match="--recover-jobs"):
        JobStore(folder)
    assert contents(folder) == before


def test_pages_are_filtered_and_a_key_is_its_owners(tmp_path):
    with closing(JobStore(tmp_path)) as store:
        jobs = [
            add(store, 0, owner="design", key="k"),
            add(store, 1, owner="ops", key="k"),
            add(store, 2, task="image", owner="design"),
            add(store, 3, model="other", owner="design"),
            add(store, 4),
        ]

        def numbers(*only, after=None):
            return [jobs.index(job) for job in store.page(after, 9, True, JobFilter(*only))]

        assert (numbers("video"), numbers("image"), numbers("video", None, "")) == ([0, 1, 3, 4], [2], [4])
        assert (numbers("video", ["m"], "design"), numbers("video", ["m", "other"], "design")) == ([0], [0, 3])
        assert numbers("video", None, "design", after=jobs[0].id) == [3]
        assert [store.with_key("k", owner) for owner in ("design", "ops", "")] == [jobs[0], jobs[1], None]


@pytest.mark.parametrize("has_named_keys", [True, False])
def test_recovery_gives_no_job_to_another_key(tmp_path, has_named_keys):
    (file,) = FIRST.rglob("*.mp4")
    outcome = Outcome([Output("mp4", file.read_bytes(), {"seed": seed}) for seed in (1, 2)], {})
    with closing(JobStore(tmp_path)) as store:
        jobs = [add(store, number, owner=owner, key="k") for number, owner in enumerate(("design", "ops", "web-app"))]
        for job in jobs:
            store.save(replace(job, ended_at=2, outcome=outcome))
    (tmp_path / "jobs.sqlite").unlink()
    (tmp_path / "job-outputs" / jobs[1].id / "1.mp4").unlink()
    (tmp_path / "job-outputs" / jobs[2].id / "record.msgpack").write_bytes(b"damaged")
    with closing(JobStore(tmp_path, True, has_named_keys)) as store:
        found = store.page(None, 9, True, JobFilter("video"))
    assert [(job.owner, job.model, job.key, len(job.outcome.outputs)) for job in found] == [
        ("design", "m", "k", 2),
        ("ops", "m", "k", 1),
        *([] if has_named_keys else [("", "unknown", None, 2)]),
    ]
    assert (tmp_path / "job-outputs" / jobs[2].id / "0.mp4").exists()
