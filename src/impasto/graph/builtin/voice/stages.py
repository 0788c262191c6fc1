"""The voice graph's stage factories. Each imports its own model's libraries, so the `speak` process needs no torch."""

import os
import threading
from collections.abc import Callable, Generator, Iterator

from impasto.errors import RequestError
from impasto.graph.api import Context, stage
from impasto.graph.builtin.audio import concatenate_audio
from impasto.graph.builtin.conversation import DEFAULT_VOICE, AudioPart, Conversation, admit
from impasto.graph.builtin.ends import STREAM_CONCURRENCY, Data, Routed
from impasto.graph.builtin.voice.piper import Voice, voice_name
from impasto.graph.builtin.voice.sentences import sentences
from impasto.options import Precision
from impasto.utils.libraries import fast_imports

_SUPPORTED_FIELDS = {
    "chat": ("modalities", "voice", "speed", "language", "max_tokens", "temperature", "top_p", "stop", "seed"),
    "speech": ("voice", "speed", "language"),
    "transcribe": ("language", "prompt", "timestamps", "temperature"),
}


def intake(voices: list[str]) -> Callable[..., object]:
    def validate(payload: object) -> Routed:
        request = admit(payload, _SUPPORTED_FIELDS, ("text", "audio"), voices)
        if request.task == "chat" and request.language is not None and not request.has_audio:
            raise RequestError("is that of the audio in the messages, and they hold none; drop it", "language")
        first = {"chat": ["listen" if request.has_audio else "chat"], "speech": [], "transcribe": ["listen"]}
        last = {"chat": ["chat"], "speech": [], "transcribe": ["listen"]}
        speech = ["speak"] if request.speaks else []
        return {"request": payload, "route": first[request.task] + speech, "awaited": last[request.task] + speech}

    return validate


def listen(model: str, device: str, precision: Precision | None = None) -> Callable[..., object]:
    """Make the stage that transcribes a recording, or replaces the audio in a chat's messages with its transcript."""
    with fast_imports():
        from impasto.graph.builtin.voice.whisper import Whisper

    whisper = Whisper(os.path.expanduser(model), device, precision)

    def transcribe(payload: Data, context: Context) -> Data:
        request = Conversation.parse(payload["request"])
        if request.audio is not None:
            return whisper.transcribe(request.audio, request, context.cancelled)
        messages, transcript = [], ""
        for message in request.messages or ():
            texts, transcripts = [], []
            for part in message.content:
                if isinstance(part, AudioPart):
                    transcripts.append(str(whisper.transcribe(part, request, context.cancelled)["text"]))
                texts.append(transcripts[-1] if isinstance(part, AudioPart) else part.given()["text"])
            messages.append({"role": message.role, "content": [{"type": "text", "text": text} for text in texts]})
            transcript = " ".join(transcripts).strip() if transcripts else transcript
        return {"request": payload["request"] | {"messages": messages}, "transcription": {"transcript": transcript}}

    return transcribe


def after_listening(request_id: str, output: Data) -> str:
    return "chat" if "request" in output else "reply"


def chat(
    model_path: str,
    device: str,
    precision: Precision | None = None,
    max_seq_len: int | None = None,
    mem_fraction_static: float | None = None,
    max_batch_size: int = 16,
) -> Callable[..., object]:
    with fast_imports():
        from impasto.graph.builtin.voice.chat import ChatModel

    model = ChatModel(os.path.expanduser(model_path), device, precision, max_seq_len, mem_fraction_static)

    @stage(concurrency=max_batch_size)
    def answer(payload: Data, context: Context) -> Generator[Data, None, Data]:
        result = yield from model.generate(Conversation.parse(payload["request"]), context.cancelled)
        return {**result, **payload.get("transcription", {})}

    return answer


def speak(voices: list[str], device: str) -> Callable[..., object]:
    if device != "cpu":
        raise RequestError("Piper runs on the CPU; drop it", "speak_gpu")
    threads = os.environ.get("OMP_NUM_THREADS", "")  # this process's share of the cores
    loaded = {voice_name(source): Voice(source, int(threads) if threads.isdigit() else 0) for source in voices}
    loaded[DEFAULT_VOICE] = loaded[voice_name(voices[0])]
    lock = threading.Lock()  # requests interleave, one sentence at a time

    @stage(concurrency=STREAM_CONCURRENCY)
    def say(payload: Data, chunks: Iterator[Data], context: Context) -> Generator[Data, None, Data]:
        request = Conversation.parse(payload["request"])
        voice, audio_chunks = loaded[request.voice or DEFAULT_VOICE], []
        if request.task == "speech" and request.language is not None:
            voice.validate_language(request.language)
        deltas = [request.text] if request.text else (chunk["text"] for chunk in chunks)
        for sentence in sentences(deltas, early=request.task == "chat"):
            with lock:
                if context.cancelled.is_set():
                    break
                samples = concatenate_audio(list(voice.synthesize(sentence, request.speed or 1.0)))
            if len(samples):
                audio_chunks.append(samples)
                yield {"audio": samples, "rate": voice.rate}
        return {"audio": concatenate_audio(audio_chunks), "rate": voice.rate}

    return say
