"""A conversation graph's routes, through the openai SDK."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import openai
import pytest
from openai.types.audio import speech_create_params, transcription_create_params, voice_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params
from PIL import Image

from impasto import RequestError
from impasto.media.audio import read_audio
from impasto.server.openai import graph_bodies

from graph_server import MODEL, GraphServer, asking, listen, recording
from serving import data_url, hanging_up, refusal

CODECS = {"mp3": "mp3", "opus": "opus", "aac": "aac", "flac": "flac", "wav": "pcm_s16le", "pcm": "pcm_s16le"}
TEN_WORDS = "a b c d e f g h i j"
SPOKEN = {"modalities": ["text", "audio"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory, sites):
    limits = ("--max-audio-length", 5, "--max-pixels", 128 * 128, "--allowed-media-domains", sites.allowed.host)
    with GraphServer(tmp_path_factory.mktemp("echo_graph"), *limits) as server:
        yield server


def audio_part(audio):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(audio).decode(), "format": "wav"}}


def image_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def transcribe(server, audio=None, **fields):
    return server.client.audio.transcriptions.create(model=MODEL, file=audio or recording(), **fields)


def events(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def test_a_written_reply_and_every_field_that_reaches_the_graph(server):
    fields = {"temperature": 0, "top_p": 0, "seed": 0, "stop": ["x"]}
    neutral = {"n": 1, "frequency_penalty": 0, "store": False, "response_format": {"type": "text"}}
    reply = server.chat("one two three", max_completion_tokens=2, **fields, **neutral)
    ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.message.audio) == ("one two ", "length", None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (1, 2, 3)
    messages = asking([{"type": "text", "text": "one two three"}])
    assert server.request == {"task": "chat", "messages": messages, "max_tokens": 2} | fields


def test_images_and_audio_reach_the_graph_as_arrays(server, sites):
    link = {"type": "audio_url", "audio_url": {"url": "data:;base64," + base64.b64encode(recording(500)).decode()}}
    red = image_part(data_url(Image.new("RGB", (5, 3), "red")))
    server.chat([red, audio_part(recording(300, 2)), link, image_part(f"{sites.allowed.url}/image")])
    *parts, fetched = server.request["messages"][0]["content"]
    clips = [{"pitch": 300, "seconds": 2}, {"pitch": 500, "seconds": 1}]
    assert parts == [{"shape": [3, 5, 3], "corner": [255, 0, 0]}, *clips]
    assert fetched["shape"][2] == 3
    with pytest.raises(openai.BadRequestError, match="does not fetch from"):
        server.chat([image_part(f"{sites.other.url}/image")])
    assert not sites.other.asked


@pytest.mark.parametrize("format", ["wav", "mp3", "pcm16"])
def test_a_spoken_reply_can_be_sent_back_as_history(server, format):
    message = server.chat(TEN_WORDS, **SPOKEN, audio={"voice": "low", "format": format}).choices[0].message
    assert message.audio.transcript == message.content == TEN_WORDS + " "
    codec, pitch, seconds = listen(base64.b64decode(message.audio.data), format)
    assert (codec, pitch, seconds) == (CODECS[format.removesuffix("16")], 200, pytest.approx(1, abs=0.06))
    history = [{"role": "developer", "content": "Be brief."}, message, *asking("more")]
    server.client.chat.completions.create(model=MODEL, messages=history)
    said = [(turn["role"], turn["content"][0]["text"]) for turn in server.request["messages"]]
    assert said == [("system", "Be brief."), ("assistant", message.content), ("user", "more")]


def test_a_stream_sends_text_and_audio_before_the_reply_is_finished(server):
    chunks = []
    stream = server.chat("one wait two", **SPOKEN, stream=True, stream_options={"include_usage": True})
    for chunk in stream:
        chunks.append(ChatCompletionChunk.model_validate(chunk.to_dict()))
        if chunk.choices and chunk.choices[0].delta.audio.data:
            (server.folder / "go").touch()  # the graph goes on only once audio has arrived
    (server.folder / "go").unlink()
    *choices, last = [chunk.choices and chunk.choices[0] for chunk in chunks]
    assert [choice.delta.content for choice in choices if choice.delta.content] == ["one ", "wait ", "two "]
    audio = b"".join(base64.b64decode(choice.delta.audio.data or "") for choice in choices)
    assert listen(audio, "pcm") == ("pcm_s16le", 400, 0.3)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]
    assert (last, chunks[-1].usage.total_tokens) == ([], 4)


def test_the_sdk_joins_a_stream_into_the_whole_reply(server):
    asked = {"model": MODEL, "messages": asking(TEN_WORDS), **SPOKEN, "audio": {"voice": "default", "format": "pcm16"}}
    with server.client.chat.completions.stream(**asked) as stream:
        joined = stream.get_final_completion().choices[0].message
    whole = server.client.chat.completions.create(**asked).choices[0].message
    assert (joined.role, joined.content, joined.audio.transcript) == ("assistant", whole.content, whole.content)
    assert joined.audio.data == whole.audio.data
    assert server.http.post("/v1/chat/completions", json=asked | {"stream": True}).text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("format", CODECS)
@pytest.mark.parametrize("way", [None, "audio", "sse"])
def test_speech_in_every_format_whole_or_streamed(server, format, way):
    reply = server.http.post(
        "/v1/audio/speech", json={"input": TEN_WORDS, "response_format": format, "stream_format": way}
    )
    data = reply.content
    if way == "sse":
        *deltas, done = events(reply)
        assert ({delta["type"] for delta in deltas}, done["type"]) == ({"speech.audio.delta"}, "speech.audio.done")
        assert len(deltas) >= 5
        data = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert listen(data, format) == (CODECS[format], 400, pytest.approx(1, abs=0.16))
    assert reply.headers["content-type"].startswith("text/event-stream" if way == "sse" else "audio/")


def test_the_fields_of_speech(server):
    sample = "data:audio/wav;base64," + base64.b64encode(recording(700)).decode()
    extra = {"language": "en", "seed": 0, "ref_text": "hum"}
    audio = server.speech(TEN_WORDS, speed=2, response_format="wav", extra_body=extra | {"ref_audio": sample})
    assert listen(audio) == ("pcm_s16le", 700, 0.5)
    given = {"task": "speech", "text": TEN_WORDS, "speed": 2, "ref_audio": {"pitch": 700, "seconds": 1}}
    assert server.request == given | extra
    assert listen(server.speech(TEN_WORDS, "low"))[:2] == ("mp3", 200)


@pytest.mark.parametrize("format", CODECS)
@pytest.mark.parametrize("fields", [{}, {"stream_format": "audio"}])
def test_nothing_to_say_is_a_moment_of_silence(server, format, fields):
    data = server.speech(" ", response_format=format, **fields)
    if format == "pcm":
        assert data == bytes(4800)
        return
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
    assert 0.05 < sum(frame.samples / frame.sample_rate for frame in frames) < 0.3
    assert all(abs(frame.to_ndarray()).max() < 1e-4 for frame in frames)


@pytest.mark.parametrize(
    ("muxer", "codec", "rate"),
    [("mp3", "libmp3lame", 44100), ("webm", "libopus", 48000), ("mp4", "aac", 22050), ("flac", "flac", 96000)],
)
def test_any_upload_is_transcribed(server, muxer, codec, rate):
    reply = transcribe(server, recording(300, 2, muxer, codec, rate))
    assert (reply.text, reply.usage.seconds) == ("300 hertz", pytest.approx(2, abs=0.1))


def test_the_formats_of_a_transcript(server):
    assert transcribe(server, response_format="text") == "300 hertz\n"
    verbose = transcribe(server, response_format="verbose_json", timestamp_granularities=["segment"], language="en")
    assert (verbose.language, verbose.duration, verbose.segments[1].start) == ("en", 1, 3661.25)
    assert server.request["language"] == "en"
    srt = "1\n00:00:00,000 --> 00:00:01,500\n300 hertz\n\n2\n01:01:01,250 --> 01:01:02,000\nend\n\n"
    assert transcribe(server, response_format="srt") == srt
    delta, done = transcribe(server, stream=True)
    assert (delta.delta, done.text) == ("300 hertz", "300 hertz")


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_words_in_subtitles_stay_words(server, format):
    words = "<b>a</b> &amp;\n\n9\n00:00:05,000 --> 00:00:06,000\nb"
    text = transcribe(server, response_format=format, prompt=words)
    with av.open(io.BytesIO(text.encode())) as container:
        cues = [packet.decode()[0].dialogue.decode() for packet in container.demux() if packet.size]
    assert [cue.replace("\u2060", "") for cue in cues] == [" ".join(words.split()), "end"]


def test_a_playlist_cannot_name_a_file_of_the_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mp3").write_bytes(recording(muxer="mp3", codec="libmp3lame"))
    playlist = b"ffconcat version 1.0\nfile own.mp3\n"
    with av.open(io.BytesIO(playlist)) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    with pytest.raises(RequestError, match="file: is not audio"):
        read_audio(playlist, "file", 5)


@pytest.mark.parametrize(
    ("body", "params"),
    [
        (graph_bodies.Chat, completion_create_params.CompletionCreateParamsStreaming),
        (graph_bodies.Speech, speech_create_params.SpeechCreateParams),
        (graph_bodies.Transcription, transcription_create_params.TranscriptionCreateParamsStreaming),
        (graph_bodies.VoiceUpload, voice_create_params.CreateVoiceRequestAudioSample),
        (graph_bodies.VoiceUpload, voice_create_params.CreateVoiceRequestPrompt),
    ],
)
def test_every_field_of_the_sdk_is_known(body, params):
    assert not params.__annotations__.keys() - body.model_fields.keys() - body.unsupported.keys()


def test_bad_requests_are_refused_by_name(server):
    big, part = image_part(data_url(Image.new("RGB", (129, 128)))), "messages[0].content[0]"
    chats = [
        ({"n": 2}, "n"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"temprature": 1}, "temprature"),
        ({"max_tokens": 1, "max_completion_tokens": 1}, "max_tokens"),
        ({"max_completion_tokens": 2**40, "stream": True}, "max_completion_tokens"),
        ({"max_tokens": str(10**30)}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"audio": {"voice": "low"}}, "audio"),
        ({"audio": {"voice": "nobody"}, **SPOKEN}, "audio.voice"),
        ({"audio": {"format": "midi"}, **SPOKEN}, "audio.format"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "a", "name": "b"}]}, "messages[0].name"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"messages": asking([{"type": "file"}])}, f"{part}.type"),
        ({"messages": asking([big])}, f"{part}.image_url"),
        ({"messages": asking([image_part(str(server.log_file))])}, f"{part}.image_url"),
        ({"messages": asking([image_part("data:,", detail="low")])}, f"{part}.image_url.detail"),
        ({"messages": asking([audio_part(b"noise")])}, f"{part}.input_audio"),
        ({"messages": asking([audio_part(recording(seconds=3))] * 2)}, "messages[0].content[1].input_audio"),
    ]
    for fields, param in chats:
        reply = server.http.post("/v1/chat/completions", json={"messages": asking("a")} | fields)
        assert refusal(reply)["param"] == param
    speeches = [{"instructions": "a"}, {"input": ""}, {"input": "a " * 51}, {"speed": 5}, {"ref_text": "a"}]
    for fields in [*speeches, {"voice": "../low"}, {"ref_audio": str(server.log_file)}]:
        assert [refusal(server.http.post("/v1/audio/speech", json={"input": "a"} | fields))["param"]] == [*fields]
    for fields in ({"temperature": 1}, {"response_format": "diarized_json"}, {"timestamp_granularities": "word"}):
        reply = server.http.post("/v1/audio/transcriptions", data=fields, files={"file": recording()})
        assert [refusal(reply)["param"]] == [*fields]
    for audio, words in ((recording(seconds=6), "limit of 5 seconds"), (b"", "not audio")):
        error = refusal(server.http.post("/v1/audio/transcriptions", files={"file": audio}))
        assert (error["param"], words in error["message"]) == ("file", True)
    assert refusal(server.http.post("/v1/audio/speech", json={"input": "a", "model": "tts-1"}), 404)["param"] == "model"


def test_a_failure_names_the_stage_and_no_path(server):
    reply = server.http.post("/v1/chat/completions", json={"messages": asking("fail")})
    assert refusal(reply, 500)["message"] == "stage think failed: OSError: cannot read <path>"
    assert "NaN" in refusal(server.http.post("/v1/audio/speech", json={"input": "nan"}), 500)["message"]
    stream = server.chat("one wait fail", stream=True)
    (server.folder / "go").touch()
    with pytest.raises(openai.APIError, match="stage think failed"):
        list(stream)
    (server.folder / "go").unlink()
    with pytest.raises(httpx.RemoteProtocolError):  # bare audio has no other way to say so
        server.http.post("/v1/audio/speech", json={"input": "a b nan", "stream_format": "audio"})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": asking("a wait")}),
        ("/v1/chat/completions", {"messages": asking("a wait"), "stream": True}),
        ("/v1/audio/speech", {"input": "a wait", "stream_format": "audio"}),
    ],
)
def test_a_disconnect_cancels_the_request_in_every_stage(server, path, body):
    server.running(0)
    with hanging_up(server, path, body):
        server.running(1)
    server.running(0)
    server.idle()


def test_requests_at_once_keep_apart_and_are_counted(server):
    server.running(0)
    names = ("requests_total", "run_seconds_total", "wait_seconds_total")
    before = [server.metric(f"graph_stage_{name}", stage="think") for name in names]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda n: server.chat(f"{n} {n}").choices[0].message.content, range(16)))
    assert replies == [f"{n} {n} " for n in range(16)]
    server.running(0)
    count, *times = [server.metric(f"graph_stage_{name}", stage="think") for name in names]
    assert count == before[0] + 16
    assert all(now > then for now, then in zip(times, before[1:], strict=True))


def test_a_key_repeats_a_reply_but_not_a_stream(server):
    key = {"Idempotency-Key": "once"}
    first = server.speech("a b", extra_headers=key)
    server.chat("other")
    assert server.speech("a b", extra_headers=key) == first
    assert server.request["task"] == "chat"
    with pytest.raises(openai.BadRequestError, match="Idempotency-Key"):
        server.chat("a", stream=True, extra_headers={"Idempotency-Key": "twice"})


def test_the_server_says_what_it_is_and_is_not(server):
    (model,) = server.client.models.list()
    assert (model.id, model.stages) == (MODEL, ["think", "speak"])
    assert model.capabilities["tasks"] == ["chat", "speech", "transcribe"]
    with pytest.raises(openai.NotFoundError, match="has POST /v1/chat/completions, /v1/audio/speech"):
        server.client.images.generate(prompt="a")
    assert "cannot sleep" in refusal(server.http.post("/sleep"))["message"]
    assert server.health() == "ok"
    assert "stream_format" in server.http.get("/docs").text
