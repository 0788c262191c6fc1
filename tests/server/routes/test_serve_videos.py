"""The video routes, on a tiny LTX-2, which makes audio too."""

import io
import json
import shutil

import av
import diffusers
import numpy as np
import openai
import pytest
from PIL import Image

import tiny
from helpers import psnr, stock, stock_pipeline
from serving import Server, finished, png, refusal, wait_for

CALL = tiny.CALLS["ltx2"]
GUIDED = {"spatio_temporal_guidance_blocks": CALL["spatio_temporal_guidance_blocks"]}
EXTRA = dict(seed=1, num_inference_steps=4, num_frames=9, max_sequence_length=32, diffusers_kwargs=GUIDED)
BODY = dict(prompt=CALL["prompt"], size="64x64", **EXTRA)


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    warmup = json.dumps(
        {"diffusers_kwargs": {key: CALL[key] for key in CALL.keys() - {"prompt", "num_inference_steps"}}}
    )
    flags = ["--warmup-request", warmup, "--max-frames", 33, "--speedup", 2]
    with Server(tmp_path_factory.mktemp("videos"), folder("ltx2"), *flags) as server:
        yield server


def create(server, extra=None, **fields):
    fields = {"prompt": CALL["prompt"], "size": "64x64"} | fields
    return server.videos.create(**fields | EXTRA | (extra or {}))


def done(server, video):
    video = server.videos.retrieve(finished(server, video.id)["id"])
    assert (video.status, video.progress, video.error) == ("completed", 100, None)
    return video


def frames_of(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def shows(data, frames, other):
    """Return whether an MP4 is closer to `frames` than to `other`. MP4 loses too much noise for a fixed PSNR."""
    return psnr(frames_of(data), frames) > psnr(frames_of(data), other) + 2


def test_a_video_from_creation_to_deletion(server, folder):
    created = create(server, {"n": 2}, model=folder("ltx2").name)
    assert (created.status in ("queued", "in_progress"), created.seed, created.size) == (True, 1, "64x64")
    video = done(server, created)
    assert (video.seconds, [output["seed"] for output in video.outputs]) == ("0.375", [1, 2])
    openai.types.Video.model_validate(video.to_dict() | {"size": "720x1280"}, strict=True)  # it knows only Sora's sizes
    assert video.expires_at == video.completed_at + 24 * 3600

    one, two = (stock(stock_pipeline(folder("ltx2")), seed, **CALL)[0] for seed in (1, 2))
    data = server.videos.content(video.id)
    assert shows(data, one, two) and shows(server.http.get(video.outputs[1]["url"]).content, two, one)
    with av.open(io.BytesIO(data)) as container:
        assert (container.streams.video[0].average_rate, len(container.streams.audio)) == (24, 1)
        assert json.loads(container.metadata["comment"])["seed"] == 1
    assert str(folder("ltx2").parent).encode() not in data
    thumbnail = Image.open(io.BytesIO(server.videos.content(video.id, variant="thumbnail")))
    assert psnr(thumbnail, one[0]) > psnr(thumbnail, two[0]) + 2
    content = f"/v1/videos/{video.id}/content"
    assert server.http.get(content, headers={"Range": "bytes=4-11"}).content == data[4:12]
    assert refusal(server.http.get(content, params={"index": 2}))["param"] == "index"
    assert refusal(server.http.get(content, params={"variant": "spritesheet"}))["param"] == "variant"

    assert server.videos.delete(video.id).deleted
    with pytest.raises(openai.NotFoundError):
        server.videos.retrieve(video.id)
    assert not list(server.state_dir.rglob(video.id))


def test_from_an_image(server, folder):
    video = done(server, create(server, input_reference=png(tiny.GRADIENT)))
    pipe = stock_pipeline(folder("ltx2"), diffusers.LTX2ImageToVideoPipeline)
    want, other = (stock(pipe, 1, **CALL, image=image)[0] for image in (tiny.GRADIENT, Image.new("RGB", (64, 64))))
    assert shows(server.videos.content(video.id), want, other)


def test_seconds_become_the_nearest_frame_count(server):
    video = done(server, create(server, {"num_frames": None, "fps": 16}, seconds="1"))
    assert (video.num_frames, video.fps, video.seconds) == (17, 16, "1.062")
    assert len(frames_of(server.videos.content(video.id))) == 17


def test_a_frame_count_beats_seconds_and_says_so(server):
    video = done(server, create(server, seconds="4"))
    assert video.num_frames == 9 and any(text.startswith("seconds: asks for 97") for text in video.warnings)


def test_the_folders_may_be_deleted_to_free_the_disk(server):
    for folder in server.state_dir.glob("job-*"):
        shutil.rmtree(folder)
    assert len(frames_of(server.videos.content(done(server, create(server)).id))) == 9


def test_waiting_for_the_mp4_and_the_default_speed(server):
    def calls(**fields):
        reply = server.http.post("/v1/videos/sync", json=BODY | {"num_inference_steps": 6} | fields)
        assert (reply.headers["content-type"], reply.headers["x-seed"]) == ("video/mp4", "1")
        assert frames_of(reply.content).shape == (9, 64, 64, 3)
        return int(reply.headers["x-denoiser-calls-computed"])

    assert 2 * calls() == calls(quality="exact") == calls(quality="high") == 2 * calls(quality="standard")
    assert "no plan named low" in done(server, create(server, {"quality": "low"})).warnings[0]
    assert refusal(server.http.post("/v1/videos/sync", json=BODY | {"n": 2}))["param"] == "n"


def test_progress_previews_and_a_delete_that_stops_the_work(server):
    video = create(server, {"num_inference_steps": 400, "partial_images": 16, "quality": "exact"})
    running = wait_for(lambda: (now := server.videos.retrieve(video.id)).previews and now)
    assert (running.status, running.steps, running.progress) == (
        "in_progress",
        400,
        pytest.approx(running.step / 4, abs=1),
    )
    content = f"/v1/videos/{video.id}/content"
    assert Image.open(io.BytesIO(server.http.get(content, params={"variant": "preview"}).content)).size == (64, 64)
    assert refusal(server.http.get(content, params={"variant": "preview", "index": 1}))["param"] == "index"
    assert refusal(server.http.get(content), 409)["code"] == "not_ready"
    done(server, create(server))  # a short job passes it
    assert server.videos.retrieve(video.id).status == "in_progress"
    calls = server.metric("batch_size_sum")
    server.videos.delete(video.id)
    server.idle()
    assert server.metric("batch_size_sum") < calls + 500


def test_nan_fails_the_job_and_stores_no_video(server):
    video = create(server, {"diffusers_kwargs": GUIDED | {"stg_scale": 1e39}})
    video = server.videos.retrieve(finished(server, video.id)["id"])
    assert video.status == "failed" and "NaN" in video.error.message and "precision" in video.error.message
    openai.types.Video.model_validate(video.to_dict() | {"size": "720x1280"}, strict=True)
    assert "NaN" in refusal(server.http.get(f"/v1/videos/{video.id}/content"), 409)["message"]
    assert not list(server.state_dir.rglob(f"{video.id}*"))


def test_pages_in_both_orders(server):
    ids = [done(server, create(server, {"num_inference_steps": 2})).id for _ in range(3)]
    newest = list(server.videos.ids(limit=2))
    assert newest[:3] == ids[::-1]
    assert list(server.videos.ids(limit=1, order="asc")) == newest[::-1]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"num_frames": 10}, "num_frames", "try 9 or 17"),
        ({"num_frames": 41}, "num_frames", "limit of 33"),
        ({"num_frames": None, "seconds": "4"}, "seconds", "limit of 33"),
        ({"size": "65x64"}, "size", "try 64 or 96"),
        ({"boundary_ratio": 0.5}, "boundary_ratio", "one transformer"),
        ({"input_reference": {"file_id": "file-1"}}, "input_reference", "file_id"),
    ],
)
def test_a_bad_job_is_refused_before_it_is_accepted(fields, param, words, server):
    error = refusal(server.http.post("/v1/videos", json=BODY | fields))
    assert error["param"] == param and words in error["message"]


def test_no_url_is_fetched_by_default(server, sites):
    asked = list(sites.other.asked)
    reply = server.http.post("/v1/videos", json=BODY | {"input_reference": {"image_url": f"{sites.other.url}/image"}})
    assert "--allowed-media-domains" in refusal(reply)["message"] and sites.other.asked == asked


def test_a_folder_goes_by_its_last_name(server, folder):
    (model,) = server.client.models.list()
    assert (model.id, model.output, model.accelerated_by_default) == (folder("ltx2").name, "video with sound", True)
    assert str(folder("ltx2").parent) not in model.to_json()


def test_the_requests_of_sglangs_benchmark_client(server):
    """With an image it sends a form, whose extra fields are one JSON text. It counts a job's `num_outputs`."""
    fields = dict(model=server.http.get("/v1/model_info").json()["model_path"], prompt=CALL["prompt"], size="64x64")
    fields |= dict(num_outputs_per_prompt=2, num_frames=9, num_inference_steps=4, fps=8)
    extra = dict(guidance_scale=3.0, max_sequence_length=32, diffusers_kwargs=GUIDED)
    upload = {"input_reference": ("input.png", png(tiny.GRADIENT), "application/octet-stream")}
    for body in (dict(json=fields | extra), dict(data=fields | {"extra_body": json.dumps(extra)}, files=upload)):
        job = finished(server, server.http.post("/v1/videos", **body).json()["id"])
        assert (job["status"], job["num_outputs"], job["fps"]) == ("completed", 2, 8) and job["peak_memory_mb"] > 0


@pytest.mark.parametrize("task", [[], ["--task", "image-to-video"]])
def test_bench_serve(task, server, cli):
    flags = ["--num-prompts", 1, "--warmup-requests", 0, "--width", 64, "--height", 64, *task]
    run = cli("bench", "serve", "--base-url", server.url, *flags, "--extra-body", json.dumps(EXTRA))
    assert run.status == 0 and "-video with" in run.out, run.out
