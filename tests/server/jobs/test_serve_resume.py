"""Stored jobs on a real server, through a kill of the worker, a kill of the server and a drain."""

import base64
import io
import json
import signal
import struct

import pytest
from gate_accelerator import GATE_FLAGS, GATED
from PIL import Image

import tiny
from serving import Server, data_url, ended, finished, wait_for

pytestmark = pytest.mark.long

STEPS = 12
SHAPE = dict(width=64, height=64, num_frames=5, max_sequence_length=32)
BODY = SHAPE | dict(prompt="a red fox", num_inference_steps=STEPS) | GATED


def count_entries(file):
    data, count = file.read_bytes() if file.exists() else b"", 0
    while len(data) >= 12 and len(data) >= (size := 12 + struct.unpack_from("!Q", data)[0]):
        data, count = data[size:], count + 1
    return count


def test_a_job_goes_on_after_each_interruption(folder, tmp_path):
    flags = [*GATE_FLAGS, "--warmup-request", json.dumps(SHAPE), "--drain-timeout", 0]
    body = BODY | {"input_reference": data_url(tiny.GRADIENT)}
    for step in (3, 6, 9):
        (tmp_path / f"hold {step}").touch()
    with Server(tmp_path, folder("wan22-i2v"), *flags, env={"MARKS": str(tmp_path)}) as server:
        job = server.http.post("/v1/videos", json=body).raise_for_status().json()
        url, file = f"/v1/videos/{job['id']}", server.state_dir / "checkpoints" / job["id"] / "0"

        def held_at(step):
            """Wait for the step's first call to be stored, and return the steps that the job has shown until then."""
            shown = []

            def has_arrived():
                shown.append(server.http.get(url).json()["step"])
                return shown[-1] == step and count_entries(file) == 2 * step + 1

            wait_for(has_arrived, f"step {step}")
            return shown

        def resumed_from():
            return server.http.get(url).json()["resumed_from_step"]

        held_at(3)
        assert resumed_from() is None and server.metric("checkpoint_bytes") == file.stat().st_size
        (worker := server.worker).suspend()
        (tmp_path / "hold 3").unlink()
        worker.kill()
        assert min(held_at(6)) >= 3 and resumed_from() == 3

        server.stop()
        (tmp_path / "hold 6").unlink()
        with file.open("ab") as torn:
            torn.write(struct.pack("!QI", 1000, 0) + b"half an entry")
        wait_for(server.start().health)
        assert server.http.get(url).json()["progress"] >= 50  # while the model loads
        server.ready()
        assert min(held_at(9)) >= 6 and resumed_from() == 6

        server.process.send_signal(signal.SIGTERM)
        server.process.wait()
        (tmp_path / "hold 9").unlink()
        done = finished(server.start().ready(), job["id"])
        assert (done["status"], done["resumed_from_step"], done["warnings"]) == ("completed", 9, [])
        assert (done["denoiser_calls_restored"], done["denoiser_calls_computed"]) == (19, 2 * STEPS - 19)
        calls = {how: server.metric("denoiser_calls_total", how=how) for how in ("restored", "computed", "skipped")}
        assert calls == {"restored": 19, "computed": 2 * STEPS - 19, "skipped": 0}
        assert server.metric("interrupted_jobs_total", how="resumed") == 1

        unbroken = server.http.post("/v1/videos/sync", json=body | {"seed": job["seed"]})
        assert server.http.get(f"{url}/content").content == unbroken.content
        wait_for(lambda: not file.parent.exists() and not server.metric("checkpoint_bytes"), "its checkpoints to go")


def test_an_image_job_goes_on_after_a_kill_and_names_no_owner(tmp_path):
    (tmp_path / "hold 5").touch()
    (keys := tmp_path / "keys.yaml").write_text("keys: {web-app: w, ops: o}")
    body = dict(prompt="a red ring", num_inference_steps=STEPS) | GATED
    flags = [*GATE_FLAGS, "--api-keys", keys]
    server = Server(tmp_path, "demo", *flags, env={"MARKS": str(tmp_path)})
    server.http.headers["Authorization"] = "Bearer w"
    with server:
        job = server.http.post("/v1/images/jobs", json=body).raise_for_status().json()
        url, file = f"/v1/images/jobs/{job['id']}", server.state_dir / "checkpoints" / job["id"] / "0"
        wait_for(lambda: server.http.get(url).json()["step"] == 5 and count_entries(file) >= 6, "step 5")
        server.stop()
        (tmp_path / "hold 5").unlink()
        job = ended(server.start().ready(), job)
        assert (job["status"], job["warnings"]) == ("completed", []) and job["resumed_from_step"] in (5, 6)
        image = server.http.get(job["outputs"][0]["url"]).content
        assert "web-app" not in str(job) + str(Image.open(io.BytesIO(image)).text)

        server.http.headers["Authorization"] = "Bearer o"
        assert server.http.get(url).status_code == server.http.get(job["outputs"][0]["url"]).status_code == 404
        unbroken = server.http.post("/v1/images/generations", json=job["request"]).json()
        assert base64.b64decode(unbroken["data"][0]["b64_json"]) == image
