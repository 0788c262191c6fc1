"""A graph's chunks and result, as plain data and encoded audio."""

import threading
from typing import Any, Protocol

import msgspec
import numpy as np

from impasto.errors import GenerationError, RequestError, one_line
from impasto.graph.handle import Chunk
from impasto.media.audio import AudioWriter
from impasto.media.write import Audio, encode_audio
from impasto.server.chat_protocol import GraphResult
from impasto.server.options import Limits
from impasto.server.protocol import AudioChunk, Data, Emit, JobSpec, JsonChunk, TextChunk

_PCM_RATE = 24000  # bare samples cannot state their rate, and this is OpenAI's
_WHOLE = 6  # bytes: such pieces are whole 16-bit samples, and their base64 texts can be joined
_CONTRACT = "the graph breaks the conversation contract"


class Answer(Protocol):
    def hear(self, chunk: Chunk) -> None: ...

    def end(self, result: Any) -> GraphResult: ...


class PlainAnswer:
    def __init__(self, order: JobSpec, emit: Emit) -> None:
        self._order, self._emit = order, emit

    def hear(self, chunk: Chunk) -> None:
        if self._order.stream:
            self._emit(JsonChunk(chunk.stage, _json(chunk.data)))

    def end(self, result: Any) -> GraphResult:
        return GraphResult(json=_json(result))


def _json(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=lambda array: array.tolist())


class SpokenAnswer:
    """A stream ends with whatever the result holds beyond the chunks, so a graph need not send any."""

    def __init__(self, order: JobSpec, emit: Emit, limits: Limits) -> None:
        self._order, self._emit, self._limits = order, emit, limits
        self._lock = threading.Lock()
        self._over = False
        self._letters = self._samples = 0  # that have come in chunks
        self._writer: AudioWriter | None = None
        self._unsent = b""

    def hear(self, chunk: Chunk) -> None:
        if not isinstance(chunk.data, dict) or not isinstance(text := chunk.data.get("text", ""), str):
            raise GenerationError(f"{_CONTRACT}: stage {chunk.stage} should yield a dict with text or audio")
        with self._lock:
            if self._over:
                return
            if self._order.stream:
                self._send_text(text)
            if self._order.format and "audio" in chunk.data:
                samples, rate = self._audio(chunk.data, self._samples)
                self._samples += len(samples)
                if self._order.stream:
                    self._send_audio(samples, rate)

    def end(self, result: Any) -> GraphResult:
        with self._lock:
            self._over = True
        plain = self._plain(result)
        if self._order.stream:
            self._send_text(plain.text[self._letters :])
        if self._order.format:
            samples, rate = self._audio(result)
            if not len(samples):  # an MP3, Opus or AAC file without samples cannot be opened
                samples = np.zeros(rate // 10, np.float32)
            if self._order.stream:
                self._send_audio(samples[self._samples :], rate, last=True)
            elif self._order.format == "pcm":
                writer = self._new_writer(rate)
                plain.audio = writer.add(samples) + writer.end()
            else:
                plain.audio = encode_audio(Audio(samples[None], rate), self._order.format)
        return plain

    def _plain(self, result: Any) -> GraphResult:
        needed = {"text"} if self._order.task != "speech" else set()
        needed |= {"audio", "rate"} if self._order.format else set()
        needed |= {"segments"} if self._order.values.get("timestamps") else set()
        if missing := needed - (result.keys() if isinstance(result, dict) else set()):
            raise GenerationError(f"{_CONTRACT}: its result lacks {', '.join(sorted(missing))}")
        try:
            return msgspec.convert({key: result[key] for key in result.keys() - {"audio", "json"}}, GraphResult)
        except msgspec.ValidationError as error:
            raise GenerationError(f"{_CONTRACT}: {one_line(error)}") from None

    def _audio(self, data: Data, before: int = 0) -> tuple[Any, int]:
        samples, rate = data["audio"], data.get("rate")
        is_mono = isinstance(samples, np.ndarray) and samples.ndim == 1 and samples.dtype.kind == "f"
        if not is_mono or not isinstance(rate, int) or rate <= 0:
            raise GenerationError(f"{_CONTRACT}: audio should be a mono float array, with a rate")
        if not np.isfinite(samples).all():
            raise GenerationError("the audio came out as NaN; load the model in a wider precision")
        if before + len(samples) > (limit := self._limits.max_audio_length) * rate:
            field = "text" if self._order.task == "speech" else "max_tokens"
            raise RequestError(f"the audio would be over the limit of {limit:g} seconds; ask for less", field)
        return samples, rate

    def _new_writer(self, rate: int) -> AudioWriter:
        return AudioWriter(self._order.format, rate, _PCM_RATE if self._order.format == "pcm" else rate)

    def _send_text(self, text: str) -> None:
        if text:
            self._letters += len(text)
            self._emit(TextChunk(text))

    def _send_audio(self, samples: Any, rate: int, last: bool = False) -> None:
        self._writer = self._writer or self._new_writer(rate)
        data = self._unsent + self._writer.add(samples) + (self._writer.end() if last else b"")
        size = len(data) if last else len(data) - len(data) % _WHOLE
        self._unsent = data[size:]
        if size:
            self._emit(AudioChunk(data[:size]))
