"""The request schema of graphs that chat, speak or transcribe: the contract in docs/reference/voice.md."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from impasto.errors import RequestError, suggestion
from impasto.request import MAX_PROMPT_CHARS, MAX_SEED
from impasto.utils.schema import Float, Int, Schema, Texts

MAX_SECONDS = 4 * 3600
MAX_CHARS = 10 * MAX_PROMPT_CHARS  # of all messages, which are tokenized before their length in tokens is known
DEFAULT_VOICE = "default"

_MAX_AMPLITUDE = 16  # decoders and mixers overshoot 1, but beyond this the samples are unscaled integers
_REQUIRED = {"chat": "messages", "speech": "text", "transcribe": "audio"}
_SPEECH_FIELDS = ("voice", "speed", "ref_audio", "ref_text")


class AudioPart(Schema):
    """A mono audio clip, as float samples from -1 to 1."""

    type: Literal["audio"] = "audio"
    samples: Any
    rate: Int = Field(ge=1000, le=768_000)

    @model_validator(mode="after")
    def _validate(self) -> Self:
        samples = self.samples
        if not (isinstance(samples, np.ndarray) and samples.ndim == 1 and samples.dtype.kind == "f"):
            raise ValueError("samples should be a float array with one dimension; mix it down to mono")
        if self.seconds > MAX_SECONDS:
            raise ValueError(f"the audio is over the limit of {MAX_SECONDS} seconds; send it in pieces")
        if not np.isfinite(samples).all():
            raise ValueError("the audio holds NaN or infinity; send samples from -1 to 1")
        if samples.size and (peak := max(samples.max(), -samples.min())) > _MAX_AMPLITUDE:
            raise ValueError(f"a sample reaches {peak:g}; scale them to lie from -1 to 1")
        return self

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


class ImagePart(Schema):
    """An RGB image, as a uint8 array of height x width x 3."""

    type: Literal["image"]
    pixels: Any

    @field_validator("pixels")
    @classmethod
    def _validate(cls, array: object) -> object:
        if not (isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size):
            raise ValueError("pixels should be a uint8 array of height x width x 3")
        return array


class TextPart(Schema):
    """The text in a message."""

    type: Literal["text"]
    text: str


Part = TextPart | AudioPart | ImagePart


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Schema):
    """One turn of a chat. Content given as a string becomes one text part."""

    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Annotated[Part, Field(discriminator="type")]], BeforeValidator(_as_parts)]


class Conversation(Schema):
    """A chat, speech or transcription request. A field left at None takes the model's own default."""

    task: Literal["chat", "speech", "transcribe"] = "chat"
    messages: list[Message] | None = Field(None, min_length=1)
    modalities: list[Literal["text", "audio"]] | None = Field(None, min_length=1)
    text: str | None = Field(None, min_length=1, max_length=MAX_PROMPT_CHARS)
    audio: AudioPart | None = None
    voice: str | None = None
    speed: Float | None = Field(None, ge=0.25, le=4)
    language: str | None = None
    prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARS)
    timestamps: bool | None = None
    ref_audio: AudioPart | None = None
    ref_text: str | None = Field(None, max_length=MAX_PROMPT_CHARS)
    max_tokens: Int | None = Field(None, ge=1, le=2**24)
    temperature: Float | None = Field(None, ge=0, le=2)
    top_p: Float | None = Field(None, ge=0, le=1)
    stop: Texts | None = Field(None, max_length=16)
    seed: Int | None = Field(None, ge=0, le=MAX_SEED)

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if getattr(self, _REQUIRED[self.task]) is None:
            raise RequestError(f"is required for the task {self.task}; give it a value", _REQUIRED[self.task])
        if sum(len(part.text) for part in self.parts if isinstance(part, TextPart)) > MAX_CHARS:
            raise RequestError(f"are over the limit of {MAX_CHARS} characters; shorten them", "messages")
        if sum(map(len, self.stop or ())) > MAX_PROMPT_CHARS:
            raise RequestError(f"is over the limit of {MAX_PROMPT_CHARS} characters; shorten it", "stop")
        if self.stop and "" in self.stop:
            raise RequestError("holds an empty text, which would end every reply at once; drop it", "stop")
        return self

    @property
    def parts(self) -> list[Part]:
        return [part for message in self.messages or () for part in message.content]

    @property
    def has_audio(self) -> bool:
        return self.audio is not None or any(isinstance(part, AudioPart) for part in self.parts)

    @property
    def speaks(self) -> bool:
        return self.task == "speech" or "audio" in (self.modalities or ())


def admit(
    payload: object, tasks: Mapping[str, Collection[str]], inputs: Collection[str], voices: Collection[str]
) -> Conversation:
    """Validate a request against what a graph supports: the fields `tasks[task]`, input media and voices."""
    if not isinstance(payload, Mapping):
        raise RequestError(f"a request is a dict with messages or a task, not {type(payload).__name__}")
    request = Conversation.parse(payload)
    if request.task not in tasks:
        raise RequestError(f"this graph cannot do {request.task}; it does {', '.join(tasks)}", "task")
    for field in request.given():
        if field not in ("task", _REQUIRED[request.task], *tasks[request.task]):
            raise RequestError(f"this graph cannot apply it to the task {request.task}; drop it", field)
        if field in _SPEECH_FIELDS and not request.speaks:
            raise RequestError("has no effect on a written reply; add audio to modalities, or drop it", field)
    for part in request.parts:
        if part.type not in inputs:
            raise RequestError(f"this graph takes no {part.type}; send {' or '.join(inputs)}", "messages")
    if request.speaks and not voices:
        raise RequestError("this model makes no audio; ask for text alone", "modalities")
    if request.voice is not None and request.voice not in voices:
        hint = suggestion(request.voice, voices, f"the voices are {', '.join(voices)}")
        raise RequestError(f"there is no voice {request.voice}; {hint}", "voice")
    return request
