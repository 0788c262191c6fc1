"""Who may add a LoRA or a plan, which workers it reaches, and what outlives a restart, with the echo service."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from admin_client import ADMIN, ADMIN_FLAGS, add, added, delete, holders, statuses

from echo_server import SYNC, completes, create, echo_models_server, echo_server, replica_counts, worker_of
from serving import PATIENCE, finished, refusal, wait_for


def workers(server):
    return {child.pid for child in psutil.Process(server.process.pid).children()}


def offered(server, **query):
    return {lora["name"]: lora["scale"] for lora in server.http.get("/v1/list_loras", params=query).json()["data"]}


def lora_file(folder, name, text="weights"):
    (file := folder / f"{name}.safetensors").write_text(text)
    return file


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A server with two replicas. Each test leaves it without additions."""
    marks = tmp_path_factory.mktemp("pair")
    with echo_server(marks, *ADMIN_FLAGS, "--dp-size", 2, "--plan", "high=exact", key="client") as server:
        server.marks = marks
        yield server


def stored(server):
    return list(server.state_dir.glob("added/*"))


@pytest.mark.parametrize("key", [None, "shared"])
def test_a_server_without_an_admin_key_names_the_flag(echo, tmp_path, key):
    file = lora_file(tmp_path, "ink")
    with echo(key=key) as server:
        for kind in ("loras", "plans"):
            for method, path in (("POST", kind), ("GET", kind), ("DELETE", f"{kind}/ink")):
                reply = server.http.request(method, f"/v1/{path}", json={"name": "ink", "path": str(file)})
                assert "--admin-key" in refusal(reply, 403)["message"]
        error = refusal(server.http.post("/v1/set_lora", json={"lora_nickname": "ink", "lora_path": str(file)}))
        assert error["param"] == "lora_path" and "--admin-key" in error["message"]
        assert not holders(tmp_path, "ink")


def test_a_client_s_key_adds_nothing(pair):
    body = {"name": "ink", "path": str(lora_file(pair.marks, "ink"))}
    for method, path in (("POST", "loras"), ("POST", "plans"), ("GET", "loras"), ("DELETE", "plans/ink")):
        assert refusal(pair.http.request(method, f"/v1/{path}", json=body), 403)["code"] == "admin_key_required"
    assert not holders(pair.marks, "ink")


@pytest.mark.parametrize(
    ("kind", "body", "param"),
    [
        ("loras", {"name": "a"}, "file"),
        ("loras", {"name": "a", "file": "/etc/hostname"}, "file"),
        ("loras", {"name": "a", "file": "b", "path": "c"}, "path"),
        ("loras", {"name": "../a", "path": "b"}, "name"),
        ("loras", {"name": "a", "path": "/no/such/file.safetensors"}, "path"),
        ("loras", {"name": "a", "path": "/a\0b"}, "path"),
        ("loras", {"name": "a", "path": "b", "scale": 101}, "scale"),
        ("plans", {"name": "a", "path": "/"}, "path"),
        ("plans", {"name": "a", "path": "b", "scale": 1}, "scale"),
    ],
)
def test_a_bad_body_is_refused_by_its_field(pair, kind, body, param):
    assert refusal(pair.http.post(f"/v1/{kind}", json=body, headers=ADMIN))["param"] == param
    assert not stored(pair)


def test_it_reaches_every_replica_or_none(pair):
    error = refusal(add(pair, "loras", "ink", str(min(workers(pair))).encode()))
    assert (error["param"], error["message"]) == ("file", "file: does not fit this model")
    wait_for(lambda: not holders(pair.marks, "ink"), "the other replica to forget it")
    assert offered(pair) == statuses(pair, "loras") == {} and not stored(pair)

    assert added(pair, "loras", "ink", b"weights", scale=0.5)["status"] == "ready"
    assert holders(pair.marks, "ink").keys() == workers(pair) and offered(pair) == {"ink": 0.5}
    assert delete(pair, "loras", "ink").json()["deleted"]
    wait_for(lambda: not holders(pair.marks, "ink"), "the replicas to forget it")
    assert offered(pair) == {} and not stored(pair)


def test_a_name_is_given_once(pair):
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: add(pair, "plans", "low", b"plan").status_code, range(4)))
    assert sorted(replies) == [200, 409, 409, 409] and len(stored(pair)) == 1
    for name in ("high", "auto", "exact"):
        assert refusal(add(pair, "plans", name, b"plan"), 409)["code"] == "name_in_use"
        assert "flag" in refusal(delete(pair, "plans", name), 404)["message"]
    assert delete(pair, "plans", "low").status_code == 200
    refusal(delete(pair, "plans", "low"), 404)


def test_no_more_are_on_by_default_than_a_request_can_use(pair):
    names = [f"style{number}" for number in range(17)]
    for name in names[:16]:
        added(pair, "loras", name, b"weights", scale=1)
    assert refusal(add(pair, "loras", names[16], b"weights", scale=1))["param"] == "scale"
    added(pair, "loras", names[16], b"weights")
    assert all(delete(pair, "loras", name).status_code == 200 for name in names)


def test_it_is_not_deleted_under_an_unfinished_job(pair):
    added(pair, "loras", "ink", b"weights")
    added(pair, "plans", "fast", b"plan")
    job = create(pair, "hold stored", lora="ink")
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(pair.http.post, SYNC, json={"prompt": "hold awaited", "quality": "fast"})
        try:
            worker_of(pair.marks, "hold awaited")
            assert refusal(delete(pair, "loras", "ink"), 409)["code"] == "in_use"
            assert refusal(delete(pair, "plans", "fast"), 409)["code"] == "in_use"
        finally:
            (pair.marks / "free hold awaited").touch()
        assert waiter.result().status_code == 200
    assert delete(pair, "plans", "fast").status_code == 200
    pair.http.delete(f"/v1/videos/{job['id']}")
    assert delete(pair, "loras", "ink").status_code == 200


def test_set_lora_adds_all_of_its_paths_or_none(pair):
    def set_lora(names, paths):
        body = {"lora_nickname": names, "lora_path": [path and str(path) for path in paths], "strength": 0.7}
        return pair.http.post("/v1/set_lora", json=body, headers=ADMIN)

    ink, oil, bad = lora_file(pair.marks, "ink"), lora_file(pair.marks, "oil"), lora_file(pair.marks, "bad", "bad")
    assert refusal(set_lora(["ink", "oil"], [ink, bad]))["param"] == "lora_path" and not stored(pair)
    for names, paths in (["ink"], [ink]), (["ink"], [ink]), (["ink", "oil"], [None, oil]):
        assert set_lora(names, paths).status_code == 200 and offered(pair) == dict.fromkeys(names, 0.7)
    assert refusal(set_lora(["ink"], [oil]), 409)["param"] == "lora_nickname"

    added(pair, "loras", "wax", b"weights", scale=0.2)
    assert offered(pair) == {"ink": 0.7, "oil": 0.7, "wax": 0.2}
    for name in ("ink", "oil", "wax"):
        assert delete(pair, "loras", name).status_code == 200
    assert pair.http.post(SYNC, json={"prompt": "plain"}).status_code == 200 and offered(pair) == {}


def test_later_workers_have_it_before_their_first_job(echo, tmp_path):
    with echo(*ADMIN_FLAGS, "--max-replicas", 2, key="client") as server:
        added(server, "loras", "ink", b"weights")
        job = create(server, "hold first", lora="ink")
        worker_of(tmp_path, "hold first").kill()
        assert worker_of(tmp_path, "hold first", attempt=2).pid in holders(tmp_path, "ink")

        jobs = [job, *(create(server, "hold queued", lora="ink") for _ in range(12))]
        wait_for(lambda: replica_counts(server) == {"ready": 2}, "the autoscaler")
        assert workers(server) <= holders(tmp_path, "ink").keys()
        for prompt in ("hold first", "hold queued"):
            (tmp_path / f"free {prompt}").touch()
        assert all(completes(server, each) for each in jobs)


def test_a_restart_keeps_what_loads_and_reports_the_rest(echo, tmp_path):
    files = {name: lora_file(tmp_path, name) for name in ("kept", "gone", "deadly")}
    with echo(*ADMIN_FLAGS, key="client") as server:
        for name, source in (files | {"copied": b"weights", "damaged": b"weights"}).items():
            added(server, "loras", name, source)
        added(server, "plans", "low", b"plan")
        resumed, lost = create(server, "hold", lora="copied", quality="low"), create(server, "hold", lora="gone")
    files["gone"].unlink()
    files["deadly"].write_text("crash")
    (damaged,) = server.state_dir.glob("added/*/damaged.safetensors")
    damaged.with_name("record.json").write_text("{")
    (interrupted := server.state_dir / "added" / ("0" * 32)).mkdir()

    with echo(*ADMIN_FLAGS, "--plan", "low=exact", key="client") as server:
        assert statuses(server, "loras") == {"kept": "ready", "gone": "failed", "deadly": "failed", "copied": "ready"}
        assert statuses(server, "plans") == {"low": "failed"} and offered(server).keys() == {"kept", "copied"}
        for words in ("LoRA gone, added", "LoRA deadly, added", "plan low, added", damaged.parent.name):
            assert words in server.log
        assert damaged.exists() and not interrupted.exists()
        assert "no longer loads" in refusal(server.http.post(SYNC, json={"prompt": "a", "lora": "gone"}))["message"]
        refusal(delete(server, "plans", "low"), 409)  # the stored job keeps the plan that it named
        (tmp_path / "free hold").touch()
        assert completes(server, resumed) and finished(server, lost["id"])["status"] == "failed"
        assert delete(server, "plans", "low").status_code == delete(server, "loras", "deadly").status_code == 200

    lora_file(tmp_path, "gone")
    moved = shutil.move(server.state_dir, tmp_path / "moved")
    with echo(*ADMIN_FLAGS, key="client").start("--state-dir", moved) as server:
        assert statuses(server, "loras") == dict.fromkeys(("kept", "gone", "copied"), "ready")

    record = next(moved.glob("added/*/copied.safetensors")).with_name("record.json")
    record.write_text(json.dumps({"version": 99}))
    server = echo(*ADMIN_FLAGS).start("--state-dir", moved)
    assert server.process.wait(PATIENCE) and "version 99" in server.log and "upgrade" in server.log


def test_a_job_and_a_new_worker_wait_for_a_state_folder_that_has_gone_with_an_upload(echo, tmp_path):
    with echo(*ADMIN_FLAGS, key="client") as server:
        added(server, "loras", "ink", b"weights")
        server.http.post("/sleep", headers=ADMIN).raise_for_status()
        job = create(server, "word", lora="ink")
        away = server.state_dir.rename(tmp_path / "away")
        next(tmp_path.glob("added *")).unlink()  # so that the worker refuses the job, as one that reads the file does
        server.http.post("/wake_up", headers=ADMIN)
        wait_for(lambda: f"{job['id']} is delayed" in server.log, "the job to wait")
        server.worker.kill()
        wait_for(lambda: "did not start" in server.log or "is not served" in server.log, "a worker to miss the file")
        away.rename(server.state_dir)
        assert completes(server, job) and statuses(server, "loras") == {"ink": "ready"}


def test_a_passing_shortage_in_a_new_worker_does_not_fail_an_addition(echo, tmp_path):
    with echo(*ADMIN_FLAGS, key="client") as server:
        added(server, "loras", "ink", b"weights")
        (shortage := tmp_path / "no descriptors at add").touch()
        server.worker.kill()
        wait_for(lambda: not shortage.exists(), "a new worker to meet the shortage")
        assert completes(server, create(server, "word", lora="ink"))
        assert statuses(server, "loras") == {"ink": "ready"}


def test_each_model_has_its_own(tmp_path):
    with echo_models_server(tmp_path, {"a": {}, "b": {}}, *ADMIN_FLAGS, key="client") as server:
        assert added(server, "loras", "ink", b"weights", model="b")["model"] == "b"
        assert (offered(server, model="a"), offered(server, model="b")) == ({}, {"ink": 0})
        refusal(delete(server, "loras", "ink", model="a"), 404)
    with echo_models_server(tmp_path, {"a": {}}, *ADMIN_FLAGS, key="client") as server:
        assert statuses(server, "loras") == {} and "ink is for b, which is not served" in server.log
    with echo_models_server(tmp_path, {"c": {"model_alias": ["b"]}}, *ADMIN_FLAGS, key="client") as server:
        assert offered(server, model="c") == {"ink": 0}


def test_a_model_that_is_unloaded_takes_one_and_has_it_after_a_reload(tmp_path):
    def unload_a():
        assert server.http.post(SYNC, json={"model": "b", "prompt": "word"}).status_code == 200
        assert server.http.get("/health?model=a").json()["residency"] == "unloaded"

    models = {"a": {"model_path": "14gb"}, "b": {"model_path": "14gb"}}  # one fits at a time, and none in host memory
    with echo_models_server(tmp_path, models, *ADMIN_FLAGS, "--max-host-memory-gb", 1) as server:
        unload_a()
        added(server, "loras", "ink", b"weights", model="a")
        unload_a()
        assert offered(server, model="a") == {"ink": 0}
        assert server.http.post(SYNC, json={"model": "a", "prompt": "word", "lora": "ink"}).status_code == 200
        assert len(holders(tmp_path, "ink")) == 2
        unload_a()
        assert delete(server, "loras", "ink", model="a").status_code == 200


def test_an_upload_for_two_experts_needs_its_target(echo):
    with echo(*ADMIN_FLAGS, model="experts") as server:
        assert refusal(add(server, "loras", "ink", b"weights"))["param"] == "target"
        added(server, "loras", "ink", b"weights", target="transformer_2")
