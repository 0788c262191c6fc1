"""The qwen-omni graph's factories."""

from collections.abc import Callable, Generator, Iterator
from os.path import expanduser
from typing import Any

from impasto.graph.api import Context, stage
from impasto.graph.builtin.conversation import Conversation, admit
from impasto.graph.builtin.ends import FOLLOWERS
from impasto.graph.builtin.qwen_omni.code2wav import RATE, Code2Wav
from impasto.graph.builtin.qwen_omni.talker import Talker, TalkerOptions
from impasto.graph.builtin.qwen_omni.thinker import Thinker
from impasto.graph.builtin.sound import joined
from impasto.options import Precision

Data = dict[str, Any]

_FIELDS = {"chat": ("modalities", "voice", "max_tokens", "temperature", "top_p", "stop", "seed")}


def intake(voices: list[str]) -> Callable[..., Any]:
    def check(payload: Any) -> Data:
        if admit(payload, _FIELDS, ("text", "image", "audio"), voices).speaks:
            return {"request": payload, "route": ["thinker", "talker"], "awaited": ["thinker", "code2wav"]}
        return {"request": payload, "route": ["thinker"], "awaited": ["thinker"]}

    return check


def thinker(
    model_path: str,
    device: str,
    precision: Precision | None = None,
    max_seq_len: int | None = None,
    mem_fraction_static: float | None = None,
) -> Callable[..., Any]:
    model = Thinker(expanduser(model_path), device, precision, max_seq_len, mem_fraction_static)

    @stage(concurrency=8)
    def think(payload: Data, context: Context) -> Generator[Data, None, Data]:
        return (yield from model.answer(Conversation.parse(payload["request"]), context.cancelled))

    return think


def talker(
    model_path: str,
    device: str,
    precision: Precision | None = None,
    mem_fraction_static: float | None = None,
    **options: Any,
) -> Callable[..., Any]:
    model = Talker(expanduser(model_path), device, precision, mem_fraction_static, TalkerOptions.parse(options))

    @stage(concurrency=8)
    def talk(payload: Data, chunks: Iterator[Data], context: Context) -> Generator[list[int], None, Data]:
        if (first := next(chunks, None)) is None:  # cancelled
            return {}
        request = Conversation.parse(payload["request"])
        embeddings = (chunk["embedding"] for chunk in chunks if "embedding" in chunk)
        whole = yield from model.speak(first["prompt"], embeddings, request, context.cancelled)
        return {} if whole else {"finish_reason": "length"}

    return talk


def code2wav(
    model_path: str,
    device: str,
    precision: Precision | None = None,
    first_chunk_frames: int = 4,
    chunk_frames: int = 24,
) -> Callable[..., Any]:
    model = Code2Wav(expanduser(model_path), device, precision, first_chunk_frames, chunk_frames)

    @stage(concurrency=FOLLOWERS)
    def decode(_: None, chunks: Iterator[list[int]], context: Context) -> Generator[Data, None, Any]:
        pieces = []
        for samples in model.decode(chunks):
            pieces.append(samples)
            yield {"audio": samples, "rate": RATE}
        return (context.payload() or {}) | {"audio": joined(pieces), "rate": RATE}

    return decode
