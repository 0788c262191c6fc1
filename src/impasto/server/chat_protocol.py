"""What the worker gives for a graph's request. One with an Idempotency-Key is stored, so fields may only be added."""

from typing import Literal

import msgspec


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class Segment(msgspec.Struct):
    start: float
    end: float
    text: str


class GraphResult(msgspec.Struct, omit_defaults=True):
    text: str = ""
    audio: bytes = b""  # encoded; a stream has had it already
    finish_reason: Literal["stop", "length"] = "stop"
    usage: Usage | None = None
    transcript: str | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[Segment] = []
    json: bytes = b""  # all that a graph with no tasks gives
