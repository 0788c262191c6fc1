"""Models that take turns on a real server. Each echo replica is on an imaginary GPU of 24 GB, and "14gb" fit singly."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from echo_server import SYNC, completes, create, echo_models_server, running, status, worker_of
from graph_server import GraphServer, recording
from serving import hanging_up, has_ended, refusal, wait_for

pytestmark = pytest.mark.long

LARGE, SMALL = {"model_path": "14gb"}, {"model_path": "2gb"}


def places(server):
    return {name: each["residency"] for name, each in server.http.get("/health").json()["models"].items()}


def settles(server, **expected):
    wait_for(lambda: expected.items() <= places(server).items(), f"the models to be {expected}")


def echoes(server, model, prompt="word"):
    reply = server.http.post(SYNC, json={"model": model, "prompt": prompt, "seed": 1})
    return reply.text == f"{prompt} 1;" or pytest.fail(reply.text)


def swaps(server, model):
    return server.metric("swaps_total", model=model, direction="in")


def held(server, model, count):
    wait_for(lambda: server.metric("held_jobs", model=model) == count, f"{count} jobs to wait for {model}")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    marks = tmp_path_factory.mktemp("turns")
    models = {"a": LARGE, "b": LARGE, "small": SMALL | {"pinned": True}, "far": LARGE | {"device": "cuda:1"}}
    with echo_models_server(marks, models, "--max-host-memory-gb", 64) as server:
        server.marks = marks
        yield server
        assert swaps(server, "small") == swaps(server, "far") == 0
        assert "stuck" not in server.log and "Traceback" not in server.log


@pytest.fixture
def server(shared):
    """The shared server, with b resident and a asleep."""
    assert echoes(shared, "a") and echoes(shared, "b")
    settles(shared, a="asleep", b="resident")
    return shared


def test_a_sleeping_model_is_healthy_and_wakes_for_a_request(server):
    assert places(server) == {"a": "asleep", "b": "resident", "small": "resident", "far": "resident"}
    assert server.http.get("/health?model=a").json() == {"status": "ok", "residency": "asleep"}
    workers, before = psutil.Process(server.process.pid).children(), swaps(server, "a")
    assert echoes(server, "a")
    assert (places(server)["b"], swaps(server, "a")) == ("asleep", before + 1)
    assert psutil.Process(server.process.pid).children() == workers and len([*server.marks.glob("asleep *")]) == 1
    assert server.metric("residency", model="a", state="resident") == 1 == server.metric("residency", model="a")
    assert server.metric("reserved_bytes", device="cuda:0") == (15 + 3) * 2**30
    assert server.metric("reserved_bytes", device="host") == 14 * 2**30
    assert server.metric("swap_seconds_total", model="a") > 0 == server.metric("worker_deaths_total")


def test_models_that_take_turns_are_told_of_an_unused_gpu(shared):
    assert "The models on cuda:0 do not fit together" in shared.log and "`device: cuda:2`" in shared.log


def test_a_backlog_in_the_worker_is_taken_back_and_the_job_that_began_finishes(server):
    running(server, begun := create(server, "hold first", model="b"))
    backlog = [create(server, "hold queued", model="b") for _ in range(20)]
    assert echoes(server, "b")  # the worker has now admitted the backlog; a job in admission counts as begun
    waiting = create(server, "word", model="a")
    held(server, "b", 20)
    assert (status(server, waiting), places(server)["b"]) == ("queued", "resident")
    (server.marks / "free hold first").touch()
    assert completes(server, begun) and completes(server, waiting)
    assert {status(server, job) for job in backlog} == {"queued"}
    (server.marks / "free hold queued").touch()
    assert all(completes(server, job) for job in backlog)


def test_a_request_that_is_cancelled_while_it_waits_causes_no_swap(server):
    running(server, begun := create(server, "hold second", model="b"))
    before = swaps(server, "a")
    with hanging_up(server, SYNC, {"model": "a", "prompt": "word"}):
        held(server, "a", 1)
    held(server, "a", 0)
    (server.marks / "free hold second").touch()
    assert completes(server, begun) and echoes(server, "b")
    assert swaps(server, "a") == before


def test_a_stream_opens_while_it_waits(server):
    running(server, create(server, "hold third", model="b"))
    with server.http.stream("POST", "/v1/images/generations", json={"model": "a", "prompt": "a", "stream": True}) as r:
        assert (r.status_code, places(server)["a"]) == (200, "asleep")
    (server.marks / "free hold third").touch()


@pytest.mark.parametrize(("mark", "left"), [("crash at sleep", "unloaded"), ("crash at wake", "asleep")])
def test_a_crash_during_a_swap_fails_no_request(server, mark, left):
    (server.marks / mark).touch()
    assert echoes(server, "a") and not (server.marks / mark).exists()
    assert places(server)["b"] == left


def test_a_sleeping_worker_that_dies_is_not_loaded_again_until_it_is_needed(server):
    workers = {child.pid: child for child in psutil.Process(server.process.pid).children()}
    (sleeper,) = [child for pid, child in workers.items() if (server.marks / f"asleep {pid}").exists()]
    sleeper.kill()
    settles(server, a="unloaded", b="resident")
    assert echoes(server, "a")


def test_the_operators_sleep_lets_accepted_jobs_swap_in_first(server):
    running(server, begun := create(server, "hold fourth", model="b"))
    with ThreadPoolExecutor(2) as pool:
        accepted = pool.submit(echoes, server, "a")
        held(server, "a", 1)
        sleeping = pool.submit(server.http.post, "/sleep?model=a")
        wait_for(lambda: server.http.get("/health?model=a").json()["status"] == "asleep")
        late = create(server, "late", model="a")
        (server.marks / "free hold fourth").touch()
        assert accepted.result() and sleeping.result().json() == {"status": "asleep", "residency": "asleep"}
    assert refusal(server.http.post(SYNC, json={"model": "a", "prompt": "a"}), 503)["code"] == "asleep"
    assert completes(server, begun) and status(server, late) == "queued"
    assert server.http.post("/wake_up?model=a").json() == {"status": "ok", "residency": "resident"}
    assert completes(server, late)


def test_a_large_request_evicts_a_neighbour_and_a_failed_reload_leaves_the_other_in_service(tmp_path):
    models = {"a": {"model_path": "10gb"}, "b": {"model_path": "10gb"}}
    with echo_models_server(tmp_path, models, "--max-host-memory-gb", 0) as server:
        assert places(server) == {"a": "resident", "b": "resident"}
        assert "take turns" not in server.log
        assert echoes(server, "a", "needs 10gb") and places(server)["b"] == "unloaded"
        assert len(psutil.Process(server.process.pid).children()) == 1

        (tmp_path / "unloadable b").touch()
        stored = create(server, "word", model="b")
        assert refusal(server.http.post(SYNC, json={"model": "b", "prompt": "a"}), 503)["code"] == "restarting"
        assert server.health() == "degraded" and echoes(server, "a", "needs 10gb")
        (tmp_path / "unloadable b").unlink()
        assert completes(server, stored) and server.metric("worker_deaths_total") == 0


def test_a_large_job_keeps_its_memory_when_an_earlier_one_ends_and_while_it_is_cancelled(tmp_path):
    models, prompt = {"a": {"model_path": "10gb"}, "b": {"model_path": "10gb"}}, "hold the device, which needs 10gb"
    with echo_models_server(tmp_path, models, "--max-host-memory-gb", 64) as server:
        running(server, earlier := create(server, "hold, as it needs 10gb", model="a"))
        large = create(server, prompt, model="a")
        worker_of(tmp_path, prompt)
        (tmp_path / "free hold, as it needs 10gb").touch()
        assert completes(server, earlier)
        waiting = create(server, "word", model="b")
        assert server.http.delete(f"/v1/videos/{large['id']}").status_code == 200
        wait_for(lambda: server.metric("queue_jobs", model="a") == 0)
        assert server.metric("reserved_bytes", model="a", device="cuda:0") == 20 * 2**30
        assert places(server)["b"] == "asleep"
        (tmp_path / f"free {prompt}").touch()
        assert completes(server, waiting) and places(server) == {"a": "resident", "b": "resident"}


def test_stored_jobs_of_replicated_models_survive_a_kill_and_a_drain_swaps(tmp_path):
    models = {"a": LARGE | {"dp_size": 2}, "b": LARGE | {"dp_size": 2}}
    with echo_models_server(tmp_path, models, "--max-host-memory-gb", 0) as server:
        jobs = [create(server, "hold b", model="b"), *(create(server, "word", model=name) for name in "ab")]
        worker_of(tmp_path, "hold b")
        server.stop()
        (tmp_path / "free hold b").touch()
        server.start().ready()
        assert all(completes(server, job) for job in jobs)

        running(server, create(server, "hold last", model="b"))
        assert len(psutil.Process(server.process.pid).children()) == 2
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(echoes, server, "a")
            held(server, "a", 1)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.health() == "draining")
            (tmp_path / "free hold last").touch()
            assert waiting.result() and server.process.wait() == 0


def test_resumed_jobs_do_not_hold_up_the_first_load_of_another_model(tmp_path):
    with echo_models_server(tmp_path, {"a": LARGE, "b": LARGE}, "--max-host-memory-gb", 64) as server:
        job = create(server, "hold long", model="a")
        worker_of(tmp_path, "hold long")
        server.stop()
        server.start()
        worker_of(tmp_path, "hold long", attempt=2)
        assert server.health() == "ok"
        (tmp_path / "free hold long").touch()
        assert completes(server, job)


def test_the_autoscaler_takes_another_gpu_from_an_idle_model(tmp_path):
    models = {"a": LARGE | {"max_replicas": 2}, "b": LARGE | {"device": "cuda:1"}}
    with echo_models_server(tmp_path, models, "--max-host-memory-gb", 64) as server:
        jobs = [create(server, "hold queued", model="a") for _ in range(6)]
        wait_for(lambda: server.metric("replicas", model="a", state="ready") == 2)
        assert places(server) == {"a": "resident", "b": "asleep"}
        (tmp_path / "free hold queued").touch()
        assert all(completes(server, job) for job in jobs) and echoes(server, "b")


def test_a_replica_keeps_its_memory_until_all_its_processes_have_ended(tmp_path):
    models = {"a": LARGE | {"max_replicas": 2, "scale_down_delay": 0}}
    (mark := tmp_path / "ranks of a").touch()
    with echo_models_server(tmp_path, models, "--max-host-memory-gb", 0) as server:
        try:
            jobs = [create(server, "hold queued", model="a") for _ in range(6)]
            wait_for(lambda: server.metric("replicas", model="a", state="ready") == 2)
            ranks = [psutil.Process(int(pid)) for pid in mark.read_text().split()]
            (tmp_path / "free hold queued").touch()
            assert all(completes(server, job) for job in jobs)
            wait_for(lambda: server.metric("reserved_bytes", model="a") == 15 * 2**30, "a replica to be removed")
            assert sorted(map(has_ended, ranks)) == [False, True]
            assert server.http.post("/sleep?model=a").json()["residency"] == "unloaded"
            assert all(map(has_ended, ranks))
        finally:
            mark.unlink()


@pytest.mark.parametrize(
    ("other", "flags", "cause"),
    [
        (SMALL, ["--max-device-memory-gb", 8], "has 8.6 GB; raise --max-device-memory-gb"),
        (LARGE | {"pinned": True}, [], "has 9.7 GB beside the pinned models"),
    ],
)
def test_a_model_that_can_never_fit_is_an_error_by_name(tmp_path, other, flags, cause):
    server = echo_models_server(tmp_path, {"other": other, "big": LARGE}, *flags).start()
    assert server.process.wait() != 0
    assert "models.big: the model can never fit, as it needs 15.0 GB of cuda:0 memory" in server.log
    assert cause in server.log


def test_an_unloaded_graph_comes_back_for_a_voice_upload(tmp_path):
    graph = GraphServer(tmp_path).command[5]
    with echo_models_server(tmp_path, {"a": {"graph": graph}, "b": {"graph": graph}}, device=None) as server:
        assert places(server) == {"a": "resident", "b": "resident"} and server.metric("swaps_total") == 0
        size = server.metric("reserved_bytes", model="a", device="cpu")
        server.stop()
        server.start("--max-device-memory-gb", 1.5 * size / 2**30).ready()
        assert places(server) == {"a": "unloaded", "b": "resident"}
        fields = {"model": "a", "name": "mine", "consent": "yes"}
        reply = server.http.post("/v1/audio/voices", data=fields, files={"audio_sample": ("a.wav", recording())})
        assert reply.json()["name"] == "mine" and places(server) == {"a": "resident", "b": "unloaded"}
