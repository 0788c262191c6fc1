"""Audio from a diffusion model, on a server that has a key."""

import base64
import io
import json
import wave

import av
import httpx
import numpy as np
import pytest

import tiny
from helpers import stock, stock_pipeline
from serving import Server, refusal

KEY, ROUTE = "s3cret-key", "/v1/audio/generate"
CALL = tiny.CALLS["stableaudio"]
BODY = dict(input=CALL["prompt"], audio_length=1, num_inference_steps=4, seed=3)


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = ["--served-model-name", "team/audio", "--max-audio-length", 2, "--warmup-request", '{"audio_length": 1}']
    with Server(tmp_path_factory.mktemp("audio"), folder("stableaudio"), *flags, key=KEY) as server:
        yield server


def test_the_audio_matches_stock(server, folder):
    pipe = stock_pipeline(folder("stableaudio"))
    data = server.client.post("/audio/generate", body=BODY | {"model": "team/audio"}, cast_to=bytes)
    with wave.open(io.BytesIO(data)) as file:
        assert file.getframerate() == pipe.vae.config.sampling_rate
        pcm = file.readframes(file.getnframes())
    (want,) = stock(pipe, 3, **CALL)
    assert np.abs(np.frombuffer(pcm, "<i2").reshape(-1, len(want)).T / 2**15 - want.clip(-1, 1)).max() < 1e-4
    bare = server.http.post(ROUTE, json=BODY | {"response_format": "pcm"})
    assert (bare.content, bare.headers["x-seed"], bare.headers["x-channels"]) == (pcm, "3", str(len(want)))


@pytest.mark.parametrize("format", ["flac", "mp3", "opus", "aac"])
def test_formats(format, server):
    with av.open(io.BytesIO(server.http.post(ROUTE, json=BODY | {"response_format": format}).content)) as container:
        assert container.streams.audio[0].codec.canonical_name == format
        assert 0.99 < sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0)) < 1.4


def test_a_stream_of_progress(server):
    lines = server.http.post(ROUTE, json=BODY | {"stream": True, "progress": True}).text.splitlines()
    *steps, last = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    assert (steps[-1]["type"], steps[-1]["fraction"]) == ("audio_generation.progress", 1)
    assert base64.b64decode(last["b64_json"]) == server.http.post(ROUTE, json=BODY).content


def test_limits(server):
    assert refusal(server.http.post(ROUTE, json=BODY | {"audio_length": 3}))["param"] == "audio_length"
    for extras in ({"audio_end_in_s": 3}, {"audio_start_in_s": 3, "audio_end_in_s": 4}):
        reply = server.http.post(ROUTE, json=BODY | {"audio_length": None, "diffusers_kwargs": extras})
        assert "limit of 2" in refusal(reply)["message"]
    assert refusal(server.http.post(ROUTE, json=BODY | {"input": "a" * 100_001}))["param"] == "input"


def test_the_key_guards_everything_but_health(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths.keys() - {"/health"} for method in paths[path]]
    routes += [("get", path) for path in ("/", "/docs", "/openapi.json", "/playground/index.html", "/nowhere")]
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == 200
        for method, path in routes:
            for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": b"Basic \xff"}):
                reply = stranger.request(method, path, headers=headers)
                assert refusal(reply, 401)["code"] == "invalid_api_key"
    assert reply.headers["www-authenticate"].startswith("Basic")
    assert KEY not in server.log and "IMPASTO_API_KEY" not in server.worker.environ()


def test_a_browser_signs_in_with_the_key_as_its_password(server):
    with httpx.Client(base_url=server.url, auth=("anyone", KEY), trust_env=False, timeout=None) as browser:
        assert browser.get("/").status_code == 200
        assert browser.post(ROUTE, json=BODY, headers={"Origin": server.url}).status_code == 200
        refusal(browser.post(ROUTE, json=BODY, headers={"Origin": "http://site.invalid"}), 403)
    assert server.http.get("/v1/models/team/audio", headers={"Host": "behind-a-proxy.invalid"}).status_code == 200
