"""Who is suspected when a worker dies, and workers that are stuck, with real processes around the echo service."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from echo_server import SYNC, completes, create, running, worker_of, workers_of
from serving import finished, hanging_up, has_ended, refusal, wait_for


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_two_kills_hold_up_neither_the_queued_jobs_nor_new_ones(echo, tmp_path, victim):
    server = echo().start().ready()
    long = create(server, "hold long", num_frames=400)
    queued = [create(server, f"hold queued {number}") for number in range(10)]
    for attempt in (1, 2, 3):
        for job in queued:  # none of them ends, so none may have to wait for another
            workers_of(tmp_path, job["prompt"], attempt)
        worker = worker_of(tmp_path, "hold long", attempt)
        assert server.http.post(SYNC, json={"prompt": "short"}).text == "short 0;"
        if attempt < 3 and victim == "worker":
            worker.kill()
        elif attempt < 3:
            server.http.get("/v1/videos")  # returns only after the store has recorded which jobs are running
            server.stop()
            server.start().ready()
    for job in (long, *queued):
        (tmp_path / f"free {job['prompt']}").touch()
    assert all(finished(server, job["id"])["status"] == "completed" for job in (long, *queued))


def test_a_job_that_gets_further_between_kills_outlives_any_number(echo, tmp_path):
    server = echo().start().ready()
    job = create(server, "hold further")
    for attempt in range(1, 7):
        worker = worker_of(tmp_path, "hold further", attempt)
        running(server, job)
        worker.kill()
    (tmp_path / "free hold further").touch()
    assert completes(server, job)


def test_an_input_that_crashes_admission_fails_alone(echo, tmp_path):
    server = echo().start().ready()
    assert refusal(server.http.post("/v1/videos", json={"prompt": "poison"}), 500)["code"] == "worker_died"
    bystander = create(server.ready(), "hold")
    running(server, bystander)
    poison = create(server, "poison", num_frames=1)  # its validation proves nothing, since another job was running
    assert finished(server, poison["id"])["error"]["code"] == "worker_died"
    (tmp_path / "free hold").touch()
    assert completes(server, bystander)


def test_a_worker_that_is_busy_with_cancelled_work_is_replaced_and_fails_nobody(echo, tmp_path):
    server = echo().start().ready()
    with ThreadPoolExecutor() as pool:
        with hanging_up(server, SYNC, {"prompt": "hold the device"}):
            worker = worker_of(tmp_path, "hold the device")
            stored = create(server, "hold queued stored")
            waiter = pool.submit(server.http.post, SYNC, json={"prompt": "hold queued awaited"})
            workers_of(tmp_path, "hold queued awaited")
        workers_of(tmp_path, "hold queued awaited", 2), workers_of(tmp_path, "hold queued stored", 2)
        (tmp_path / "free hold queued stored").touch(), (tmp_path / "free hold queued awaited").touch()
        assert waiter.result().text == "hold queued awaited 0;" and completes(server, stored) and has_ended(worker)
    assert (server.metric("worker_replacements_total"), server.metric("worker_deaths_total")) == (1, 0)


def test_a_frozen_worker_delays_no_new_video_and_is_replaced_once_its_work_is_cancelled(echo, tmp_path):
    server = echo("--stall-timeout", 120).start().ready()
    job = create(server, "hold")
    running(server, job)
    worker_of(tmp_path, "hold").suspend()
    wait_for(lambda: server.health() == "stuck")
    late = create(server, "late")
    server.http.delete(f"/v1/videos/{job['id']}")
    assert completes(server, late)
    assert (server.metric("worker_replacements_total"), server.metric("worker_deaths_total")) == (1, 0)


def test_health_names_a_frozen_replica_and_fails_when_the_other_hangs(echo, tmp_path):
    server = echo("--dp-size", 2, "--stall-timeout", 120).start().ready()
    (frozen := server.worker).suspend()
    try:
        body = wait_for(lambda: "stuck" in (body := server.http.get("/health").json()) and body)
        assert (body["status"], body["replicas"]["stuck"], len(body["stuck"])) == ("ok", 1, 1)
        job = create(server, "hold the device")
        wait_for(lambda: server.health() == "stuck")
        assert server.http.get("/health").status_code == 503
        (tmp_path / "free hold the device").touch()
        assert completes(server, job) and server.ready()
    finally:
        frozen.resume()
    wait_for(lambda: "stuck" not in server.http.get("/health").json())
    assert server.metric("worker_deaths_total") == 0
