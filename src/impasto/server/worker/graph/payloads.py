"""Converts between jobs, which hold encoded files, and a graph's payloads, which hold arrays."""

import threading

import msgspec
import numpy as np
from numpy.typing import NDArray

from impasto.errors import GenerationError, RequestError, one_line
from impasto.graph.handle import Chunk
from impasto.media.audio import AudioWriter, read_audio
from impasto.media.image import read_image
from impasto.media.write import Audio, encode_audio
from impasto.server.options import Limits
from impasto.server.protocol import AudioChunk, Data, Emit, GraphResult, JobSpec, JsonChunk, TextChunk

Samples = NDArray[np.float32]

_PCM_RATE = 24000  # raw PCM cannot state its rate, so it is always OpenAI's
_CHUNK_MULTIPLE = 6  # bytes, so that a chunk holds whole 16-bit samples and base64 chunks can be concatenated
_CONTRACT = "the graph breaks the conversation contract"


def payload_of(spec: JobSpec, limits: Limits) -> Data:
    """Decode the images and audio of a job into a request of the conversation contract."""
    reader = _MediaReader(limits)
    payload: Data = spec.values | {"task": spec.task}
    for field in ("audio", "ref_audio"):
        if field in payload:
            payload[field] = reader.audio(payload[field], spec.names.get(field, field))
    if "messages" in payload:
        payload["messages"] = [
            message | {"content": [reader.part(part) for part in message["content"]]} for message in payload["messages"]
        ]
    return payload


class _MediaReader:
    """Decodes the media of one request, whose audio clips share one limit on their length."""

    def __init__(self, limits: Limits) -> None:
        self._limit = limits.max_audio_length
        self._seconds = 0.0

    def part(self, part: Data) -> Data:
        if part["type"] == "image":
            return {"type": "image", "pixels": np.array(read_image(part["data"], part["field"]))}
        if part["type"] == "audio":
            return {"type": "audio"} | self.audio(part["data"], part["field"])
        return part

    def audio(self, data: bytes, field: str) -> Data:
        audio = read_audio(data, field, self._limit)
        self._seconds += audio.samples.shape[1] / audio.rate
        if self._seconds > self._limit:
            raise RequestError(f"takes the request's audio over the limit of {self._limit:g} seconds; send less", field)
        return {"samples": audio.samples[0], "rate": audio.rate}


class JsonEncoder:
    """Passes on the chunks and the result of one request as JSON, for a graph that declares no tasks."""

    def __init__(self, spec: JobSpec, emit: Emit) -> None:
        self._spec, self._emit = spec, emit

    def on_chunk(self, chunk: Chunk) -> None:
        if self._spec.stream:
            self._emit(JsonChunk(chunk.stage, _json(chunk.data)))

    def end(self, result: object) -> GraphResult:
        return GraphResult(json=_json(result))


def _json(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=lambda array: array.tolist())


def _is_spoken(messages: list[Data]) -> bool:
    """Whether the user's last message holds audio."""
    questions = [message["content"] for message in messages if message["role"] == "user"]
    return bool(questions) and any(part["type"] == "audio" for part in questions[-1])


class ConversationEncoder:
    """Checks one request's text and audio against the conversation contract, and encodes them as events and a result.

    A stream ends with whatever the result holds beyond the chunks, so a graph need not send any chunk.
    """

    def __init__(self, spec: JobSpec, emit: Emit, limits: Limits, recording: Data | None = None) -> None:
        self._spec, self._emit, self._limits = spec, emit, limits
        self._duration = len(recording["samples"]) / recording["rate"] if recording else None
        self._lock = threading.Lock()
        self._ended = False
        self._chars = self._samples = 0  # how much text and audio the chunks have held
        self._writer: AudioWriter | None = None
        self._unsent = b""

    def on_chunk(self, chunk: Chunk) -> None:
        if not isinstance(chunk.data, dict) or not isinstance(text := chunk.data.get("text", ""), str):
            raise GenerationError(f"{_CONTRACT}: stage {chunk.stage} should yield a dict with text or audio")
        with self._lock:
            if self._ended:
                return
            if self._spec.stream:
                self._send_text(text)
            if self._spec.format and "audio" in chunk.data:
                samples, rate = self._audio(chunk.data, self._samples)
                self._samples += len(samples)
                if self._spec.stream:
                    self._send_audio(samples, rate)

    def end(self, result: object) -> GraphResult:
        with self._lock:
            self._ended = True
        fields = result if isinstance(result, dict) else {}
        reply = self._validate(fields)
        if reply.duration is None:
            reply.duration = self._duration
        if self._spec.task == "chat" and not _is_spoken(self._spec.values["messages"]):
            reply.transcript = None  # it is that of an earlier question
        if self._spec.stream:
            self._send_text(reply.text[self._chars :])
        if self._spec.format:
            samples, rate = self._audio(fields)
            if not len(samples):  # an MP3, Opus or AAC file without samples cannot be opened
                samples = np.zeros(rate // 10, np.float32)
            if self._spec.stream:
                self._send_audio(samples[self._samples :], rate, last=True)
            elif self._spec.format == "pcm":
                writer = self._new_writer(rate)
                reply.audio = writer.add(samples) + writer.end()
            else:
                reply.audio = encode_audio(Audio(samples[None], rate), self._spec.format)
        return reply

    def _validate(self, result: Data) -> GraphResult:
        needed = {"text"} if self._spec.task != "speech" else set()
        needed |= {"audio", "rate"} if self._spec.format else set()
        needed |= {"segments"} if self._spec.values.get("timestamps") else set()
        if missing := needed - result.keys():
            raise GenerationError(f"{_CONTRACT}: its result lacks {', '.join(sorted(missing))}")
        try:
            return msgspec.convert({key: result[key] for key in result.keys() - {"audio", "json"}}, GraphResult)
        except msgspec.ValidationError as error:
            raise GenerationError(f"{_CONTRACT}: {one_line(error)}") from None

    def _audio(self, data: Data, before: int = 0) -> tuple[Samples, int]:
        samples, rate = data["audio"], data.get("rate")
        is_mono = isinstance(samples, np.ndarray) and samples.ndim == 1 and samples.dtype.kind == "f"
        if not is_mono or not isinstance(rate, int) or rate <= 0:
            raise GenerationError(f"{_CONTRACT}: audio should be a mono float array, with a rate")
        if not np.isfinite(samples).all():
            raise GenerationError("the audio came out as NaN; load the model in a wider precision")
        if before + len(samples) > (limit := self._limits.max_audio_length) * rate:
            field = "text" if self._spec.task == "speech" else "max_tokens"
            raise RequestError(f"the audio would be over the limit of {limit:g} seconds; ask for less", field)
        return samples, rate

    def _new_writer(self, rate: int) -> AudioWriter:
        return AudioWriter(self._spec.format, rate, _PCM_RATE if self._spec.format == "pcm" else rate)

    def _send_text(self, text: str) -> None:
        if text:
            self._chars += len(text)
            self._emit(TextChunk(text))

    def _send_audio(self, samples: Samples, rate: int, last: bool = False) -> None:
        self._writer = self._writer or self._new_writer(rate)
        data = self._unsent + self._writer.add(samples) + (self._writer.end() if last else b"")
        size = len(data) if last else len(data) - len(data) % _CHUNK_MULTIPLE
        self._unsent = data[size:]
        if size:
            self._emit(AudioChunk(data[:size]))
