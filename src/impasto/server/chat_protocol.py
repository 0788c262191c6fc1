"""The result of a graph's request. It is stored if the request has an Idempotency-Key, so fields may only be added."""

from typing import Literal

import msgspec


class Usage(msgspec.Struct):
    """The token counts of one reply."""

    prompt_tokens: int
    completion_tokens: int


class Segment(msgspec.Struct):
    """A stretch of a transcript, with its times in seconds."""

    start: float
    end: float
    text: str


class GraphResult(msgspec.Struct, omit_defaults=True):
    """Everything that a chat, speech, transcription or plain graph route needs for its reply."""

    text: str = ""
    audio: bytes = b""  # encoded; empty if it was streamed
    finish_reason: Literal["stop", "length"] = "stop"
    usage: Usage | None = None
    transcript: str | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[Segment] = []
    json: bytes = b""  # the whole result of a graph that declares no tasks
