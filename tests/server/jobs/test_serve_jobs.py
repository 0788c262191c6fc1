"""Supervision, the queue and the store, with real processes around a service that starts at once."""

import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from echo_server import SYNC, completes, create, running, status
from helpers import error_line
from serving import PATIENCE, finished, hanging_up, has_ended, refusal, wait_for


def kill_worker(server):
    deaths = server.metric("worker_deaths_total")
    server.worker.kill()
    wait_for(lambda: server.metric("worker_deaths_total") > deaths)


def test_an_innocent_job_survives_four_kills(echo, tmp_path):
    server = echo().start().ready()
    job = create(server, "hold")
    for _ in range(4):
        running(server, job)
        kill_worker(server)
    (tmp_path / "free hold").touch()
    assert completes(server, job)


def test_a_job_that_is_running_each_time_the_whole_server_dies_fails_alone(echo):
    server = echo().start().ready()
    job = create(server, "hold")
    for _ in range(5):
        running(server, job)
        server.http.get("/v1/videos")  # returns only after the store has recorded that the job is running
        server.stop()
        server.start().ready()
    assert finished(server, job["id"])["error"]["code"] == "worker_died"
    assert completes(server, create(server, "next"))


def test_retried_jobs_run_one_at_a_time_beside_new_ones(echo, tmp_path):
    server = echo().start().ready()
    first, second = create(server, "hold 1"), create(server, "hold 2")
    running(server, first), running(server, second)
    kill_worker(server)
    running(server, first)
    assert completes(server, create(server, "new"))
    assert status(server, second) == "queued"

    kill_worker(server)
    running(server, second)
    (tmp_path / "free hold 2").touch()
    running(server, first)
    assert completes(server, create(server, "later"))
    (tmp_path / "free hold 1").touch()
    assert all(completes(server, job) for job in (first, second))


def test_a_request_that_crashes_the_worker_is_not_to_be_retried(echo):
    reply = echo().start().ready().http.post(SYNC, json={"prompt": "crash"})
    assert "exit status 7" in refusal(reply, 500)["message"] and reply.headers["x-should-retry"] == "false"


def test_a_worker_that_fails_to_load_again_is_tried_again(echo, tmp_path):
    server = echo().start().ready()
    server.http.post("/sleep")
    job = create(server, "patient")
    (tmp_path / "unloadable").touch()
    kill_worker(server)
    wait_for(lambda: "the weights have gone" in server.log)
    assert refusal(server.http.post(SYNC, json={"prompt": "a"}), 503)["code"] == "restarting"
    (tmp_path / "unloadable").unlink()
    assert server.ready().health() == "asleep"
    wait_for((tmp_path / f"asleep {server.worker.pid}").exists, "the new worker to sleep")
    server.http.post("/wake_up")
    assert completes(server, job)


def test_a_job_is_accepted_while_the_worker_restarts(echo, tmp_path):
    server = echo().start().ready()
    (tmp_path / "unloadable").touch()
    kill_worker(server)
    jobs = [create(server, "early"), create(server, "early", seed=0)]
    assert server.health() == "restarting" and jobs[1]["seed"] == 0
    (tmp_path / "unloadable").unlink()
    assert all(completes(server, job) for job in jobs)


def test_a_second_sleep_that_fails_does_not_wake_the_server(echo, tmp_path):
    server = echo().start().ready()
    server.http.post("/sleep")
    (tmp_path / "crash at sleep").touch()
    assert refusal(server.http.post("/sleep"), 503)["code"] == "worker_died"
    assert server.ready().health() == "asleep"


def test_a_frozen_worker_is_replaced(echo):
    server = echo("--stall-timeout", 1).start().ready()
    worker = server.worker
    worker.suspend()
    assert refusal(server.http.post(SYNC, json={"prompt": "a"}), 503)["code"] == "worker_died"
    assert has_ended(worker) and server.ready().worker != worker

    (worker := server.worker).suspend()  # it has no job, so only the admission of a new one reveals the stall
    assert completes(server, create(server, "a")) and has_ended(worker)


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_deleting_each_job_while_paging(order, echo):
    server = echo().start().ready()
    ids = [create(server, "hold")["id"] for _ in range(5)]
    seen = []
    for id in server.videos.ids(limit=2, order=order):
        seen.append(id)
        if len(seen) > 1:
            server.videos.delete(id)
    assert seen == (ids if order == "asc" else ids[::-1])
    assert refusal(server.http.get("/v1/videos?after=a"))["param"] == "after"


@pytest.mark.parametrize("damage", ["a row", "an index"])
def test_a_damaged_database_is_one_line_and_costs_no_file(damage, echo, cli):
    server = echo().start().ready()
    job = finished(server, create(server, "kept")["id"])
    create(server, "hold")
    server.stop()
    with closing(sqlite3.connect(path := server.state_dir / "jobs.sqlite")) as db, db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'sqlite_autoindex_jobs_2'").fetchone()
        if damage == "a row":
            db.execute("UPDATE orders SET body = x'c1'")
    if damage == "an index":
        with path.open("r+b") as file:
            file.seek((page - 1) * 4096)
            file.write(bytes(4096))
    assert "cannot keep jobs" in error_line(cli("serve", "demo", "--port", 0, "--state-dir", server.state_dir))
    assert (server.state_dir / "job-outputs" / job["id"] / "0.mp4").exists()


def test_sigterm_while_loading(echo, tmp_path):
    (tmp_path / "slow").touch()
    server = echo().start()
    assert wait_for(server.health) == "loading"
    worker = server.worker
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0 and has_ended(worker) and "Traceback" not in server.log


def test_the_queue_is_bounded(echo, tmp_path):
    server = echo("--max-queue-size", 3).start().ready()
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: server.http.post("/v1/videos", json={"prompt": "hold"}), range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 5
    reply = server.http.post(SYNC, json={"prompt": "a"})
    assert refusal(reply, 429)["type"] == "rate_limit_error" and int(reply.headers["retry-after"]) >= 1
    (tmp_path / "free hold").touch()
    server.idle()
    assert server.http.post(SYNC, json={"prompt": "a"}).status_code == 200


def test_sigterm_drains(echo, tmp_path):
    server = echo().start().ready()
    job, worker = create(server, "hold"), server.worker
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(server.http.post, SYNC, json={"prompt": "hold"})
        wait_for(lambda: server.metric("queue_jobs") == 2)
        server.process.terminate(), worker.terminate()  # as a service manager signals them all
        wait_for(lambda: server.health() == "draining")
        assert refusal(server.http.post("/v1/videos", json={"prompt": "late"}), 503)["code"] == "draining"
        (tmp_path / "free hold").touch()
        assert waiter.result().text == "hold 0;"
    assert server.process.wait(PATIENCE) == 0 and has_ended(worker) and "ERROR" not in server.log
    (tmp_path / "free hold").unlink()
    assert completes(server.start().ready(), job)


def test_what_outlasts_the_drain_is_resumed_and_keys_last_too(echo, tmp_path):
    server = echo("--drain-timeout", 0).start().ready()
    job = create(server, "hold", key="a")
    keyed = dict(json={"prompt": "hold briefly"}, headers={"Idempotency-Key": "b"})
    (tmp_path / "free hold briefly").touch()
    kept = server.http.post(SYNC, **keyed).text
    (tmp_path / "free hold briefly").unlink()
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(server.http.post, SYNC, json={"prompt": "hold"})
        wait_for(lambda: server.metric("queue_jobs") == 2)
        server.process.terminate()
        assert refusal(waiter.result(), 503)["code"] == "draining"
    assert server.process.wait(PATIENCE) == 0

    server.start().ready()
    assert create(server, "hold", key="a")["id"] == job["id"]
    assert "Resuming 1 " in server.log
    assert server.http.post(SYNC, **keyed).text == kept == "hold briefly 0;"
    refusal(server.http.post("/v1/videos", json={"prompt": "other"}, headers={"Idempotency-Key": "a"}), 422)
    (tmp_path / "free hold").touch()
    assert completes(server, job)
    assert [entry["id"] for entry in server.http.get("/v1/videos").json()["data"]] == [job["id"]]


def test_a_key_in_flight_is_shared_until_the_last_waiter_leaves(echo, tmp_path):
    server = echo().start().ready()
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: create(server, "once", key="a")["id"], range(8)))) == 1
    server.idle()
    key = {"Idempotency-Key": "b"}
    with hanging_up(server, SYNC, {"prompt": "hold"}, key), hanging_up(server, SYNC, {"prompt": "hold"}, key):
        wait_for(lambda: server.metric("queue_jobs"))
        refusal(server.http.post(SYNC, json={"prompt": "other"}, headers=key), 422)
        assert server.metric("queue_jobs") == 1
    server.idle()
    assert server.http.post(SYNC, json={"prompt": "other"}, headers=key).text == "other 0;"


def test_old_jobs_expire_by_size_and_by_age(echo):
    server = echo("--retention-gb", 1000 / 2**30).start().ready()
    jobs = [finished(server, create(server, "a", seed=1, num_frames=100)["id"]) for _ in range(3)]  # 400 bytes each
    wait_for(lambda: [status(server, job) for job in jobs] == ["gone", "completed", "completed"])
    huge, waiting = finished(server, create(server, "a", num_frames=999)["id"]), create(server, "hold")
    wait_for(lambda: [path.name for path in server.state_dir.glob("job-outputs/*")] == [huge["id"]])
    server.stop()

    server.start("--retention-hours", 0.5 / 3600).ready()
    fresh = create(server, "fresh")
    wait_for(lambda: status(server, huge) == status(server, fresh) == "gone")
    assert not list(server.state_dir.glob("job-outputs/*"))
    running(server, waiting)


def test_a_state_folder_has_one_server_one_model_and_a_version(echo, cli):
    server = echo().start().ready()
    job, command = create(server, "hold"), ["serve", "demo", "--port", 0, "--state-dir", server.state_dir]
    assert "another server is using" in error_line(cli(*command))
    assert "--port: cannot listen" in error_line(cli("serve", "demo", "--port", server.port))
    server.stop()

    other = echo(model="other").start().ready()
    assert finished(other, job["id"])["error"]["code"] == "model_changed"
    other.stop()

    with closing(sqlite3.connect(server.state_dir / "jobs.sqlite")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        db.execute("PRAGMA user_version = 3")
    assert "schema version 3" in error_line(cli(*command))


def test_by_default_each_port_has_a_state_folder_of_its_own(echo, tmp_path):
    servers = [echo(), echo()]
    for server in servers:
        at = server.command.index("--state-dir")
        del server.command[at : at + 2]
        server.env["XDG_STATE_HOME"] = str(tmp_path)
        server.start()
    assert {f"echo-{server.ready().port}" for server in servers} == set(os.listdir(tmp_path / "impasto"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--plan", "plan.json"], "--plan: should be NAME=FILE"),
        (["--plan", "auto=plan.json"], "--plan: the name auto is taken"),
        (["--api-key", ""], "--api-key: "),
        (["--allowed-media-domains", "https://site.invalid/"], "--allowed-media-domains: should be HOST"),
        (["--max-pixels", 10**30], "--max-pixels: is outside the limit"),
        (["--prompt", "a"], "there is no flag --prompt"),
        (["--lora-path", "a/x.safetensors", "b/x.safetensors"], "--lora-nickname: is needed"),
    ],
)
def test_bad_flags(flags, words, cli):
    assert words in error_line(cli("serve", "demo", *flags))


@pytest.mark.parametrize(
    ("words", "text", "error"),
    [
        (["serve", "demo", "--worker-python", "missing"], "api-key: two words", "--api-key: should be"),
        (["serve", "--graph", "voice", "--worker-python", "missing"], "api-key: two words", "--api-key: should be"),
        (["generate", "demo", "--worker-python", "missing"], "seed: 1", "--config: is a pipe"),
    ],
)
def test_a_config_from_a_pipe_is_applied_or_refused(words, text, error, cli):
    read, write = os.pipe()
    os.write(write, text.encode())
    os.close(write)
    with open(read):
        assert error in error_line(cli(*words, "--config", f"/dev/fd/{read}"))
