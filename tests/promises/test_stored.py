"""What a release stored opens whole in every later one.

Each sample in stored/ was written by code that wrote its version, beside what that code made of it. Never write one
again: a new version of a format gets a new sample.
"""

import io
import json
import shutil
from contextlib import closing
from pathlib import Path

import av
import pytest
from PIL import Image

from impasto import Engine
from impasto.accelerators.forecast import plan
from impasto.batch import manifest
from impasto.server import voices
from impasto.server.additions import store as additions
from impasto.server.jobs import store

from graph_server import GraphServer
from helpers import PROMPT, STANDARD_CALL, psnr, stock
from loading import own_pipeline
from serving import Server, finished, image_of

STORED = Path(__file__).with_name("stored")
SCENES = Path(__file__).parents[2] / "benchmarks/scenes-flux"  # the weights that the plans were fitted for


def versions(module):
    """All so far, so that a new one fails until it has a sample."""
    return pytest.mark.parametrize("version", range(1, module.VERSION + 1))


def restore(name, server):
    shutil.copytree(STORED / name, server.state_dir)
    return json.loads((STORED / name / "expected.json").read_text())


def frames(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray().tobytes() for frame in container.decode(video=0)]


@versions(plan)
def test_a_plan_gives_the_image_that_it_gave(version):
    files = sorted(STORED.glob(f"plan-v{version}*.json"))
    assert files
    for file in files:
        assert plan.load_plans(file).version == version
        with Engine.from_pretrained(SCENES, device="cpu", dit_precision="fp32") as engine:
            result = engine.generate(
                **STANDARD_CALL | dict(prompt=PROMPT, seed=1, num_inference_steps=12, cache_plan=file)
            )
        assert psnr(result.images[0], Image.open(file.with_suffix(".png"))) > 65


@versions(manifest)
@pytest.mark.parametrize("has_journal", [True, False])
def test_a_stored_batch_is_resumed(version, has_journal, cli):
    """Its last row has lost one of two outputs, and one row has left the table."""
    shutil.copytree(STORED / f"manifest-v{version}", ".", dirs_exist_ok=True)
    Path("scenes-flux").symlink_to(SCENES)
    if not has_journal:
        shutil.rmtree("outputs/.impasto")
    before = Path("outputs/manifest.jsonl").read_text().splitlines()
    run = cli("generate", "--config", "flags.json")
    assert (run.status, run.out) == (0, "outputs/cross_1.png\n"), run.err
    assert psnr(Image.open("outputs/cross_1.png"), Image.open("lost.png")) > 65
    for old, new in zip(before, Path("outputs/manifest.jsonl").read_text().splitlines(), strict=True):
        for key in ("row", "status", "id", "notes", "files", "seeds", "warnings", "error"):
            assert json.loads(new)[key] == json.loads(old)[key]


@versions(store)
def test_stored_jobs_are_served_and_finished(version, folder, tmp_path):
    server = Server(tmp_path, folder("wan21"), "--served-model-name", "clips", "--retention-hours", 1e6)
    expected = restore(f"jobs-v{version}", server)
    request, completed, unfinished = expected["request"], expected["completed"], expected["unfinished"]
    with server.start("--warmup-request", json.dumps(request), "--batching-max-size", 1):  # so that it is bit for bit
        job = server.http.get(f"/v1/videos/{completed['id']}").json()
        for key in completed.keys() - {"expires_at", "outputs"}:  # which follow the flags and the port
            assert job[key] == completed[key]
        (file,) = (STORED / f"jobs-v{version}").rglob("*.mp4")
        assert server.http.get(job["outputs"][0]["url"]).content == file.read_bytes()
        repeated = server.http.post("/v1/videos", json=request | {"seed": 1}, headers={"Idempotency-Key": "first"})
        assert repeated.json()["id"] == completed["id"]

        resumed = server.http.get(finished(server, unfinished["id"])["outputs"][0]["url"])
        fresh = server.http.post("/v1/videos/sync", json=request | {"seed": unfinished["seed"]})
        assert frames(resumed.content) == frames(fresh.content) != frames(file.read_bytes())


def test_stored_owners_and_webhooks_are_kept(tmp_path):
    """The sample's pending delivery is of a job that was deleted."""
    expected = json.loads((STORED / "jobs-v2/expected.json").read_text())
    with closing(store.JobStore(shutil.copytree(STORED / "jobs-v2", tmp_path / "state"))) as jobs:
        job, owned = jobs.with_key("first", "design"), expected["owned"]
        assert (job.id, job.request.fields, job.webhook.url) == (owned["id"], owned["request"], owned["webhook"]["url"])
        (delivery,), _ = jobs.outbox.earliest(9)
        assert {name: getattr(delivery, name) for name in expected["delivery"]} == expected["delivery"]
        assert (delivery.webhook.url, delivery.webhook.last_error) == (job.webhook.url, "the receiver answered 503")


@versions(additions)
def test_an_added_lora_and_plan_are_served(version, tmp_path):
    def generate(**fields):
        return image_of(server.client.images.generate(prompt=PROMPT, extra_body=call | {"seed": 1} | fields).data[0])

    server, call = Server(tmp_path, SCENES, "--dit-precision", "fp32"), STANDARD_CALL | {"num_inference_steps": 12}
    expected = restore(f"additions-v{version}", server)
    pipe = own_pipeline(SCENES)
    pipe.load_lora_weights(next(server.state_dir.rglob("*.safetensors")))
    with server:
        assert expected.items() <= server.http.get("/v1/models").json()["data"][0].items()
        inked = stock(pipe, 1, prompt=PROMPT, **call)[0]
        assert psnr(generate(lora="ink"), inked) > 60 > psnr(generate(lora=[]), inked)
        assert psnr(generate(quality="low", lora=[]), Image.open(STORED / "plan-v3.png")) > 65


@versions(voices)
def test_a_stored_voice_is_listed_and_imitated(version, tmp_path):
    server = GraphServer(tmp_path)
    voice = restore(f"voices-v{version}", server)
    with server:
        (listed,) = server.http.get("/v1/audio/voices").json()["uploaded_voices"]
        assert voice.items() <= listed.items()
        server.speech("a", voice["name"])
        assert (server.request["ref_audio"], server.request["ref_text"]) == ({"pitch": 600, "seconds": 0.5}, "hum")
