"""Real clients with their default settings, and every reply against the types of OpenAI's SDK."""

import base64
import io
import json
import pickle
import subprocess
import sys
import typing
import zlib
from contextlib import ExitStack
from importlib.util import find_spec
from types import SimpleNamespace

import httpx
import msgspec
import pydantic
import pytest
from openai import types
from openai.types import audio, chat
from PIL import Image

from impasto.server.protocol import GraphResult
from impasto.server.routes.audio import _verbose

import tiny
from echo_server import create, echo_server, running
from graph_server import MODEL, GraphServer, asking, listen, recording
from serving import PATIENCE, Server, finished, png, refusal, wait_for

KEY = "s3cret-key"
GENERATIONS, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
SPEECH, TRANSCRIPTIONS, VOICES = "/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/voices"
IMAGE_ALIASES = ["dall-e-2", "dall-e-3", "gpt-image-1"]
PICTURE = png(tiny.GRADIENT.resize((64, 64)))


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    made = {
        "images": Server(
            folder("images"), "demo", "--num-inference-steps", 4, "--model-alias", *IMAGE_ALIASES, key=KEY
        ),
        "videos": echo_server(folder("videos"), "--model-alias", "sora-2"),
        "graph": GraphServer(folder("graph"), "--model-alias", "tts-1", "whisper-1", "gpt-4o"),
    }
    with ExitStack() as stack:
        for server in made.values():
            stack.push(server).start()
        yield SimpleNamespace(**{name: server.ready() for name, server in made.items()})


def valid(kind, reply):
    """Parse a reply or an event as one of the SDK's types. The SDK itself checks nothing."""
    if isinstance(reply, httpx.Response):
        assert reply.status_code == 200, reply.text
        reply = reply.json()
    return pydantic.TypeAdapter(kind).validate_json(json.dumps(reply), strict=True)


def valid_events(kind, reply):
    assert reply.status_code == 200, reply.text
    return [valid(kind, json.loads(line[6:])) for line in reply.text.splitlines() if line.startswith("data: {")]


def size_of(b64_json):
    return Image.open(io.BytesIO(base64.b64decode(b64_json))).size


def pitch_of_speech(server, **fields):
    reply = server.http.post(SPEECH, json={"input": "a b c d e f g h i j"} | fields)
    assert reply.status_code == 200, reply.text
    return listen(reply.content)[1]


@pytest.mark.parametrize("quality", ["auto", "exact", "standard", "hd", "low", "max"])
@pytest.mark.parametrize("fields", [{}, {"response_format": "url", "output_format": "gif"}, {"output_format": "jpg"}])
def test_images_have_the_sdks_type(servers, quality, fields):
    body = {"prompt": "a", "quality": quality} | fields
    assert valid(types.ImagesResponse, servers.images.http.post(GENERATIONS, json=body)).size == "64x64"
    assert valid(types.ImagesResponse, servers.images.http.post(EDITS, data=body, files={"image": PICTURE})).data


@pytest.mark.parametrize(("quality", "format"), [("exact", "png"), ("hd", "jpeg"), ("low", "webp")])
def test_image_events_have_the_sdks_types(servers, quality, format):
    body = {"prompt": "a", "quality": quality, "output_format": format, "stream": True, "partial_images": 1}
    made = valid_events(types.ImageGenStreamEvent, servers.images.http.post(GENERATIONS, json=body))
    reply = servers.images.http.post(EDITS, data=body | {"strength": 1}, files={"image": PICTURE})
    for events in (made, valid_events(types.ImageEditStreamEvent, reply)):
        assert [event.type.partition(".")[2] for event in events] == ["partial_image", "completed"]


def test_videos_have_the_sdks_types(servers):
    server, sora = servers.videos, {"model": "sora-2", "size": "720x1280", "seconds": "4"}
    ended = [finished(server, create(server, prompt, **sora)["id"]) for prompt in ("crash", "a")]
    queued, held = (create(server, prompt, **sora) for prompt in ("hold queued", "hold"))
    running(server, held)
    page = server.http.get("/v1/videos", params={"limit": 4, "order": "desc"}).json()
    listed = [valid(types.Video, job) for job in page["data"]]
    assert [job.status for job in listed] == ["in_progress", "queued", "completed", "failed"]
    assert [valid(types.Video, job).id for job in (held, queued, *ended[::-1])] == [job.id for job in listed]
    assert {(job.model, job.size) for job in listed} == {("echo", "720x1280")}
    for job in listed:
        assert valid(types.VideoDeleteResponse, server.http.delete(f"/v1/videos/{job.id}")).deleted


def test_a_video_that_is_accepted_during_a_restart_has_the_sdks_type(echo, tmp_path):
    server = echo().start().ready()
    (tmp_path / "slow").touch()
    server.worker.kill()
    wait_for(lambda: server.health() != "ok")
    job = valid(types.Video, create(server, "a", size="1280x720", num_frames=32, fps=8))
    assert (job.status, job.size, job.seconds) == ("queued", "1280x720", "4")


@pytest.mark.parametrize("fields", [{}, {"modalities": ["text", "audio"]}, {"modalities": ["audio"]}])
def test_chats_have_the_sdks_types(servers, fields):
    body = {"messages": asking("a b")} | fields
    assert valid(chat.ChatCompletion, servers.graph.http.post(CHAT, json=body)).usage.completion_tokens == 2
    reply = servers.graph.http.post(CHAT, json=body | {"stream": True, "stream_options": {"include_usage": True}})
    assert valid_events(chat.ChatCompletionChunk, reply)[-1].usage.completion_tokens == 2


def test_transcripts_have_the_sdks_types(servers):
    def transcribe(**fields):
        return servers.graph.http.post(TRANSCRIPTIONS, data=fields, files={"file": recording(seconds=2)})

    assert valid(audio.Transcription, transcribe()).text == "300 hertz"
    assert valid_events(audio.TranscriptionStreamEvent, transcribe(stream=True))[-1].text == "300 hertz"
    words = "la " * 40
    loop, end = valid(audio.TranscriptionVerbose, transcribe(response_format="verbose_json", prompt=words)).segments
    assert loop.compression_ratio == len(words) / len(zlib.compress(words.encode())) > 2.4 > end.compression_ratio
    bare = valid(audio.TranscriptionVerbose, transcribe(response_format="verbose_json", prompt="bare"))
    assert (bare.duration, bare.language, bare.segments) == (2, "unknown", [])


def test_a_transcript_that_the_release_stored_has_the_sdks_type():
    stored = msgspec.msgpack.encode({"text": "a", "segments": [{"start": 0.0, "end": 1.5, "text": "a"}]})
    reply = {"text": "a"} | _verbose(msgspec.msgpack.decode(stored, type=GraphResult), 0.0)
    assert valid(audio.TranscriptionVerbose, reply).duration == 1.5


def test_errors_have_the_sdks_type(servers):
    replies = {
        400: servers.images.http.post(GENERATIONS, json={"prompt": "a", "style": "natural"}),
        401: servers.images.http.get("/v1/models", headers={"Authorization": "Bearer wrong"}),
        404: servers.images.http.post(GENERATIONS, json={"prompt": "a", "model": "gpt-image-2"}),
        405: servers.images.http.delete("/v1/models/demo"),
        500: servers.graph.http.post(CHAT, json={"messages": asking("fail")}),
    }
    errors = {status: valid(types.ErrorObject, refusal(reply, status)) for status, reply in replies.items()}
    assert "--model-alias" in errors[404].message
    stream = servers.graph.http.post(SPEECH, json={"input": "a b nan", "stream_format": "sse"})
    assert "NaN" in valid(types.ErrorObject, valid_events(dict, stream)[-1]["error"]).message


def test_aliases_are_listed_after_the_model(servers):
    models = [valid(types.Model, entry) for entry in servers.images.http.get("/v1/models").json()["data"]]
    assert [model.id for model in models] == ["demo", *IMAGE_ALIASES]
    assert {model.alias_of for model in models[1:]} == {"demo"}
    assert valid(types.Model, servers.images.http.get("/v1/models/dall-e-3")) == models[2]
    assert refusal(servers.images.http.get("/v1/models/tts-1"), 404)["code"] == "model_not_found"
    assert valid(types.Model, servers.graph.http.get("/v1/models/tts-1")).alias_of == MODEL


def test_code_for_openais_image_models_runs_unchanged(servers):
    generate, extra = servers.images.client.images.generate, {"prompt": "a red ring", "extra_body": {"seed": 1}}
    (old,) = generate(model="dall-e-3", quality="standard", style="vivid", n=1, user="ann", **extra).data
    (new,) = generate(
        model="gpt-image-1", quality="auto", size="auto", background="auto", moderation="auto", **extra
    ).data
    assert servers.images.http.get(old.url).content == base64.b64decode(old.b64_json)
    pixels = [Image.open(io.BytesIO(base64.b64decode(entry.b64_json))).tobytes() for entry in (old, new)]
    assert (new.url, pixels[0]) == (None, pixels[1])
    assert generate(model="dall-e-3", response_format="b64_json", **extra).data[0].url is None
    assert generate(model="dall-e-3", response_format="url", **extra).data[0].b64_json is None


def test_openais_voices_are_the_default_unless_one_is_registered(servers):
    server = servers.graph
    names = typing.get_args(typing.get_args(audio.speech_create_params.Voice)[1])
    assert {name: pitch_of_speech(server, voice=name) for name in names} == dict.fromkeys({*names, "alloy"}, 400)
    sample = "data:audio/wav;base64," + base64.b64encode(recording(600)).decode()
    assert pitch_of_speech(server, voice="alloy", ref_audio=sample) == 600
    spoken = server.chat("a", modalities=["text", "audio"], audio={"voice": "coral", "format": "wav"})
    assert spoken.choices[0].message.audio.data and "voice" not in server.request

    upload = server.http.post(VOICES, data={"name": "nova", "consent": "yes"}, files={"audio_sample": recording(700)})
    voice = valid(audio.Voice, upload)
    assert pitch_of_speech(server, voice="nova") == 700
    assert valid(audio.VoiceDeleted, server.http.delete(f"{VOICES}/{voice.id}")).deleted
    assert pitch_of_speech(server, voice="nova") == 400


@pytest.mark.long
def test_litellm(servers, tmp_path):
    (tmp_path / "in.png").write_bytes(PICTURE)
    (tmp_path / "in.wav").write_bytes(recording())
    urls = [servers.images.url, servers.videos.url, servers.graph.url]
    command = [sys.executable, find_spec("litellm_calls").origin, *urls, KEY, tmp_path]
    subprocess.run(command, check=True, timeout=PATIENCE, env={"HOME": str(tmp_path)})  # no proxy, key or callback
    got = pickle.loads((tmp_path / "results.pickle").read_bytes())
    assert {size_of(got[name]["b64_json"]) for name in ("dall-e-3", "gpt-image-1", "demo", "edit")} == {(64, 64)}
    assert got["video"].startswith(b"a fox ")
    assert listen(got["speech"])[:2] == ("mp3", 400)
    assert (got["transcript"], got["chat"]) == ("300 hertz", "one two ")
    assert got["second turn"] == "three "
    assert [text for text in got["stream"] if text] == ["one ", "two "]


def test_the_image_requests_of_open_webui(servers):
    """As version 0.12 sends them. It has no default name for the model that edits."""
    body = {"model": "dall-e-2", "prompt": "a red ring", "n": 1, "size": "512x512", "response_format": "b64_json"}
    quick = {"num_inference_steps": 1, "guidance_scale": 1}  # not its own, but that size is large for the demo
    (entry,) = servers.images.http.post(GENERATIONS, json=body | quick).json()["data"]
    assert size_of(entry["b64_json"]) == (512, 512) and "url" not in entry  # it would fetch a URL instead
    for field in ("image", "image[]"):
        form = {"model": "", "prompt": "a red ring", "response_format": "b64_json"}
        reply = servers.images.http.post(EDITS, data=form, files={field: ("a.png", PICTURE, "image/png")})
        assert size_of(valid(types.ImagesResponse, reply).data[0].b64_json) == (64, 64)


def test_the_audio_requests_of_open_webui(servers):
    server = servers.graph
    refusal(server.http.get("/v1/audio/models"), 404)  # so it asks /v1/models
    assert "tts-1" in [model["id"] for model in server.http.get("/v1/models").json()["data"]]
    assert pitch_of_speech(server, model="tts-1", voice="alloy") == 400
    upload = {"file": ("a.webm", recording(muxer="webm", codec="libopus"), "application/octet-stream")}
    in_full = server.http.build_request("POST", TRANSCRIPTIONS, data={"model": ""}, files=upload)
    headers = {"Content-Type": in_full.headers["Content-Type"]}  # it streams the file, so it states no length
    assert (
        server.http.post(TRANSCRIPTIONS, content=iter([in_full.read()]), headers=headers).json()["text"] == "300 hertz"
    )


def test_the_chat_requests_of_open_webui(servers):
    """It offers its own tools to every model, and their schemas are deep."""
    task = {"type": "object", "properties": {"status": {"type": "string", "enum": ["pending", "completed"]}}}
    parameters = {"type": "object", "properties": {"tasks": {"type": "array", "items": task}}, "required": ["tasks"]}
    tools = [{"type": "function", "function": {"name": "plan", "description": "Plan.", "parameters": parameters}}]
    body = {"model": MODEL, "messages": asking("a b"), "stream": True, "tools": tools}
    chunks = valid_events(chat.ChatCompletionChunk, servers.graph.http.post(CHAT, json=body))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a b "
    assert chunks[-1].warnings[0].startswith("tools: ") and "tools" not in servers.graph.request
    assert servers.graph.chat("a", tools=tools, tool_choice="auto").warnings == chunks[-1].warnings
    assert refusal(servers.graph.http.post(CHAT, json=body | {"tool_choice": "required"}))["param"] == "tool_choice"
    title = {"model": MODEL, "messages": asking("a"), "stream": False, "max_tokens": 1000}
    assert "warnings" not in valid(chat.ChatCompletion, servers.graph.http.post(CHAT, json=title)).to_dict()


def test_the_requests_of_the_vercel_ai_sdk(servers):
    """As @ai-sdk/openai 4.0 sends them. It throws if an image has no b64_json, or a segment lacks one of its fields."""
    for body in ({"model": "dall-e-3", "response_format": "b64_json"}, {"model": "gpt-image-1"}):
        reply = servers.images.http.post(GENERATIONS, json=body | {"prompt": "a", "n": 1})
        assert size_of(reply.json()["data"][0]["b64_json"]) == (64, 64)
    form, upload = {"model": "gpt-image-1", "prompt": "a", "n": 1}, {"image": ("blob", PICTURE, "image/png")}
    assert size_of(servers.images.http.post(EDITS, data=form, files=upload).json()["data"][0]["b64_json"]) == (64, 64)

    server = servers.graph
    assert pitch_of_speech(server, model="tts-1", voice="alloy", response_format="mp3") == 400
    form = {"model": "whisper-1", "response_format": "verbose_json", "timestamp_granularities[]": "segment"}
    reply = server.http.post(TRANSCRIPTIONS, data=form, files={"file": ("audio.wav", recording(), "audio/wav")})
    numbers = ("id", "seek", "start", "end", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    demanded = dict.fromkeys(numbers, int | float) | {"text": str, "tokens": list}
    first, _ = reply.json()["segments"]
    assert all(isinstance(first[name], kind) for name, kind in demanded.items())
    body = {"model": "gpt-4o", "messages": asking("a"), "stream": True, "stream_options": {"include_usage": True}}
    assert valid_events(chat.ChatCompletionChunk, server.http.post(CHAT, json=body))[-1].usage.total_tokens == 2
