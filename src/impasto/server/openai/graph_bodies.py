"""The request bodies of a graph's routes: OpenAI's fields, and Impasto's extensions."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from impasto.errors import RequestError
from impasto.request import MAX_PROMPT_CHARS, MAX_SEED
from impasto.server.openai.bodies import Body, Exclusive
from impasto.server.protocol import Data
from impasto.utils.schema import Float, Int, Schema, one_or_many

S = TypeVar("S", bound=Schema)


def parse_nested(schema: type[S], value: object, place: str) -> S:
    """Parse the part of a body at `place`, so that an error names the full path of its field."""
    if not isinstance(value, dict):
        raise RequestError("should be an object", place)
    try:
        return schema.parse({key: item for key, item in value.items() if item is not None})
    except RequestError as error:
        raise RequestError(error.reason, f"{place}.{error.field[:100]}" if error.field else place) from None


def _upload(value: object) -> object:
    if not isinstance(value, bytes):
        raise ValueError("should be an uploaded file; send the request as multipart/form-data")
    return value


def _voice_id(value: object) -> object:
    return value["id"] if isinstance(value, dict) and value.keys() == {"id"} else value


Upload = Annotated[bytes, BeforeValidator(_upload), WithJsonSchema({"type": "string", "format": "binary"})]
VoiceName = Annotated[str, Field(max_length=100), BeforeValidator(_voice_id)]
_VOICES = "one from /v1/audio/voices; OpenAI's names stand for default"


class SpeechOptions(Body):
    """The fields that speech and chat requests share."""

    speed: Float | None = Field(None, ge=0.25, le=4, description="of the speech")
    language: str | None = Field(None, max_length=32, description="a code, such as en")
    ref_audio: object = Field(None, description="a voice to imitate: an upload or a URL")
    ref_text: str | None = Field(None, max_length=MAX_PROMPT_CHARS, description="the words in ref_audio")
    seed: Int | None = Field(None, ge=0, le=MAX_SEED)


class Speech(SpeechOptions):
    """The body of /v1/audio/speech."""

    unsupported: ClassVar[Mapping[str, str]] = {"instructions": "the model takes none; choose a voice and a speed"}

    input: str = Field(min_length=1, max_length=MAX_PROMPT_CHARS, description="what to say")
    voice: VoiceName | None = Field(None, description=_VOICES)
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = Field("mp3", description="pcm is at 24 kHz")
    stream_format: Literal["audio", "sse"] | None = Field(None, description="send the audio while it is being made")


class ChatAudio(Schema):
    """The voice and format of a spoken reply."""

    voice: VoiceName | None = Field(None, description=_VOICES)
    format: Literal["wav", "aac", "mp3", "flac", "opus", "pcm16"] | None = Field(
        None, description="by default wav, and in a stream pcm16, which is at 24 kHz"
    )


class StreamOptions(Schema):
    """The options of a streamed chat."""

    include_usage: bool = Field(False, description="end with a chunk that holds usage")
    include_obfuscation: Literal[False] = False


_NO_TOOLS = "the model calls no tools; drop it"
_NOT_KEPT = "the server keeps no completions or prompts; drop it"
_NO_SCORES = "the model gives no probabilities; drop it"
_NO_SETTING = "the model has no such setting; drop it"
# Values of unsupported fields that ask for what happens anyway. Many clients always send them.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("logprobs", "store"), (False,)),
    **dict.fromkeys(("function_call", "reasoning_effort"), ("none",)),
    **dict.fromkeys(("logit_bias", "metadata"), ({},)),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "n": (1,),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
}


class Chat(SpeechOptions):
    """The body of /v1/chat/completions."""

    unsupported: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("tool_choice", "parallel_tool_calls", "functions", "function_call"), _NO_TOOLS),
        **dict.fromkeys(("store", "metadata", "prompt_cache_key", "prompt_cache_options"), _NOT_KEPT),
        **dict.fromkeys(("logprobs", "top_logprobs"), _NO_SCORES),
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "logit_bias", "prediction"), _NO_SETTING),
        **dict.fromkeys(("reasoning_effort", "verbosity", "moderation"), _NO_SETTING),
        "prompt_cache_retention": _NOT_KEPT,
        "web_search_options": _NO_TOOLS,
        "n": "a request gets one reply; send several",
        "response_format": "the model writes free text; ask for the format in a message",
        "service_tier": "the server has one tier; drop it",
    }
    exclusive: ClassVar[Exclusive] = (("max_completion_tokens", "max_tokens"),)

    messages: list[object] = Field(min_length=1, description="with text, image_url, input_audio or audio_url parts")
    modalities: list[Literal["text", "audio"]] = Field(["text"], min_length=1, description="audio speaks the reply")
    audio: ChatAudio | None = None
    max_completion_tokens: Int | None = Field(None, ge=1)
    max_tokens: Int | None = Field(None, ge=1, description="the same as max_completion_tokens")
    temperature: Float | None = Field(None, ge=0, le=2)
    top_p: Float | None = Field(None, ge=0, le=1)
    stop: Annotated[list[str], one_or_many] | None = Field(None, description="the reply ends before the first of these")
    stream: bool = Field(False, description="answer with server-sent events")
    stream_options: StreamOptions | None = None
    tools: list[Data] = Field([], description="may be offered, but none is ever called, and the reply warns of it")

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        values = {key: value for key, value in values.items() if value not in _NEUTRAL.get(key, ())}
        for key, schema in (("audio", ChatAudio), ("stream_options", StreamOptions)):
            if values.get(key) is not None:
                values[key] = parse_nested(schema, values[key], key)
        return super().parse(values)

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[Data]) -> list[Data]:
        if not all(isinstance(kind := tool.get("type"), str) and isinstance(tool.get(kind), dict) for tool in tools):
            raise ValueError('should be a list of {"type": "function", "function": {...}}')
        return tools

    @property
    def warnings(self) -> list[str]:
        """Offered tools are not refused: a reply that calls none is valid, and Open WebUI always offers some."""
        return ["tools: the model calls no tools, and was not shown them"] if self.tools else []

    @property
    def speaks(self) -> bool:
        return "audio" in self.modalities

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.stream_options and not self.stream:
            raise RequestError("applies to a stream; add stream=true, or drop it", "stream_options")
        for field in ("audio", "speed", "ref_audio", "ref_text"):
            if getattr(self, field) is not None and not self.speaks:
                raise RequestError("has no effect on a written reply; add audio to modalities, or drop it", field)
        return self


class Transcription(Body):
    """The body of /v1/audio/transcriptions."""

    unsupported: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("known_speaker_names", "known_speaker_references"), "the model tells no speakers apart"),
        "include": _NO_SCORES,
        "keywords": "the model takes no list of words; write them in prompt",
        "languages": "the model takes one language; give language",
    }

    file: Upload = Field(description="a recording, in any format that FFmpeg reads")
    language: str | None = Field(None, max_length=32, description="a code, such as en; by default it is detected")
    prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARS, description="text that guides the spelling")
    temperature: Float | None = Field(None, ge=0, le=2)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Annotated[list[Literal["segment"]], one_or_many] | None = None
    chunking_strategy: Literal["auto"] = Field("auto", description="the model cuts a long recording itself")
    stream: bool = Field(False, description="answer with server-sent events")

    @property
    def timed(self) -> bool:
        return self.response_format not in ("json", "text")

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.timestamp_granularities and not self.timed:
            raise RequestError("needs a response_format with times; ask for verbose_json", "timestamp_granularities")
        if self.stream and self.timed:
            raise RequestError("carries text alone; drop it, or ask for json", "stream")
        return self


class VoiceUpload(Body):
    """The body of POST /v1/audio/voices."""

    unsupported: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("prompt", "script_hint"), "a voice is made from a recording; upload audio_sample"
    )

    name: str = Field(min_length=1, max_length=100, description="what requests call the voice")
    consent: str = Field(min_length=1, max_length=1000, description="a record of the speaker's consent, kept as given")
    audio_sample: Upload = Field(description="a recording of the voice")
    ref_text: str | None = Field(None, max_length=MAX_PROMPT_CHARS, description="the words in it")
    type: Literal["audio_sample"] = "audio_sample"

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not name.isprintable() or name != name.strip():
            raise ValueError("should be printable text, with no space at either end")
        return name


class GraphRun(Body):
    """The body of /v1/graph/run."""

    input: object = Field(description="the payload of the graph's entry stage")
    stream: bool = Field(False, description="send each chunk as a server-sent event")
    timeout: Float | None = Field(None, gt=0, description="seconds, after which the request is stopped")
