"""The built-in graphs behind a server, with real weights."""

import base64

import numpy as np
import openai
import pytest

from graph_server import asking
from helpers import PROMPT, STANDARD_CALL, blocks, stock, stock_pipeline
from loading import own_pipeline, write_lora
from serving import Server, image_of, refusal
from voices import steady_voice

pytestmark = pytest.mark.long

QUESTION = "Tell me the name of the capital city of France."


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    flags = ["--max-seq-len", 512, "--text-to-speech", steady_voice(tmp_path_factory.mktemp("piper"))]
    with Server(tmp_path_factory.mktemp("voice"), "--graph", "voice", *flags, device=None) as server:
        yield server


def say(server, text):
    return server.client.audio.speech.create(model="voice", voice="default", input=text, response_format="wav").content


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


def test_the_docs_example_prints_an_answer(voice, capsys):
    (code,) = blocks("docs/serving-graphs.md", "py")
    exec(code.replace("http://localhost:30000", voice.url).replace("stream=True", "stream=True, max_tokens=8"), {})
    assert "sky" in capsys.readouterr().out


def test_the_graphs_own_refusals_keep_their_fields(voice):
    reply = voice.http.post("/v1/audio/speech", json={"input": "Hello.", "seed": 1, "stream_format": "sse"})
    assert refusal(reply)["param"] == "seed"
    reply = voice.http.post("/v1/chat/completions", json={"messages": asking("Hello."), "max_tokens": 512})
    assert refusal(reply)["param"] == "max_tokens"


def test_the_diffusion_graph_equals_stock_diffusers(tmp_path, folder):
    lora = write_lora(tmp_path / "ink.safetensors", own_pipeline(folder("demo")), 0)
    call = STANDARD_CALL | {"num_inference_steps": 4}
    (expected,) = stock(stock_pipeline(folder("demo")), 1, prompt=PROMPT, **call)
    with Server(tmp_path, "demo", "--graph", "diffusion", "--lora-path", lora, "--lora-scale", 0) as server:

        def generate(**fields):
            extra = {"seed": 1} | call | fields
            return image_of(server.client.images.generate(prompt=PROMPT, extra_body=extra).data[0])

        assert np.array_equal(generate(), expected)
        assert not np.array_equal(generate(lora="ink"), expected)
        assert server.client.models.retrieve("demo").stages == ["encode", "denoise", "decode"]
        assert server.metric("graph_stage_run_seconds_total", stage="denoise") > 0
        assert server.metric("batch_size_count") > 0
        with pytest.raises(openai.BadRequestError, match="partial_images"):
            server.client.images.generate(prompt=PROMPT, stream=True, partial_images=1)
        with pytest.raises(openai.NotFoundError, match="has POST /v1/images/generations"):
            server.client.chat.completions.create(model="demo", messages=asking("Hello."))
