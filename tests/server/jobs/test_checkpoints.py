"""The files that hold checkpoints: what is read back after damage, the bounds, and when they are deleted."""

import asyncio
import shutil
import threading
from collections import namedtuple

import pytest

from impasto.server.jobs.checkpoints import CheckpointStore, JobCheckpoints
from impasto.server.pool.submitter import Submitter
from impasto.server.protocol import CheckpointEvent, JobSpec, ProgressEvent, SubmitMsg

from echo_server import create, running, worker_of
from serving import finished, wait_for

JOB, OTHER = f"video_{'1' * 32}", f"image_{'2' * 32}"
ENTRIES = [bytes([number]) * 1000 for number in range(5)]


def opened(folder, gigabytes=1):
    store = CheckpointStore(folder, gigabytes)
    store.keep_only({JOB, OTHER})
    return store


def write(store, entries, start=0, id=JOB, output=0):
    store.begin(id)
    for index, data in enumerate(entries, start):
        store.write(id, CheckpointEvent(output, index, data))


def read(store, id=JOB, output=0):
    async def gather():
        return [data async for number, data in store.read(id) if number == output]

    return asyncio.run(gather())


@pytest.mark.parametrize(
    ("damage", "whole"),
    [
        (lambda data: data, 4),
        (lambda data: data[:-1], 3),
        (lambda data: data[:-1005], 3),
        (lambda data: data[:1500] + b"x" + data[1501:], 1),
        (lambda data: data[:1012] + b"\xff" * 8 + data[1020:], 1),
        (lambda data: data + bytes(4096), 4),  # as a power cut may leave it
    ],
    ids=["none", "torn entry", "torn header", "flipped byte", "huge length", "zeros"],
)
def test_a_new_server_reads_up_to_the_damage_and_writes_on_from_there(tmp_path, damage, whole):
    write(first := opened(tmp_path), ENTRIES[:4])
    first.close()
    file = tmp_path / "checkpoints" / JOB / "0"
    file.write_bytes(damage(file.read_bytes()))
    second = opened(tmp_path)
    assert read(second) == ENTRIES[:whole]
    write(second, ENTRIES[whole:], start=whole)
    assert read(second) == ENTRIES and second.bytes == file.stat().st_size


def test_an_earlier_index_voids_the_later_entries_of_its_output(tmp_path):
    write(store := opened(tmp_path), ENTRIES)
    write(store, ENTRIES, output=1)
    write(store, [b"again"], start=2)
    assert (read(store), read(store, output=1)) == ([*ENTRIES[:2], b"again"], ENTRIES)


def test_an_attempt_whose_worker_has_died_leaves_the_next_one_writing(tmp_path):
    """It had waited behind another job's checkpoints, while its successor began on another replica."""
    write(store := opened(tmp_path), ENTRIES[:3])

    async def send():
        submitter = Submitter(None, is_wanted=lambda id: False)
        submitter.submit(SubmitMsg("lost", JobSpec("video", {})), store.read(JOB))
        await submitter._task

    asyncio.run(send())
    write(store, ENTRIES[3:], start=3)
    assert read(store) == ENTRIES


def test_a_new_server_knows_how_far_the_checkpoints_reach(tmp_path):
    job = JobCheckpoints(store := opened(tmp_path), JOB, has_begun=False)
    reached = ProgressEvent(2, 4, 0.5)
    for event in ProgressEvent(1, 4, 0.25), CheckpointEvent(0, 0, b"a"), reached, CheckpointEvent(0, 1, b"b"):
        job.on_event(event)
    job.on_event(ProgressEvent(3, 4, 0.75))
    store.close()
    assert job.progress == JobCheckpoints(second := opened(tmp_path), JOB, has_begun=True).progress == reached
    assert second.bytes == store.bytes


def test_at_the_bound_a_job_keeps_what_it_has_until_it_ends(tmp_path, caplog):
    store = opened(tmp_path, 7500 / 2**30)
    write(store, ENTRIES, id=OTHER)
    write(store, ENTRIES)
    assert (read(store, OTHER), read(store)) == (ENTRIES, ENTRIES[:2])
    assert caplog.text.count("--max-checkpoint-gb") == 1
    store.remove(OTHER)
    write(store, ENTRIES[2:], start=2)
    assert (read(store, OTHER), read(store), store.bytes) == ([], ENTRIES, 5 * 1012)


def test_the_last_of_the_disk_is_left_for_outputs(tmp_path, monkeypatch):
    write(store := opened(tmp_path), ENTRIES[:2])
    assert read(store) == ENTRIES[:2]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(2**20))
    write(store, ENTRIES[2:], start=2)
    assert read(store) == ENTRIES[:2]


def test_a_slow_disk_costs_checkpoints_and_not_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("impasto.server.jobs.checkpoints._MAX_BACKLOG", 2500)
    store, disk = opened(tmp_path), threading.Event()
    store._thread.submit(disk.wait, 60)
    write(store, ENTRIES)
    disk.set()
    assert read(store) == ENTRIES[:3]


def test_a_job_that_was_stored_unchecked_counts_as_admitted_once_it_has_begun(tmp_path):
    job, unchecked = JobCheckpoints(opened(tmp_path), JOB, has_begun=False), JobSpec("video", {})
    assert not job.next_attempt(unchecked)[0].is_admitted
    job.on_event(ProgressEvent(1, 4, 0.25))
    assert job.next_attempt(unchecked)[0].is_admitted


def test_a_state_folder_that_is_gone_is_not_made_again(tmp_path, caplog):
    write(store := opened(tmp_path / "gone"), ENTRIES)
    assert read(store) == [] and not (tmp_path / "gone").exists() and "cannot be written" in caplog.text


@pytest.mark.long
def test_without_checkpoints_a_job_starts_over_and_says_so(echo, tmp_path):
    server = echo("--max-checkpoint-gb", 0)
    (orphan := server.state_dir / "checkpoints" / f"image_{'0' * 32}").mkdir(parents=True)
    server.start().ready()
    job, deleted = create(server, "hold 1"), create(server, "hold 2")
    running(server, job), running(server, deleted)
    server.http.delete(f"/v1/videos/{deleted['id']}")
    wait_for(lambda: [each.name for each in orphan.parent.iterdir()] == [job["id"]], "the others to be deleted")
    worker_of(tmp_path, "hold 1").kill()
    (tmp_path / "free hold 1").touch()
    job = finished(server, job["id"])
    assert job["resumed_from_step"] == 0
    assert job["warnings"] == ["the job was interrupted, and started over, as --max-checkpoint-gb is 0"]
    assert server.metric("interrupted_jobs_total", how="started_over") == 1
    assert finished(server, create(server, "unbroken")["id"])["resumed_from_step"] is None
    wait_for(lambda: not any(orphan.parent.iterdir()), "the checkpoints to be deleted")
