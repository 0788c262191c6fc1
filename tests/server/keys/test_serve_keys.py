"""Servers with several keys: who may use each route, what each key sees, and the order in which they are served."""

import importlib
import json
import pkgutil
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import APIRouter
from fastapi.routing import APIRoute

from impasto.server import routes

from echo_server import create, echo_models_server, workers_of
from graph_server import GraphServer, recording, write_graph
from helpers import PROMPT
from serving import Server, finished, refusal, wait_for

KEYS = {"design": "sk-design", "web-app": "sk-web", "ops": "sk-ops", "admin": "sk-root", "": "sk-old"}
FILE = "keys: {design: sk-design, web-app: {key_env: WEB_KEY, weight: 2}, ops: {key: sk-ops, admin: true}}"
# Every route must be here. A route that is "own" shows and changes only what belongs to the caller.
ACCESS = {
    "public": {"GET /health", "HEAD /health"},
    "shared": {
        *("GET /", "GET /docs", "GET /docs.css", "GET /metrics"),
        *("GET /v1/models", "GET /v1/models/{model}", "GET /v1/model_info", "GET /v1/list_loras"),
    },
    "own": {
        *("GET /v1/key", "GET /playground/session"),
        *("POST /v1/images/generations", "POST /v1/images/edits", "GET /v1/images/{id}/content"),
        *("POST /v1/images/jobs", "GET /v1/images/jobs", "GET /v1/images/jobs/{id}", "DELETE /v1/images/jobs/{id}"),
        *("POST /v1/videos", "POST /v1/videos/sync", "GET /v1/videos", "GET /v1/videos/{id}"),
        *("GET /v1/videos/{id}/content", "DELETE /v1/videos/{id}"),
        *("POST /v1/audio/generate", "POST /v1/audio/speech", "POST /v1/audio/transcriptions"),
        *("GET /v1/audio/voices", "POST /v1/audio/voices", "DELETE /v1/audio/voices/{voice}"),
        *("POST /v1/chat/completions", "POST /v1/graph/run"),
    },
    "none": {"GET /playground/sign-out"},  # it refuses every key, so that a browser forgets its own
    "admin": {
        *("POST /sleep", "POST /wake_up", "POST /v1/set_lora"),
        *("GET /v1/loras", "POST /v1/loras", "DELETE /v1/loras/{name}"),
        *("GET /v1/plans", "POST /v1/plans", "DELETE /v1/plans/{name}"),
    },
}


def with_keys(server, folder):
    (folder / "keys.yaml").write_text(FILE)
    server.command += ["--api-keys", str(folder / "keys.yaml")]
    server.env |= {"WEB_KEY": KEYS["web-app"], "IMPASTO_ADMIN_KEY": KEYS["admin"]}
    return server


def call(server, name, route, headers=None, **request):
    """Send "METHOD PATH" with the key of this name."""
    headers = {"Authorization": f"Bearer {KEYS[name]}"} | (headers or {})
    return server.http.request(*route.split(), headers=headers, **request)


def listed(server, name, path, **params):
    return [job["id"] for job in call(server, name, f"GET {path}", params={"limit": 100} | params).json()["data"]]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A server that has every route: the echo service, the echo graph, and a graph that counts."""
    folder, voice, counter = map(tmp_path_factory.mktemp, ("team", "voice", "counter"))
    with GraphServer(voice).http:  # which writes the graph's file
        pass
    counting = write_graph(counter, {"stages": [{"name": "count", "factory": "echo_graph.count", "terminal": True}]})
    models = {"echo": {}, "voice": {"graph": str(voice / "echo_graph.yaml")}, "counter": {"graph": str(counting)}}
    with with_keys(echo_models_server(folder, models, "--max-queue-size", 32, key=KEYS[""]), folder) as server:
        server.folder, server.voice_folder = folder, voice
        yield server


def test_every_route_has_a_class(team):
    paths = team.http.get("/openapi.json").json()["paths"]
    found = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    for module in pkgutil.iter_modules(routes.__path__):
        members = vars(importlib.import_module(f"{routes.__name__}.{module.name}")).values()
        for route in (route for router in members if isinstance(router, APIRouter) for route in router.routes):
            if isinstance(route, APIRoute) and not route.include_in_schema:
                found |= {f"{method} {route.path}" for method in route.methods}
    assert found == set().union(*ACCESS.values())


@pytest.mark.parametrize("access", ACCESS)
def test_each_route_lets_in_only_its_class(team, access):
    for route in (re.sub("{.*}", "x", route) for route in ACCESS[access]):
        stranger = call(team, "", route, {"Authorization": "Bearer sk-wrong"})
        assert stranger.status_code == (200 if access == "public" else 401), route
        for name in ("design", "", "ops", "admin"):
            status = call(team, name, route, json={"no_such_option": 1}).status_code  # the body stops any change
            assert (status == 401) == (access == "none"), (route, name)
            assert (status == 403) == (access == "admin" and name in ("design", "")), (route, name)


def test_an_admin_sleeps_and_wakes_the_server(team):
    assert refusal(call(team, "design", "POST /sleep?model=echo"), 403)["code"] == "admin_key_required"
    assert call(team, "ops", "POST /sleep?model=echo").json()["status"] == "asleep"
    assert call(team, "admin", "POST /wake_up?model=echo").json()["status"] == "ok"


def test_a_key_is_told_its_name_by_bearer_or_basic(team):
    assert call(team, "web-app", "GET /v1/key").json() == dict(object="key", name="web-app", admin=False, weight=2)
    assert call(team, "", "GET /v1/key").json()["name"] is None
    assert team.http.get("/v1/key", auth=("design", KEYS["ops"])).json() == call(team, "ops", "GET /v1/key").json()
    from_a_page = team.http.post("/sleep", auth=("", KEYS["ops"]), headers={"Sec-Fetch-Site": "cross-site"})
    assert refusal(from_a_page, 403)["code"] == "cross_origin"


def test_names_are_logged_and_keys_go_nowhere(team):
    shown = call(team, "design", "GET /v1/models").text + team.http.get("/metrics").text
    wait_for(lambda: re.search(r"GET /v1/models 200 .* key=design", team.log), "the request's line")
    shown += team.log + str([(process.environ(), process.cmdline()) for process in team.worker.parent().children(True)])
    assert not [key for key in KEYS.values() if key in shown]


@pytest.mark.parametrize(("task", "path"), [("video", "/v1/videos"), ("image", "/v1/images/jobs")])
def test_anothers_job_is_like_one_that_never_existed(team, task, path):
    prompt = f"hold {task}"
    id = call(team, "design", f"POST {path}", json={"prompt": prompt}).json()["id"]
    never = id[:-8] + "0" * 8

    def check():
        uses = [route for route in ACCESS["own"] if "{id}" in route]
        uses += [f"GET /v1/{task}s/{{id}}/content?variant={variant}" for variant in ("preview", "thumbnail")]
        for name in ("web-app", "ops", ""):
            for route in uses:
                theirs, missing = (call(team, name, route.format(id=each)) for each in (id, never))
                assert theirs.status_code in (400, 404) and theirs.text.replace(id, never) == missing.text, route
            assert id not in listed(team, name, path) + listed(team, name, path, after=f"{task}_{'f' * 32}")
        assert listed(team, "design", path)[0] == id

    workers_of(team.folder, prompt)
    check()
    (team.folder / f"free {prompt}").touch()
    wait_for(lambda: call(team, "design", f"GET {path}/{id}").json()["status"] == "completed", "the job")
    check()
    assert call(team, "design", f"GET /v1/{task}s/{id}/content").text.startswith(prompt)
    assert call(team, "design", f"DELETE {path}/{id}").json()["deleted"]


def test_the_url_of_an_image_needs_the_key_that_made_it(team):
    reply = call(team, "design", "POST /v1/images/generations", json={"prompt": "a", "response_format": "url"})
    url = reply.json()["data"][0]["url"]
    assert [call(team, name, f"GET {url}").status_code for name in ("design", "web-app")] == [200, 404]


def test_an_idempotency_key_is_each_keys_own_in_flight_and_stored(team):
    def send(name):
        body = {"prompt": "hold twice", "seed": len(name)}
        return call(team, name, "POST /v1/videos/sync", {"Idempotency-Key": "same"}, json=body).text

    with ThreadPoolExecutor() as threads:
        replies = threads.map(send, ("design", "ops"))
        workers_of(team.folder, "hold twice", 2)
        (team.folder / "free hold twice").touch()
        assert list(replies) == [send("design"), send("ops")] == ["hold twice 6;", "hold twice 3;"]
    assert len(workers_of(team.folder, "hold twice")) == 2


def test_a_voice_and_its_name_are_each_keys_own(team):
    def upload(name, pitch):
        form = {"data": {"name": "narrator", "consent": "yes"}, "files": {"audio_sample": recording(pitch)}}
        return call(team, name, "POST /v1/audio/voices", **form)

    def speak(name, voice):
        return call(team, name, "POST /v1/audio/speech", json={"input": "a", "voice": voice})

    id = upload("design", 300).json()["id"]
    assert call(team, "ops", "GET /v1/audio/voices").json()["uploaded_voices"] == []
    for word in (id, "narrator"):
        assert "there is no voice" in refusal(speak("ops", word))["message"]
        refusal(call(team, "ops", f"DELETE /v1/audio/voices/{word}"), 404)
    assert [upload(name, 600).status_code for name in ("design", "ops")] == [409, 200]
    for name, pitch in (("design", 300), ("ops", 600)):
        assert speak(name, "narrator").status_code == 200
        assert json.loads((team.voice_folder / "request.json").read_text())["ref_audio"]["pitch"] == pitch


def test_a_key_that_fills_the_queue_does_not_lock_out_another(team):
    replies = [call(team, "design", "POST /v1/videos", json={"prompt": "hold all"}) for _ in range(26)]
    assert refusal(replies.pop(), 429)["code"] == "queue_full"
    assert call(team, "ops", "POST /v1/videos/sync", json={"prompt": "one", "seed": 1}).text == "one 1;"
    for reply in replies:
        assert call(team, "design", f"DELETE /v1/videos/{reply.json()['id']}").status_code == 200


def test_a_graph_serves_a_second_key_ahead_of_the_first_keys_backlog(team):
    cards = {card["id"]: card for card in team.http.get("/v1/models").json()["data"]}
    assert (cards["voice"]["concurrency"], cards["counter"]["concurrency"]) == (8, 1)

    def count(name):
        payload = {"to": 1, "name": name, "log": str(log)}
        return call(team, name, "POST /v1/graph/run", json={"input": payload}).status_code

    log, replies = team.folder / "counted", []
    with ThreadPoolExecutor(21) as threads:
        try:
            for names in (["design"] * 20, ["ops"]):
                replies.extend(threads.submit(count, name) for name in names)
                wait_for(lambda: team.metric("queue_jobs", model="counter") == len(replies), "the jobs to be queued")
        finally:
            log.touch()
        assert {each.result() for each in replies} == {200}
    assert log.read_text().split().index("ops") <= 2  # the graph had been sent two of the backlog


def test_keys_are_added_and_revoked_without_a_restart(team):
    def reload(text, line):
        (team.folder / "keys.yaml").write_text(text)
        before = team.log.count(line)
        team.process.send_signal(signal.SIGHUP)
        wait_for(lambda: team.log.count(line) > before, "the keys to be read")
        keys = ("sk-design", "sk-new", "sk-web")
        return [team.http.get("/v1/key", auth=("", key)).json().get("name") for key in keys]

    assert reload("keys: {design: sk-new: x}", "The keys are unchanged") == ["design", None, "web-app"]
    assert reload(FILE.replace("sk-design", "sk-new"), "Read --api-keys again") == [None, "design", "web-app"]
    assert reload(FILE, "Read --api-keys again") == ["design", None, "web-app"] and "sk-new" not in team.log


def test_old_jobs_stay_with_the_old_key_and_owners_survive_a_kill(echo, tmp_path):
    with echo(key=KEYS[""]) as before:
        old = finished(before, create(before, "old")["id"])["id"]
    with with_keys(echo(key=KEYS[""]), tmp_path) as server:
        id = call(server, "design", "POST /v1/videos", json={"prompt": "hold on"}).json()["id"]
        workers_of(tmp_path, "hold on")
        server.stop()
        (tmp_path / "free hold on").touch()
        server.start().ready()
        wait_for(lambda: call(server, "design", f"GET /v1/videos/{id}/content").status_code == 200, "the job")
        assert [listed(server, name, "/v1/videos") for name in ("", "design", "ops")] == [[old], [id], []]


def test_an_admin_key_alone_guards_only_the_admins_routes(echo):
    with echo("--admin-api-key", KEYS["admin"]) as server:
        assert create(server, "open") and refusal(server.http.post("/sleep"), 403)["code"] == "admin_key_required"
        assert refusal(server.http.get("/v1/videos", headers={"Host": "example.com"}), 403)["code"] == "unknown_host"
        assert call(server, "admin", "POST /sleep").json()["status"] == "asleep"


def test_an_engine_finishes_one_keys_image_ahead_of_anothers_backlog(tmp_path):
    def submit(name, **fields):
        body = {"prompt": PROMPT, "num_inference_steps": 20} | fields
        return call(server, name, "POST /v1/images/jobs", json=body).json()["id"]

    def completed(name):
        jobs = call(server, name, "GET /v1/images/jobs", params={"limit": 100}).json()["data"]
        return [job["id"] for job in jobs if job["status"] == "completed"]

    def stored_at(id):
        return (server.state_dir / "job-outputs" / id / "0.png").stat().st_mtime_ns

    with with_keys(Server(tmp_path, "demo", key=KEYS[""]), tmp_path) as server:
        assert call(server, "ops", "POST /sleep").status_code == 200  # so that the backlog is whole before any runs
        for _ in range(60):
            submit("design", priority=5)
        submit("web-app")
        assert call(server, "ops", "POST /wake_up").status_code == 200
        (image,) = wait_for(lambda: completed("web-app"), "the one image")
        assert sum(stored_at(id) <= stored_at(image) for id in completed("design")) <= 10

        def small_batches():
            return server.metric("batch_size_bucket", le="2")  # a step with CFG has two calls

        wait_for(lambda: server.metric("active_runs") >= 8, "a large batch")
        before = small_batches()
        submit("web-app")
        wait_for(lambda: len(completed("web-app")) == 2, "the second image")
        assert small_batches() - before >= 20
