"""The voice graph, running in its own processes with its real default weights."""

import re
from threading import Event

import numpy as np
import pytest
import torch
import transformers

from impasto import CancelledError, RequestError
from impasto.graph import Graph, load_config
from impasto.graph.builtin.audio import resample
from impasto.graph.builtin.conversation import AudioPart, Conversation
from impasto.graph.builtin.voice.whisper import Whisper

from helpers import idle_stats
from voices import steady_voice

pytestmark = pytest.mark.long

QUESTION = "Tell me the name of the capital city of France."
LONG_QUESTION = "Why is the sky blue?"


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    with Graph.load("voice", max_seq_len=512, text_to_speech=steady_voice(tmp_path_factory.mktemp("piper"))) as graph:
        yield graph


def speak(graph, text, **fields):
    result = graph.run({"task": "speech", "text": text, **fields})
    return {"samples": result["audio"], "rate": result["rate"]}


def transcribe(graph, audio, **fields):
    return graph.run({"task": "transcribe", "audio": audio, **fields})


def chat_request(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def words(text):
    return re.findall(r"\w+", text.lower())


def stages_run_by(graph, request):
    before = idle_stats(graph)
    graph.run(request)
    after = graph.stats()
    return {name for name in ("listen", "chat", "speak") if after[name]["count"] > before[name]["count"]}


def test_a_spoken_question_gets_a_right_spoken_answer(graph):
    handle = graph.submit(chat_request([{"type": "audio", **speak(graph, QUESTION)}], modalities=["text", "audio"]))
    chunks, result = [chunk.data for chunk in handle], handle.result()
    assert {"capital", "france"} <= set(words(result["transcript"]))
    assert "Paris" in result["text"]
    assert "paris" in words(
        transcribe(graph, {"samples": result["audio"], "rate": result["rate"]}, language="en")["text"]
    )
    assert "".join(chunk.get("text", "") for chunk in chunks) == result["text"]
    assert np.array_equal(np.concatenate([chunk["audio"] for chunk in chunks if "audio" in chunk]), result["audio"])


def test_audio_starts_while_the_reply_is_written_and_a_cancel_frees_the_stages(graph):
    handle = graph.submit(chat_request(LONG_QUESTION, modalities=["text", "audio"], max_tokens=400))
    chunks = (chunk.data for chunk in handle)
    next(chunk for chunk in chunks if "audio" in chunk)
    assert next(chunk for chunk in chunks if "text" in chunk)
    assert handle.cancel()
    with pytest.raises(CancelledError):
        handle.result()
    assert "Paris" in graph.run(chat_request(QUESTION))["text"]


def test_concurrent_greedy_replies_equal_generate(graph):
    name = graph.config.model_path
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    requests = [
        chat_request(QUESTION, max_tokens=12),
        chat_request(LONG_QUESTION, max_tokens=10),
        chat_request("Name a big animal.", max_tokens=3),
    ]
    for request, handle in [(request, graph.submit(request)) for request in requests]:
        inputs = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=request["max_tokens"])[0, length:]
        assert handle.result() == {
            "text": tokenizer.decode(tokens, skip_special_tokens=True),
            "finish_reason": "stop" if tokens[-1] == tokenizer.eos_token_id else "length",
            "usage": {"prompt_tokens": length, "completion_tokens": len(tokens)},
        }


def test_each_task_runs_only_the_stages_that_it_needs(graph):
    silence = {"samples": np.zeros(8000, np.float32), "rate": 8000}
    assert stages_run_by(graph, chat_request("Hello", max_tokens=2)) == {"chat"}
    assert stages_run_by(graph, {"task": "speech", "text": "Hello"}) == {"speak"}
    assert stages_run_by(graph, {"task": "transcribe", "audio": silence}) == {"listen"}
    assert stages_run_by(graph, chat_request([{"type": "audio", **silence}], max_tokens=2)) == {"listen", "chat"}


def test_a_long_recording_is_transcribed_whole_with_times(graph):
    first, last = speak(graph, "The weather is very cold today."), speak(graph, QUESTION)
    pause = np.zeros(60 * first["rate"], np.float32)
    samples = np.concatenate([first["samples"], pause, last["samples"]])
    result = transcribe(graph, {"samples": samples, "rate": first["rate"]}, timestamps=True)
    assert (result["language"], result["duration"]) == ("en", len(samples) / first["rate"])
    assert "cold" in words(result["segments"][0]["text"]) and result["segments"][0]["start"] < 1
    assert "france" in words(result["segments"][-1]["text"]) and 61 < result["segments"][-1]["end"] < 67
    assert not [segment for segment in result["segments"] if 10 < segment["start"] < segment["end"] < 55]
    first, last = result["segments"][0], result["segments"][-1]
    assert first["seek"] == 0 and 100 * last["start"] - 3000 < last["seek"] <= 100 * last["start"]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_segments_figures_are_those_of_stock_whisper(graph, tmp_path, beams):
    name = load_config("voice").speech_to_text
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model.generation_config.num_beams = beams
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    speech = speak(graph, QUESTION)
    clip = AudioPart(samples=resample(speech["samples"], speech["rate"], 16000), rate=16000)
    whisper, widths = Whisper(str(tmp_path)), set()
    whisper._model.register_forward_hook(lambda _, __, output: widths.add(len(output.logits)))
    request = Conversation(task="transcribe", audio=clip, timestamps=True, language="en")
    (segment,) = whisper.transcribe(clip, request, Event())["segments"]
    assert widths == {beams}

    features = processor(clip.samples, sampling_rate=16000, return_tensors="pt").input_features
    options = dict(language="en", task="transcribe", return_timestamps=True, force_unique_generate_call=True)
    output = model.generate(features, **options, return_dict_in_generate=True, output_scores=True)
    chosen = output.sequences[0, 3:]
    logprobs = torch.cat(output.scores)[: len(chosen)].log_softmax(-1).gather(1, chosen[:, None])
    first = model(features, decoder_input_ids=output.sequences[:, :1]).logits[0, 0].softmax(-1)
    assert segment["tokens"] == chosen[:-1].tolist()
    assert segment["avg_logprob"] == pytest.approx(logprobs.mean().item(), rel=0.01)
    no_speech = first[processor.tokenizer.convert_tokens_to_ids("<|nocaptions|>")].item()
    assert segment["no_speech_prob"] == pytest.approx(no_speech, rel=0.01)


def test_a_prompt_is_not_part_of_the_transcript(graph):
    transcript = words(transcribe(graph, speak(graph, QUESTION), prompt="A quiz about countries.")["text"])
    assert "france" in transcript and "quiz" not in transcript


@pytest.mark.parametrize("length", [0, 3, 48000])
def test_silence_is_an_empty_transcript(graph, length):
    result = transcribe(graph, {"samples": np.zeros(length, np.float32), "rate": 48000}, timestamps=True)
    assert result == {"text": "", "language": None, "duration": length / 48000, "segments": []}


def test_speech_follows_its_speed_and_streams_by_sentence(graph):
    slow, fast = (speak(graph, QUESTION, speed=speed, voice="default", language="en-US") for speed in (0.5, 2))
    assert len(slow["samples"]) > 2 * len(fast["samples"])
    handle = graph.submit({"task": "speech", "text": "Dr. Lee paid 3.50. Why? ***", "voice": "en_US-ljspeech-medium"})
    assert len(list(handle)) == 2
    assert np.array_equal(speak(graph, QUESTION, speed=2)["samples"], fast["samples"])  # the voice is deterministic
    assert len(speak(graph, "...")["samples"]) == 0


AUDIO = {"samples": np.zeros(10, np.float32), "rate": 16000}


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ("hello", "a request is a dict"),
        ({}, "messages: is required"),
        (chat_request("Hi", temprature=1), "temprature: no such option; did you mean temperature"),
        (chat_request("Hi", voice="default"), "voice: has no effect on a written reply"),
        (chat_request("Hi", language="en"), "language: is that of the audio"),
        (chat_request("Hi", stop=[""]), "stop: holds an empty text"),
        (chat_request("Hi", max_tokens=600, modalities=["audio"]), "max_tokens: .* of 512 tokens"),
        (chat_request("Hi " * 600), "messages: .* limit is 512"),
        (
            chat_request([{"type": "image", "pixels": np.zeros((4, 4, 3), np.uint8)}]),
            "messages: this graph takes no image",
        ),
        (chat_request([{"type": "audio", "samples": np.full(9, np.nan), "rate": 8000}]), r"content\[0\]: .* holds NaN"),
        ({"task": "speech", "text": "Hi", "voice": "alloy"}, "voice: .* the voices are default, en_US"),
        ({"task": "speech", "text": "Hi", "seed": 0}, "seed: this graph cannot apply it"),
        ({"task": "speech", "text": "Hi", "ref_audio": AUDIO}, "ref_audio: this graph cannot apply it"),
        ({"task": "speech", "text": "Hi", "language": "fr"}, "language: this voice speaks en"),
        ({"task": "transcribe", "audio": AUDIO | {"samples": np.zeros((2, 9))}}, "audio: .* mono"),
        ({"task": "transcribe", "audio": AUDIO, "language": "elvish"}, "language: this model does not know"),
        ({"task": "transcribe", "audio": AUDIO, "prompt": "word " * 300}, "prompt: .* limit is 224"),
    ],
)
def test_a_bad_request_is_refused_by_name(graph, payload, message):
    with pytest.raises(RequestError, match=message):
        graph.run(payload, timeout=120)


def test_each_model_can_be_swapped():
    config = load_config("voice", model_path="a/chat", speech_to_text="a/whisper", text_to_speech=["/x/me.onnx", "you"])
    stages = config.topology.stages
    assert (config.model_path, stages["listen"].factory_args["model"]) == ("a/chat", "a/whisper")
    assert stages["speak"].factory_args["voices"] == ["/x/me.onnx", "you"]
    assert config.capabilities.voices == ["default", "me", "you"]
    assert load_config(config.to_dict()) == config
    with pytest.raises(RequestError, match="speech_to_text: cannot apply"):
        load_config(config.to_dict() | {"speech_to_text": "openai/whisper-small"})
