"""The built-in voice graph behind a server, with real weights."""

import base64

import pytest
from openai.types.audio import TranscriptionVerbose

from graph_server import asking
from helpers import blocks
from serving import Server, refusal
from voices import steady_voice

pytestmark = pytest.mark.long

QUESTION = "Tell me the name of the capital city of France."


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    flags = ["--max-seq-len", 512, "--text-to-speech", steady_voice(tmp_path_factory.mktemp("piper"))]
    with Server(tmp_path_factory.mktemp("voice"), "--graph", "voice", *flags, device=None) as server:
        yield server


def say(server, text):
    return server.client.audio.speech.create(model="voice", voice="alloy", input=text, response_format="wav").content


def test_a_spoken_question_gets_a_right_spoken_answer(voice):
    question = {"data": base64.b64encode(say(voice, QUESTION)).decode(), "format": "wav"}
    reply = voice.client.chat.completions.create(
        model="voice",
        messages=asking([{"type": "input_audio", "input_audio": question}]),
        modalities=["text", "audio"],
        audio={"voice": "default", "format": "mp3"},
        max_completion_tokens=16,
    )
    assert "France" in reply.input_transcript
    audio = reply.choices[0].message.audio
    assert "Paris" in audio.transcript
    heard = voice.client.audio.transcriptions.create(
        model="voice", file=base64.b64decode(audio.data), language="en", response_format="verbose_json"
    )
    assert "paris" in heard.text.lower()
    assert 0 <= heard.segments[0].start < heard.segments[0].end
    assert TranscriptionVerbose.model_validate(heard.to_dict(), strict=True).segments[0].avg_logprob < 0


def test_the_docs_example_prints_an_answer(voice, capsys):
    (code,) = blocks("docs/reference/serving-graphs.md", "py")
    exec(code.replace("http://localhost:30000", voice.url).replace("stream=True", "stream=True, max_tokens=8"), {})
    assert "sky" in capsys.readouterr().out


def test_the_graphs_own_refusals_keep_their_fields(voice):
    reply = voice.http.post("/v1/audio/speech", json={"input": "Hello.", "seed": 1, "stream_format": "sse"})
    assert refusal(reply)["param"] == "seed"
    reply = voice.http.post("/v1/chat/completions", json={"messages": asking("Hello."), "max_tokens": 512})
    assert refusal(reply)["param"] == "max_tokens"
