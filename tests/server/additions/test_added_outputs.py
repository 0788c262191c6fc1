"""LoRAs and plans that are added to a real model, against stock diffusers."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from admin_client import ADMIN, ADMIN_FLAGS, add, added, delete, statuses
from gate_accelerator import GATE_FLAGS
from PIL import Image
from stand_ins import OfflineHub

from impasto.accelerators.forecast.plan import Plan

from helpers import PROMPT, STANDARD_CALL, psnr, stock
from loading import own_pipeline, write_lora
from serving import Server, ended, image_of, refusal, wait_for

pytestmark = pytest.mark.long

ROUTE = "/v1/images/generations"


@pytest.fixture(scope="module")
def files(tmp_path_factory, folder, demo):
    files, pipe = tmp_path_factory.mktemp("private files"), own_pipeline(folder("demo"))
    for seed, name in enumerate(("flag", "ink", "oil")):
        write_lora(files / f"{name}.safetensors", pipe, seed)
    target = demo.processor.target(demo.processor.admit({"prompt": PROMPT, "num_inference_steps": 12}))
    plan = Plan(fitted_for=target, steps=12, first_loop=12, computed=[0, 1, 5, 9])
    plan.save(files / "plan.json")
    plan.model_copy(update={"fitted_for": target.model_copy(update={"fingerprint": "0" * 16})}).save(
        files / "other.json"
    )
    return files


@pytest.fixture(scope="module")
def expected(files, folder):
    """Return a function that gives stock's image with these LoRAs at these scales."""
    pipe = own_pipeline(folder("demo"))
    for name in ("flag", "ink", "oil"):
        pipe.load_lora_weights(files / f"{name}.safetensors", adapter_name=name)

    def run(**scales):
        pipe.set_adapters(list(scales or ["ink"]), list(scales.values()) or [0])
        return stock(pipe, 1, **STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=3))[0]

    return run


@pytest.fixture(scope="module")
def server(files):
    with pytest.MonkeyPatch.context() as patch:
        shutil.copy(files / "oil.safetensors", OfflineHub(files / "hub", patch).repository("studio/styles"))
    env = {"HF_HUB_CACHE": str(files / "hub"), "HF_HUB_OFFLINE": "1", "MARKS": str(files)}
    flags = ["--lora-path", files / "flag.safetensors", "--lora-scale", 0, "--plan", f"flag={files / 'plan.json'}"]
    with Server(files, "demo", *flags, *ADMIN_FLAGS, *GATE_FLAGS, key="client", env=env) as server:
        yield server


def generate(server, **fields):
    return server.client.images.generate(prompt=PROMPT, extra_body={"seed": 1, "num_inference_steps": 3} | fields)


def image(server, **fields):
    return np.asarray(image_of(generate(server, **fields).data[0]))


def card(server):
    return server.http.get("/v1/models").json()["data"][0]


def test_added_loras_match_stock_and_leave_a_running_job_alone(server, files, expected):
    (hold := files / "hold 0").touch()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(image, server, accelerators={"gate": {"repeats": True}})
        try:
            wait_for(lambda: server.metric("active_runs"))
            added(server, "loras", "ink", (files / "ink.safetensors").read_bytes(), scale=0.5)
            added(server, "loras", "oil", files, weight_name="oil.safetensors", target="transformer")
            assert not running.done()
        finally:
            hold.unlink()
        assert psnr(running.result(), expected()) > 60
    loras = [{"name": "ink", "scale": 0.5}, {"name": "oil", "scale": 0, "target": "transformer"}]
    assert card(server)["loras"][1:] == server.http.get("/v1/list_loras").json()["data"][1:] == loras
    assert psnr(expected(ink=0.5), expected()) < 45 and psnr(image(server), expected(ink=0.5)) > 60
    mixed = generate(server, lora=["oil", {"name": "flag", "scale": -0.3}]).data[0]
    assert psnr(np.asarray(image_of(mixed)), expected(oil=1, flag=-0.3)) > 60
    assert "private" not in json.dumps([image_of(mixed).info, server.http.get("/v1/loras", headers=ADMIN).json()])

    assert delete(server, "loras", "ink").status_code == delete(server, "loras", "oil").status_code == 200
    assert refusal(server.http.post(ROUTE, json={"prompt": PROMPT, "lora": "ink"}))["param"] == "lora"
    assert psnr(image(server), expected()) > 60
    added(server, "loras", "ink", files / "oil.safetensors")  # the name now stands for other weights
    assert psnr(image(server, lora="ink"), expected(oil=1)) > 60
    delete(server, "loras", "ink")


@pytest.mark.parametrize(
    ("path", "fields"), [("studio/styles", {"weight_name": "oil.safetensors"}), ("studio/styles/oil.safetensors", {})]
)
def test_a_lora_from_the_hub_matches_stock(server, expected, path, fields):
    added(server, "loras", "hub", path, **fields)
    assert psnr(image(server, lora="hub"), expected(oil=1)) > 60
    assert delete(server, "loras", "hub").status_code == 200


def test_a_second_name_for_a_lora_cannot_be_on_by_default(server, files, expected):
    added(server, "loras", "first", files / "ink.safetensors", scale=0.5)
    for name in ("ink", "flag"):
        assert refusal(add(server, "loras", "second", files / f"{name}.safetensors", scale=1))["param"] == "scale"
    assert psnr(image(server), expected(ink=0.5)) > 60
    assert delete(server, "loras", "first").status_code == 200


def test_an_added_plan_runs_as_one_from_a_flag(server, files):
    copy = files / "copy.json"
    copy.write_bytes((files / "plan.json").read_bytes())
    assert added(server, "plans", "low", copy)["steps"] == 12
    copy.unlink()
    flag, low = card(server)["plans"]
    assert low == flag | {"name": "low"}
    ours, theirs = (generate(server, quality=name, num_inference_steps=None) for name in ("low", "flag"))
    assert (ours.denoiser_calls_computed, ours.denoiser_calls_total, ours.warnings) == (8, 24, [])
    np.testing.assert_array_equal(*(np.asarray(image_of(reply.data[0])) for reply in (ours, theirs)))
    assert "low" in refusal(server.http.post(ROUTE, json={"prompt": PROMPT, "quality": "lo"}))["message"]
    assert delete(server, "plans", "low").status_code == 200
    assert generate(server, quality="low").denoiser_calls_computed == 6


def test_a_job_that_was_accepted_earlier_keeps_the_meaning_of_its_quality(server, files):
    server.http.post("/sleep", headers=ADMIN)
    try:
        body = {"prompt": PROMPT, "quality": "low", "num_inference_steps": 12}
        job = server.http.post("/v1/images/jobs", json=body).json()
        added(server, "plans", "low", files / "plan.json")
    finally:
        server.http.post("/wake_up", headers=ADMIN)
    wait_for(lambda: server.http.get(f"/v1/images/jobs/{job['id']}").json()["status"] == "completed")
    assert server.http.get(f"/v1/images/jobs/{job['id']}").json()["denoiser_calls_computed"] == 24
    delete(server, "plans", "low")


def test_a_file_that_does_not_fit_changes_nothing(server, files, expected):
    tensors = safetensors.torch.load_file(files / "ink.safetensors")
    stray = {
        "transformer.nowhere.lora_A.weight": torch.ones(2, 4),
        "transformer.nowhere.lora_B.weight": torch.ones(4, 2),
    }
    safetensors.torch.save_file(tensors | stray, files / "stray.safetensors")
    before = card(server)
    for kind, source, fields, param, words in [
        ("loras", files / "stray.safetensors", {}, "path", "no layer transformer.nowhere"),
        ("loras", b"not tensors", {}, "file", "cannot read"),
        ("loras", "missing.safetensors", {}, "path", "not a file, folder or hub id"),
        ("loras", "studio/styles/missing.safetensors", {}, "path", "cannot get"),
        ("loras", files, {}, "weight_name", "name one"),
        ("loras", files / "plan.json", {}, "path", "not a .safetensors"),
        ("loras", files / "ink.safetensors", {"target": "vae"}, "target", "no 'vae'"),
        ("plans", files / "other.json", {}, "path", "other weights"),
        ("plans", b"{}", {}, "file", "not a plan"),
    ]:
        error = refusal(add(server, kind, "new", source, **fields))
        assert error["param"] == param and words in error["message"] and "private" not in error["message"], error
    assert card(server) == before and not list(server.state_dir.glob("added/*"))
    assert psnr(image(server), expected()) > 60


def test_one_that_is_added_during_sleep_outlives_the_worker(server, files, expected):
    server.http.post("/sleep", headers=ADMIN)
    added(server, "loras", "ink", files / "ink.safetensors")
    assert server.health() == "asleep"
    server.http.post("/wake_up", headers=ADMIN)
    assert psnr(image(server, lora="ink"), expected(ink=1)) > 60

    (doomed := files / "doomed.safetensors").write_bytes((files / "oil.safetensors").read_bytes())
    added(server, "loras", "doomed", doomed)
    doomed.unlink()
    server.worker.kill()
    wait_for(lambda: server.metric("worker_deaths_total"))
    assert psnr(image(server.ready(), lora="ink"), expected(ink=1)) > 60
    assert statuses(server, "loras") == {"ink": "ready", "doomed": "failed"}


@pytest.mark.skipif(not psutil.LINUX, reason="reads a process's memory maps")
def test_only_the_worker_has_loaded_torch(server, files):
    def has_torch(process):
        return any("libtorch" in mapped.path for mapped in process.memory_maps())

    for kind, file in ("loras", files / "ink.safetensors"), ("plans", files / "plan.json"):
        for source in (file, file.read_bytes()):
            added(server, kind, "new", source)
            assert statuses(server, kind)["new"] == "ready" and delete(server, kind, "new").status_code == 200
    assert has_torch(server.worker) and not has_torch(psutil.Process(server.process.pid))


def test_a_stored_job_keeps_its_added_lora_through_a_kill(server, files, expected):
    added(server, "loras", "kept", (files / "oil.safetensors").read_bytes())
    server.http.post("/sleep", headers=ADMIN)
    body = {"prompt": PROMPT, "seed": 1, "num_inference_steps": 3, "lora": "kept"}
    job = server.http.post("/v1/images/jobs", json=body).json()
    server.stop()
    server.start()
    wait_for(server.health)
    refusal(delete(server, "loras", "kept"), 409)
    assert ended(server, job)["status"] == "completed"
    ours = Image.open(io.BytesIO(server.http.get(f"/v1/images/{job['id']}/content").content))
    assert psnr(np.asarray(ours), expected(oil=1)) > 60


def test_several_ranks_take_one(files, expected, tmp_path):
    with Server(tmp_path, "demo", "--ulysses-degree", 2, *ADMIN_FLAGS, key="client") as server:
        added(server, "loras", "ink", files / "ink.safetensors")
        assert psnr(image(server, lora="ink"), expected(ink=1)) > 50
        assert delete(server, "loras", "ink").status_code == 200
        assert psnr(image(server), expected()) > 50
