"""Stored jobs on a server that really lacks disk or descriptors for a while."""

import asyncio
import os
import resource
import sys
from contextlib import ExitStack

import psutil
import pytest

from impasto.runtime.process import LocalLauncher
from impasto.server.pool.supervisor import Launch, Placement, Supervisor
from impasto.server.protocol import StartMsg

from echo_server import SYNC, completes, create, running, status, workers_of
from serving import PATIENCE, finished, limited, refusal, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")
ROOM = 500_000  # bytes for each file: enough for the log and the database, and not for a large output
PADDING, FRAMES = "x" * 200, 4000  # of a prompt, whose output then comes to 800 kB


@pytest.mark.parametrize(("kind", "limit"), [(resource.RLIMIT_FSIZE, ROOM), (resource.RLIMIT_NOFILE, 3)])
def test_a_finished_output_waits_until_it_can_be_stored(kind, limit, echo, tmp_path):
    server = echo().start().ready()
    job = create(server, prompt := f"hold {PADDING}", seed=1, num_frames=FRAMES)
    running(server, job)
    with limited(psutil.Process(server.process.pid), kind, limit):
        (tmp_path / f"free {prompt}").touch()
        wait_for(lambda: f"{job['id']} is delayed (try 2)" in server.log)
        assert status(server, job) == "in_progress" and server.health() == "ok"
    url = finished(server, job["id"])["outputs"][0]["url"]
    assert server.http.get(url).text == f"{prompt} 1;" * FRAMES and len(workers_of(tmp_path, prompt)) == 1
    assert os.listdir(server.state_dir / "job-outputs") == [job["id"]]


def test_a_disk_with_no_space_even_for_a_row(echo, tmp_path):
    server = echo().start().ready()
    job, unwanted = create(server, "hold"), create(server, "hold on")
    with limited(psutil.Process(server.process.pid), resource.RLIMIT_FSIZE, 1000):
        reply = server.http.post("/v1/videos", json={"prompt": "a"})
        assert refusal(reply, 507)["code"] == "storage_failed" and reply.headers["retry-after"]
        refusal(server.http.post(SYNC, json={"prompt": "a"}, headers={"Idempotency-Key": "a"}), 507)
        refusal(server.http.delete(f"/v1/videos/{unwanted['id']}"), 507)
        (tmp_path / "free hold").touch()
        wait_for((server.state_dir / "job-outputs" / job["id"]).exists)
        assert status(server, job) == "in_progress"
        assert server.http.post(SYNC, json={"prompt": "a"}).status_code == 200
    assert completes(server, job) and os.listdir(server.state_dir / "job-outputs") == [job["id"]]
    (tmp_path / "free hold on").touch()
    assert completes(server, unwanted)


def test_waiting_outputs_fill_the_queue_and_the_drain_still_ends(echo):
    server = echo("--max-queue-size", 2, "--drain-timeout", 0.5).start().ready()
    with limited(psutil.Process(server.process.pid), resource.RLIMIT_FSIZE, ROOM):
        kept, deleted = (create(server, PADDING, seed=1, num_frames=FRAMES) for _ in range(2))
        wait_for(lambda: all(f"{job['id']} is delayed" in server.log for job in (kept, deleted)))
        refusal(server.http.post("/v1/videos", json={"prompt": "a"}), 429)
        assert server.http.delete(f"/v1/videos/{deleted['id']}").status_code == 200
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    url = finished(server.start().ready(), kept["id"])["outputs"][0]["url"]
    assert server.http.get(url).text == f"{PADDING} 1;" * FRAMES and status(server, deleted) == "gone"


def test_a_worker_is_not_left_behind_if_descriptors_run_out_as_it_starts(monkeypatch):
    def start(*arguments):
        children.append(real_start(*arguments))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        return children[0]

    children, real_start, limits = [], LocalLauncher.start, resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(LocalLauncher, "start", start)
    supervisor = Supervisor(Launch(StartMsg("echo_service:Echo", {}, "info", False), None, Placement()), "it", None)
    with ExitStack() as stack, pytest.raises(OSError, match="Too many open files"):
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        asyncio.run(supervisor.run(must_load=lambda: True))
    assert not psutil.pid_exists(children[0].pid) and children[0].sock.fileno() == -1


def test_a_new_worker_waits_for_descriptors(echo, tmp_path):
    server = echo().start().ready()
    job, process = create(server, "hold"), psutil.Process(server.process.pid)
    running(server, job)
    with limited(process, resource.RLIMIT_NOFILE, 3):
        server.worker.kill()
        wait_for(lambda: "Too many open files" in server.log)
    (tmp_path / "free hold").touch()
    assert completes(server, job) and len(process.children()) == 1
