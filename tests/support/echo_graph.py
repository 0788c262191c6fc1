"""A conversation graph with no model. It repeats its input, and speaks each word as a tenth of a second of a tone."""

import json
import os
import time
from pathlib import Path

import numpy as np

from impasto.graph import stage
from impasto.graph.builtin.conversation import AudioPart, Conversation, admit

RATE = 16000
WAITING_PITCH = 730  # the reply to a recording of this tone holds the word "wait"
FIELDS = {
    "chat": ("modalities", "voice", "speed", "language", "max_tokens", "temperature", "top_p", "stop", "seed"),
    "speech": ("voice", "speed", "language", "seed"),
    "transcribe": ("language", "prompt", "timestamps"),
}


def pitch_of(samples, rate):
    return round(np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples), -1)


def tone(pitch, seconds, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def summary(value):
    """Return a request with each audio clip and image reduced to a few numbers."""
    if isinstance(value, list):
        return [summary(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "samples" in value:
        samples, rate = value["samples"], value["rate"]
        return {"pitch": pitch_of(samples, rate), "seconds": round(len(samples) / rate, 1)}
    if "pixels" in value:
        return {"shape": value["pixels"].shape, "corner": value["pixels"][0, 0].tolist()}
    return {key: summary(item) for key, item in value.items()}


def think(folder):
    if Path(folder, "broken").exists():
        raise RuntimeError("the weights are gone")
    while Path(folder, "slow").exists():
        time.sleep(0.02)
    fields = {task: (*names, "ref_audio", "ref_text") for task, names in FIELDS.items()}

    @stage(concurrency=8)
    def answer(payload, context):
        request = admit(payload, fields, ("text", "image", "audio"), ("default", "low"))
        Path(folder, "request.json").write_text(json.dumps(summary(payload)))
        if request.prompt == "bare":  # the least that the contract asks for
            return {"text": "", "segments": []}
        if request.task == "transcribe":
            text = request.prompt or f"{pitch_of(request.audio.samples, request.audio.rate):.0f} hertz"
            segments = [{"start": 0.0, "end": 1.5, "text": text}, {"start": 3661.25, "end": 3662, "text": "end"}]
            return {"text": text, "language": "en", "duration": request.audio.seconds, "segments": segments}
        heard = [f"{pitch_of(part.samples, part.rate):.0f} hertz" for part in request.parts if type(part) is AudioPart]
        unread = "I wait" if heard[-1:] == [f"{WAITING_PITCH} hertz"] else "I see"
        words = (request.text or getattr(request.parts[-1], "text", unread)).split()
        for word in words[: request.max_tokens]:
            while word == "wait" and not Path(folder, "go").exists() and not context.cancelled.wait(0.02):
                pass
            if word == "fail":
                raise OSError(f"cannot read {folder}/weights.bin")
            if word == "crash":
                os._exit(3)
            yield word + " "
        said = words[: request.max_tokens]
        usage = {"prompt_tokens": len(request.parts), "completion_tokens": len(said)}
        reason = "stop" if said == words else "length"
        result = {"text": "".join(word + " " for word in said), "usage": usage, "finish_reason": reason}
        return result | ({"transcript": heard[-1]} if heard else {})  # of the last recording, as the voice graph's is

    return answer


def speak():
    @stage(concurrency=8)
    def say(_, chunks, context):
        request, pieces = Conversation.parse(context.request), [np.zeros(0, np.float32)]
        pitch = 200 if request.voice == "low" else 400
        if request.ref_audio:
            pitch = pitch_of(request.ref_audio.samples, request.ref_audio.rate)
        for word in chunks:
            if request.task == "chat":
                yield {"text": word}
            if request.speaks:
                pieces.append(tone(pitch, 0.1 / (request.speed or 1)) * (np.nan if word == "nan " else 1))
                yield {"audio": pieces[-1], "rate": RATE}
        return context.payload() | ({"audio": np.concatenate(pieces), "rate": RATE} if request.speaks else {})

    return say


def count():
    def run(payload):
        time.sleep(payload.get("pause", 0))
        if log := payload.get("log"):  # wait for this file, and add the request's name to it
            while not Path(log).exists():
                time.sleep(0.02)
            with open(log, "a") as file:
                print(payload["name"], file=file)
        yield from range(payload["to"])
        return {"squares": np.arange(payload["to"]) ** 2, "bytes": b"abc"}

    return run


def echo():
    return lambda payload: payload
