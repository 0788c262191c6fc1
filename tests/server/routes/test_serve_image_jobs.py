"""Images as stored jobs, and the request that a stored job gives back."""

import io

import numpy as np
import pytest
from PIL import Image

import tiny
from echo_server import create, echo_models_server, worker_of
from helpers import PROMPT, close, same
from serving import Server, data_url, ended, png, refusal, wait_for

JOBS = "/v1/images/jobs"
BODY = {"prompt": PROMPT, "num_inference_steps": 2}


def run(server, **content):
    return ended(server, server.http.post(JOBS, **content).raise_for_status().json())


def files_of(server, job):
    assert job["status"] == "completed", job
    return [server.http.get(output["url"]).raise_for_status().content for output in job["outputs"]]


def files_at_once(server, route, **content):
    reply = server.http.post(f"/v1/images/{route}", **content).raise_for_status().json()
    return [server.http.get(entry["url"]).content for entry in reply["data"]]


def decoded(files):
    return [np.asarray(Image.open(io.BytesIO(file))) for file in files]


# Timing decides whether two outputs share a batch, whose rounding a lossy format would amplify.
@pytest.mark.parametrize(("n", "format", "alike"), [(1, "webp", same), (2, "png", close)])
def test_a_job_makes_what_a_generation_does_and_its_request_repeats_it(n, format, alike, demo_server):
    server, body = demo_server, BODY | {"n": n, "output_format": format, "quality": "high"}
    server.http.post("/v1/set_lora", json={"lora_nickname": "ink", "strength": 0.5}).raise_for_status()
    try:
        job = run(server, json=body)
    finally:
        server.http.post("/v1/set_lora", json={"lora_nickname": []}).raise_for_status()
    chosen = {"model": "demo", "seed": job["seed"], "lora": [{"name": "ink", "scale": 0.5}]}
    assert job["request"].items() > (body | chosen).items() and job["request_files"] == []
    assert job["request"].keys() - body.keys() - chosen.keys() == {*job["defaults"], "width", "height"}
    assert (job["object"], job["output_format"], job["progress"], job["num_outputs"]) == ("image.job", format, 100, n)
    assert job["expires_at"] - job["completed_at"] == 24 * 3600
    files = files_of(server, job)
    assert {"{0.format} {0.width}x{0.height}".format(Image.open(io.BytesIO(file))) for file in files} == {
        f"{format.upper()} {job['size']}"
    }
    images = decoded(files)
    assert alike(images, decoded(files_of(server, run(server, json=job["request"]))))
    at_once = body | {"response_format": "url"}
    assert alike(images, decoded(files_at_once(server, "generations", json=at_once | chosen)))
    assert not close(images, decoded(files_at_once(server, "generations", json=at_once | {"seed": job["seed"]})))


def test_an_edit_is_a_form_or_json_and_its_files_are_named(demo_server):
    server, body = demo_server, BODY | {"seed": 3, "strength": 0.9, "response_format": "url"}
    mask = Image.linear_gradient("L").resize(tiny.GRADIENT.size)
    files = {"image": png(tiny.GRADIENT), "mask": png(mask)}
    expected = files_at_once(server, "edits", data=body, files=files)
    urls = {"image": data_url(tiny.GRADIENT), "mask": data_url(mask)}
    for job in (run(server, data=body, files=files), run(server, json=body | urls)):
        assert files_of(server, job) == expected
        assert job["request_files"] == ["image", "mask"] and job["request"].keys().isdisjoint(files)
        assert files_of(server, run(server, json=job["request"] | urls)) == expected


@pytest.mark.long
def test_a_request_repeats_its_job_under_other_defaults(tmp_path):
    def pixels(job):
        return Image.open(io.BytesIO(files_of(server, job)[0])).tobytes()

    with Server(tmp_path, "demo") as server:
        first = run(server, json={"prompt": PROMPT, "seed": 1})
        server.stop()
        server.start("--num-inference-steps", 3, "--true-cfg-scale", 2, "--width", 32, "--height", 48).ready()
        second = run(server, json={"prompt": PROMPT, "seed": 1})
        assert pixels(run(server, json=first["request"])) == pixels(first) != pixels(second)
        assert second["request"].items() >= dict(num_inference_steps=3, true_cfg_scale=2, width=32, height=48).items()


def test_a_running_job_has_progress_and_a_preview_and_can_be_deleted(demo_server):
    server, body = demo_server, BODY | {"num_inference_steps": 500, "partial_images": 16}
    id = server.http.post(JOBS, json=body).json()["id"]
    job = wait_for(lambda: (job := server.http.get(f"{JOBS}/{id}").json())["previews"] and job, "a preview")
    assert (job["status"], job["steps"], job["expires_at"]) == ("in_progress", 500, None) and 0 < job["progress"] < 100
    preview = server.http.get(f"/v1/images/{id}/content?variant=preview")
    assert Image.open(io.BytesIO(preview.content)).format == "PNG"
    assert refusal(server.http.get(f"/v1/images/{id}/content"), 409)["code"] == "not_ready"
    assert server.http.delete(f"{JOBS}/{id}").json() == {"id": id, "object": "image.job.deleted", "deleted": True}
    refusal(server.http.get(f"{JOBS}/{id}"), 404)
    server.idle()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stream": True}, "stream"),
        ({"response_format": "b64_json"}, "response_format"),
        ({"store": True}, "store"),
        ({"num_inference_steps": 501}, "num_inference_steps"),
        ({"mask": data_url(tiny.GRADIENT)}, "mask"),
        ({"size": "64x64", "width": 32}, "width"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(demo_server, fields, param):
    before = demo_server.http.get(JOBS).json()["first_id"]
    assert refusal(demo_server.http.post(JOBS, json=BODY | fields))["param"] == param
    assert demo_server.http.get(JOBS).json()["first_id"] == before


def test_lists_are_by_task_and_model_and_outlive_a_kill(tmp_path):
    with echo_models_server(tmp_path, {"a": {}, "b": {"model_alias": "bee"}}) as server:

        def start(prompt, model, **headers):
            body = {"prompt": prompt, "model": model}
            return server.http.post(JOBS, json=body, headers=headers).raise_for_status().json()

        def listed(route, **query):
            return [job["id"] for job in server.http.get(route, params=query).json()["data"]]

        kwargs = {"style": "flat", "ip_adapter_image": [data_url(tiny.GRADIENT)]}
        video, first = create(server, "clip", model="b", diffusers_kwargs=kwargs), start("one", "a")
        assert video["request"]["diffusers_kwargs"] == {"style": "flat"}
        assert video["request_files"] == ["diffusers_kwargs.ip_adapter_image"]
        held = start("hold", "bee", **{"Idempotency-Key": "k"})
        reply = server.http.post("/v1/images/generations", json={"prompt": "now", "response_format": "url"}).json()
        worker_of(tmp_path, "hold")
        server.stop()
        (tmp_path / "free hold").touch()
        server.start().ready()

        assert start("hold", "bee", **{"Idempotency-Key": "k"})["id"] == held["id"]
        assert files_of(server, job := ended(server, held)) == [f"hold {held['seed']};".encode()]
        assert job["request"] == {"prompt": "hold", "model": "b", "seed": held["seed"], "lora": []}
        assert listed(JOBS) == [held["id"], first["id"]] and listed(JOBS, after=held["id"]) == [first["id"]]
        assert (listed(JOBS, model="a"), listed(JOBS, model="bee")) == ([first["id"]], [held["id"]])
        assert (listed("/v1/videos"), listed("/v1/videos", model="a")) == ([video["id"]], [])
        assert refusal(server.http.get(JOBS, params={"model": "c"}), 404)["code"] == "model_not_found"
        for path in (f"{JOBS}/{video['id']}", f"/v1/videos/{first['id']}", f"{JOBS}/{reply['data'][0]['url'][-46:-8]}"):
            assert refusal(server.http.get(path), 404) == refusal(server.http.delete(path), 404)
