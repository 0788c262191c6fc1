"""Real servers of pipelines that cannot run without a control image or a video, against stock diffusers."""

import io
import json

import av
import diffusers as D
import numpy as np
import openai
import pytest
import safetensors.torch
import torch
from admission import url_of

from impasto.media.write import Video, write_mp4

from helpers import close, stock, stock_pipeline
from serving import Server, data_url, finished, image_of, png, refusal
from tiny import conditioned, controls
from web_site import web_site

FRAMES = conditioned.frames(9)
CALL = conditioned.CALLS["wan-v2v"]
DEFAULTS = [word for name in ("height", "width", "max_sequence_length") for word in (f"--{name}", CALL[name])]
BODY = {name: CALL[name] for name in ("prompt", "strength", "num_inference_steps")} | {"seed": 1}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return conditioned.build("wan-v2v", tmp_path_factory.mktemp("wan-v2v"))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return conditioned.save_video(tmp_path_factory.mktemp("clip") / "clip.mov", FRAMES).read_bytes()


@pytest.fixture(scope="module")
def expected(wan, tmp_path_factory):
    """Stock's video, after the loss that an MP4 causes."""
    (frames,) = stock(stock_pipeline(wan), 1, **CALL, video=FRAMES)
    write_mp4(file := tmp_path_factory.mktemp("stock") / "stock.mp4", Video(frames, 16), None, {})
    return frames_of(file.read_bytes())


@pytest.fixture(scope="module")
def server(wan, clip, tmp_path_factory):
    with web_site({"/clip": clip}) as site:
        flags = [*DEFAULTS, "--allowed-media-domains", site.host]
        with Server(tmp_path_factory.mktemp("v2v"), wan, *flags) as server:
            server.site = site
            yield server


def frames_of(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def content(server, id):
    assert finished(server, id)["status"] == "completed"
    return server.http.get(f"/v1/videos/{id}/content").content


def test_a_video_from_the_sdk_or_a_url(server, clip, expected):
    job = server.videos.create(input_reference=clip, **BODY)
    data = content(server, job.id)
    assert np.array_equal(frames_of(data), expected)
    with av.open(io.BytesIO(data)) as container:
        assert json.loads(container.metadata["comment"])["video_path"] == "<not stored>"
    assert len(server.http.get(f"/v1/videos/{job.id}").content) < 2000
    fetched = server.http.post("/v1/videos/sync", json=BODY | {"video": f"{server.site.url}/clip"})
    assert np.array_equal(frames_of(fetched.content), expected)


def test_a_request_without_its_video_is_refused(server):
    assert "no warm-up" not in server.log
    with pytest.raises(openai.BadRequestError, match="video: is required") as caught:
        server.videos.create(prompt="a")
    assert caught.value.param == "video"
    assert server.http.get("/v1/models").json()["data"][0]["media"]["video"]["required"]


def test_a_key_covers_the_video(server, clip):
    def post(data):
        return server.http.post("/v1/videos", data=BODY, files={"video": data}, headers={"Idempotency-Key": "one"})

    assert post(clip).json()["id"] == post(clip).json()["id"]
    assert refusal(post(clip + b"\0"), 422)["code"] == "idempotency_key_reused"


@pytest.mark.long
def test_a_stored_video_survives_a_restart(server, clip, expected):
    server.idle()
    server.http.post("/sleep").raise_for_status()
    id = server.http.post("/v1/videos", data=BODY, files={"video": clip}).json()["id"]
    server.stop()
    server.start().ready()
    assert np.array_equal(frames_of(content(server, id)), expected)


@pytest.mark.long
def test_a_model_that_is_split_into_stages(wan, clip, expected, tmp_path):
    with Server(tmp_path, wan, *DEFAULTS, "--graph", "diffusion") as server:
        id = server.http.post("/v1/videos", json=BODY | {"video": url_of(clip)}).json()["id"]
        assert np.array_equal(frames_of(content(server, id)), expected)
        assert refusal(server.http.post("/v1/videos/sync", json=BODY))["param"] == "video"


def test_a_controlnet_pipeline(folder, tmp_path):
    pipe = D.StableDiffusionControlNetPipeline.from_pretrained(folder("sd"), controlnet=controls.controlnet("sd"))
    pipe.save_pretrained(tmp_path / "model")
    call, latents = dict(prompt="a red fox", num_inference_steps=2), torch.randn(1, 4, 8, 8)
    with Server(tmp_path, tmp_path / "model") as server:
        error = refusal(server.http.post("/v1/images/generations", json=call))
        assert error["param"] == "control_image" and "is required" in error["message"]

        controlled = server.client.images.generate(
            prompt=call["prompt"],
            extra_body={"num_inference_steps": 2, "seed": 1, "control_image": data_url(controls.EDGES)},
        )
        assert close([np.asarray(image_of(controlled.data[0]))], stock(pipe, 1, **call, image=controls.EDGES))

        extras = {"latents": url_of(safetensors.torch.save({"latents": latents}))}
        extra = {"num_inference_steps": 2, "diffusers_kwargs": extras}
        reply = server.client.images.edit(prompt=call["prompt"], image=png(controls.EDGES), extra_body=extra)
        assert close(
            [np.asarray(image_of(reply.data[0]))], stock(pipe, 0, **call, image=controls.EDGES, latents=latents)
        )
