"""What a busy or stuck model means for the model that takes turns with it, on a server with named keys."""

import psutil
import pytest
from PIL import Image

from echo_server import SYNC, completes, create, echo_models_server, worker_of
from serving import data_url, refusal, wait_for

pytestmark = pytest.mark.long

MODELS = {"a": {"model_path": "14gb"}, "b": {"model_path": "14gb"}, "small": {"model_path": "2gb"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    marks = tmp_path_factory.mktemp("neighbours")
    (keys := marks / "keys.yaml").write_text("keys: {design: sk-design}")
    flags = ["--api-keys", keys, "--max-host-memory-gb", 64, "--stall-timeout", 240]
    with echo_models_server(marks, MODELS, *flags) as server:
        server.marks, server.http.headers["Authorization"] = marks, "Bearer sk-design"
        yield server


def health(server):
    return {name: each["status"] for name, each in server.http.get("/health").json()["models"].items()}


def test_a_bad_request_is_refused_behind_a_backlog_and_while_its_model_sleeps(server):
    def is_refused(model):
        body = {"model": model, "prompt": "wrong", "input_reference": data_url(Image.new("RGB", (8, 8)))}
        return refusal(server.http.post(SYNC, json=body))["param"] == "prompt"

    jobs = [create(server, "hold queued", model="b") for _ in range(5)]
    try:
        wait_for(lambda: server.metric("held_jobs", model="b") == 2, "a backlog")
        assert is_refused("b") and is_refused("a")
    finally:
        (server.marks / "free hold queued").touch()
    assert all(completes(server, job) for job in jobs)


def test_a_model_is_stuck_while_a_stuck_one_holds_the_room_that_it_needs(server):
    job = create(server, "hold stuck", model="b")
    (worker := worker_of(server.marks, "hold stuck")).suspend()
    try:
        wait_for(lambda: health(server)["b"] == "stuck")
        reply = server.http.get("/health?model=a")
        assert reply.status_code == 503 and "a stuck model holds the device" in reply.json()["stuck"]
        wait_for(lambda: health(server) == {"a": "stuck", "b": "stuck", "small": "ok"})
    finally:
        worker.resume()
        (server.marks / "free hold stuck").touch()
    assert completes(server, job) and server.ready()


def test_a_frozen_worker_with_no_jobs_is_unloaded_for_its_neighbour(server):
    (server.marks / "free hold idle").touch()
    assert completes(server, create(server, "hold idle", model="b"))
    (worker := worker_of(server.marks, "hold idle")).suspend()
    assert server.http.post(SYNC, json={"model": "a", "prompt": "word", "seed": 1}).text == "word 1;"
    assert not psutil.pid_exists(worker.pid) and "is unloaded: the worker does not answer" in server.log
