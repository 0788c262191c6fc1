"""A server with --models: routing, health, queues and stored jobs by model, around services that start at once."""

import os
import re
import signal
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from impasto.errors import ImpastoError
from impasto.server.jobs.folder import StateFolder, take_over_latest

from echo_server import SYNC, completes, create, echo_models_server, running, status, worker_of
from graph_server import GraphServer, asking, recording
from helpers import ROOT
from serving import PATIENCE, refusal, wait_for

IMAGES = "/v1/images/generations"


def statuses(server):
    return {name: entry["status"] for name, entry in server.http.get("/health").json()["models"].items()}


@pytest.fixture
def serve(tmp_path):
    """Return a function that makes unstarted servers with one state folder."""
    servers = []

    def make(models, *flags):
        servers.append(echo_models_server(tmp_path, models, *flags))
        return servers[-1]

    yield make
    for server in servers:
        server.__exit__()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    with_speech = GraphServer(folder).command[5]
    models = {
        "words": {"graph": str(ROOT / "examples/graph/words.yaml")},
        "clips": {"model_path": "video", "max_queue_size": 1, "model_alias": "sora-2"},
        "talk": {"graph": with_speech},
        "stills": {"model_path": "picture", "max_outputs": 2},
        "org/more": {"model_path": "picture"},
    }
    with echo_models_server(folder, models, "--stall-timeout", 120) as server:
        server.marks = folder
        yield server


def test_each_model_has_a_card_and_each_alias_too(mixed):
    cards = {card["id"]: card for card in mixed.http.get("/v1/models").json()["data"]}
    assert list(cards) == ["words", "clips", "sora-2", "talk", "stills", "org/more"]
    assert {name: card["alias_of"] for name, card in cards.items() if "alias_of" in card} == {"sora-2": "clips"}
    assert [cards[name]["limits"]["max_outputs"] for name in ("stills", "org/more")] == [2, 10]
    assert mixed.http.get("/v1/models/org/more").json() == cards["org/more"]
    assert mixed.http.get("/v1/model_info", params={"model": "sora-2"}).json() == {"model_path": "clips"}


def test_a_request_goes_to_the_model_that_it_names_or_the_first_that_serves_its_route(mixed):
    def image_model(params=None, **fields):
        return mixed.http.post(IMAGES, json={"prompt": "a"} | fields, params=params).json()["model"]

    assert (image_model(), image_model(model="")) == ("stills", "stills")
    assert (image_model(model="org/more"), image_model({"model": "org/more"})) == ("org/more", "org/more")
    assert [mixed.metric("jobs_total", model=name, task="image") for name in ("stills", "org/more")] == [2, 2]
    for fields in ({}, {"model": "sora-2"}):
        job = create(mixed, "a", **fields)
        assert job["model"] == "clips" and completes(mixed, job)
    assert mixed.http.post("/v1/chat/completions", json={"messages": asking("hi")}).json()["model"] == "talk"
    assert mixed.http.post("/v1/audio/speech", json={"input": "hi", "response_format": "wav"}).content[:4] == b"RIFF"
    assert mixed.http.post("/v1/audio/transcriptions", files={"file": recording()}).json()["text"]
    assert mixed.http.get("/v1/audio/voices").json()["voices"] == ["default", "low"]
    assert mixed.http.post("/v1/graph/run", json={"input": {"text": "a b"}}).json() == {"output": {"words": 2}}
    assert mixed.http.get("/v1/list_loras").json()["data"] == []


@pytest.mark.parametrize(
    ("path", "body", "wrong", "right"),
    [
        (IMAGES, {"prompt": "a"}, "clips", "stills or org/more"),
        ("/v1/videos", {"prompt": "a"}, "stills", "clips"),
        (SYNC, {"prompt": "a"}, "talk", "clips"),
        ("/v1/chat/completions", {"messages": asking("hi")}, "words", "talk"),
        ("/v1/audio/speech", {"input": "hi"}, "stills", "talk"),
        ("/v1/graph/run", {"input": {}}, "talk", "words"),
        ("/v1/set_lora", {"lora_nickname": []}, "talk", "clips, stills or org/more"),
        ("/v1/list_loras", None, "words", "clips, stills or org/more"),
        ("/v1/audio/voices", None, "clips", "talk"),
    ],
)
def test_a_wrong_model_is_refused_with_the_right_ones(mixed, path, body, wrong, right):
    def ask(model):
        if body is None:
            return mixed.http.get(path, params={"model": model})
        return mixed.http.post(path, json=body | {"model": model})

    assert refusal(ask(wrong))["message"] == f"model: {wrong} does not serve {path}; ask for {right}"
    assert refusal(ask("unknown"), 404)["code"] == "model_not_found"


def test_a_route_that_no_model_serves_and_a_model_given_twice_are_refused(mixed):
    assert "none here serves" in refusal(mixed.http.post("/v1/audio/generate", json={"input": "a"}))["message"]
    twice = mixed.http.post(IMAGES, json={"prompt": "a", "model": "stills"}, params={"model": "org/more"})
    assert "given twice" in refusal(twice)["message"]


def test_a_server_of_one_model_ignores_a_model_in_the_url(echo):
    server, other = echo().start().ready(), {"model": "sora-2"}
    job = create(server, "a", key="k", model="echo")
    body = {"prompt": "a", "model": "echo"}
    again = server.http.post("/v1/videos", json=body, params=other, headers={"Idempotency-Key": "k"})
    assert again.json()["id"] == job["id"] and completes(server, job)
    for path in ("/health", "/v1/videos", "/v1/images/jobs", "/v1/model_info", "/v1/list_loras"):
        assert server.http.get(path, params=other).json() == server.http.get(path).json()
    refusal(server.http.post("/sleep", params=other), 404)  # this route has never ignored an option
    assert refusal(server.http.get("/v1/models/"), 404)["code"] == "model_not_found"


def test_an_idempotency_key_is_not_shared_by_two_models(mixed):
    def ask(model):
        return mixed.http.post(IMAGES, json={"prompt": "a"}, params={"model": model}, headers={"Idempotency-Key": "k"})

    assert ask("stills").json() == ask("stills").json()
    assert refusal(ask("org/more"), 422)["code"] == "idempotency_key_reused"


def test_a_full_queue_refuses_only_its_own_models_jobs(mixed):
    job = create(mixed, "hold full")
    assert refusal(mixed.http.post("/v1/videos", json={"prompt": "a"}), 429)["code"] == "queue_full"
    assert mixed.http.post(IMAGES, json={"prompt": "a"}).status_code == 200
    assert [mixed.metric("queue_jobs", model=name) for name in ("clips", "stills")] == [1, 0]
    assert mixed.metric("http_requests_total", model="clips", status="429") == 1
    (mixed.marks / "free hold full").touch()
    assert completes(mixed, job)


def test_one_model_sleeps_or_all_that_can(mixed):
    def asleep():
        return [name for name, state in statuses(mixed).items() if state == "asleep"]

    assert mixed.http.post("/sleep", params={"model": "stills"}).json()["status"] == "asleep"
    assert asleep() == ["stills"] and len(list(mixed.marks.glob("asleep *"))) == 1
    message = refusal(mixed.http.post(IMAGES, json={"prompt": "a"}), 503)["message"]
    assert message == "the model stills is asleep; POST /wake_up first"
    assert mixed.http.post(IMAGES, json={"prompt": "a", "model": "org/more"}).status_code == 200
    assert refusal(mixed.http.post("/sleep", json={"model": "talk"}))["code"] == "not_supported"
    assert mixed.http.post("/sleep").status_code == 200 and asleep() == ["clips", "stills", "org/more"]
    assert mixed.http.post("/wake_up", json={"model": "sora-2"}).status_code == 200
    assert asleep() == ["stills", "org/more"]
    assert mixed.http.post("/wake_up").json()["status"] == "ok" and not list(mixed.marks.glob("asleep *"))


def test_a_stuck_model_leaves_the_others_in_service(mixed):
    job = create(mixed, "hold stuck")
    worker = worker_of(mixed.marks, "hold stuck")
    worker.suspend()
    try:
        wait_for(lambda: statuses(mixed)["clips"] == "stuck")
        replies = [mixed.http.get("/health", params={"model": name}) for name in ("", "clips", "stills")]
        seen = [(reply.status_code, reply.json()["status"]) for reply in replies]
        assert seen == [(200, "degraded"), (503, "stuck"), (200, "ok")]
        assert mixed.http.post(IMAGES, json={"prompt": "a"}).status_code == 200
        assert "[clips] The worker is stuck" in mixed.log
    finally:
        worker.resume()
    (mixed.marks / "free hold stuck").touch()
    assert completes(mixed, job) and mixed.ready()


def test_metrics_have_a_model_label_only_with_the_flag(mixed, echo):
    def labels_of(server):
        assert completes(server, create(server, "a"))
        families = list(text_string_to_metric_families(server.http.get("/metrics").text))
        assert len({family.name for family in families}) == len(families)
        return {sample.name: set(sample.labels) for family in families for sample in family.samples}

    several, single = labels_of(mixed), labels_of(echo().start().ready())
    assert not any("model" in labels for labels in single.values())
    assert all(several[name] - {"model"} == labels for name, labels in single.items())
    labelled = {name.removeprefix("impasto_") for name, labels in several.items() if "model" in labels}
    assert labelled >= {"jobs_total", "job_seconds_count", "worker_up", "replica_jobs", "graph_stage_up"}
    assert not labelled & {"connections", "upload_bytes"}


def test_a_model_that_cannot_restart_leaves_the_others_in_service(serve, tmp_path):
    server = serve({"a": {}, "b": {}}).start().ready()
    jobs = {name: create(server, f"hold {name}", model=name) for name in "ab"}
    workers = {name: worker_of(tmp_path, f"hold {name}") for name in "ab"}
    (tmp_path / "unloadable").touch()
    workers["a"].kill()
    wait_for(lambda: "[a] The worker did not start" in server.log)
    assert (server.health(), statuses(server)) == ("degraded", {"a": "restarting", "b": "ok"})
    assert "the model a is restarting" in refusal(server.http.post(SYNC, json={"prompt": "x"}), 503)["message"]
    assert server.http.post(SYNC, json={"prompt": "x", "model": "b"}).status_code == 200
    assert [server.metric("worker_deaths_total", model=name) for name in "ab"] == [1, 0]
    workers["b"].kill()
    wait_for(lambda: server.http.get("/health").status_code == 503)

    (tmp_path / "unloadable").unlink()
    for name, job in jobs.items():
        (tmp_path / f"free hold {name}").touch()
        assert completes(server, job)


def test_a_model_that_fails_to_load_stops_the_server_and_is_named(serve):
    server = serve({"a": {}, "b": {"model_path": "refused"}}).start()
    assert server.process.wait(PATIENCE) == 2
    assert server.log.splitlines()[-1] == "impasto: error: models.b.vae_path: cannot be loaded"


def test_each_model_has_its_own_replicas_and_is_drained(serve, tmp_path):
    server = serve({"fixed": {"dp_size": 2}, "scaled": {"max_replicas": 2}}).start().ready()

    def ready():
        return [server.metric("replicas", model=name, state="ready") for name in ("fixed", "scaled")]

    assert ready() == [2, 1]
    jobs = [create(server, "hold queued", model="scaled") for _ in range(12)] + [create(server, "hold")]
    wait_for(lambda: ready() == [2, 2])
    assert "[scaled] Adding a replica" in server.log
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: set(statuses(server).values()) == {"draining"})
    assert server.http.get("/health").status_code == 503
    (tmp_path / "free hold").touch()
    assert completes(server, jobs[-1]) and status(server, jobs[0]) == "queued"
    (tmp_path / "free hold queued").touch()
    assert server.process.wait(PATIENCE) == 0
    server = serve({"other": {}}).start().ready()
    assert {status(server, job) for job in jobs} == {"completed"}


def test_stored_jobs_follow_their_models_through_a_kill_and_an_edit(serve, tmp_path):
    server = serve({"kept": {}, "old": {}, "dropped": {}}).start().ready()
    jobs = [create(server, "hold", model=name) for name in ("kept", "old", "dropped", "dropped")]
    kept, renamed, dropped, deleted = jobs
    for job in jobs:
        running(server, job)
    server.stop()
    (tmp_path / "free hold").touch()

    server = serve({"new": {"model_alias": "old"}, "kept": {}}).start().ready()
    assert completes(server, kept) and completes(server, renamed)
    assert [server.metric("jobs_total", model=name, outcome="completed") for name in ("new", "kept")] == [1, 1]
    assert [job["id"] for job in server.http.get("/v1/videos?model=new").json()["data"]] == [renamed["id"]]
    waiting = server.http.get(f"/v1/videos/{dropped['id']}").json()
    assert waiting["status"] == "queued" and "its model, dropped, is not served" in waiting["warnings"][0]
    assert f"{dropped['id']} waits" in server.log
    assert server.http.delete(f"/v1/videos/{deleted['id']}").status_code == 200
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0

    assert serve({"dropped": {"model_path": "refused"}}).start().process.wait(PATIENCE) == 2
    server = serve({"dropped": {}}).start().ready()
    assert completes(server, dropped) and status(server, deleted) == "gone"


def test_a_job_fails_when_its_model_has_been_gone_for_the_time_of_retention(serve):
    server = serve({"dropped": {}}).start().ready()
    job = create(server, "hold")
    server.stop()
    server = serve({"other": {}}, "--retention-hours", 1e-4).start().ready()
    wait_for(lambda: re.search(f"{job['id']} failed: the job was for dropped", server.log))
    wait_for(lambda: status(server, job) == "gone")


def test_the_state_folder_of_one_model_opens_with_its_jobs_and_keys(serve, echo, tmp_path):
    single = echo(model="org/echo").start().ready()
    done, waiting = create(single, "done", key="k"), create(single, "hold")
    assert completes(single, done)
    single.stop()
    (tmp_path / "free hold").touch()

    server = serve({"first": {}, "mine": {"model_path": "org/echo"}}).start().ready()
    assert completes(server, done) and completes(server, waiting)
    assert server.metric("jobs_total", model="mine") == 1 and create(server, "done", key="k")["id"] == done["id"]
    assert len(server.http.get("/v1/videos?model=mine").json()["data"]) == 2


def test_the_default_state_folder_of_the_last_single_model_moves_with_it_into_a_file(serve, echo, tmp_path):
    older, last = echo(model="older"), echo(model="org/last")
    port = older.port

    def start(server):
        """Start it on the common port, with no --state-dir."""
        flag = server.command.index("--state-dir")
        server.command[flag : flag + 2] = ["--port", str(port)]
        server.env["XDG_STATE_HOME"] = str(tmp_path)
        server.http.base_url = older.url
        return server.start().ready()

    start(older).stop()
    job = create(start(last), "hold")
    last.stop()
    (tmp_path / "free hold").touch()

    server = start(serve({"older": {}, "mine": {"model_path": "org/last"}}))
    assert completes(server, job) and f"older-{port}, which was used before" in server.log
    server.stop()
    assert completes(start(serve({"older": {}})), job)  # an edit of the file keeps the folder
    assert sorted(os.listdir(tmp_path / "impasto")) == [f"models-{port}", f"older-{port}"]


def test_a_state_folder_in_use_is_not_moved(tmp_path):
    with closing(StateFolder(tmp_path / "old")), pytest.raises(ImpastoError, match="another server is using"):
        take_over_latest([tmp_path / "old"], tmp_path / "new")
    assert os.listdir(tmp_path) == ["old"]
