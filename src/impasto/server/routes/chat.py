"""The route /v1/chat/completions, for graphs that chat."""

import functools
import time
import uuid
from collections.abc import Collection, Iterator
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from impasto.errors import RequestError
from impasto.server.http.context import context
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.streams import ChatStream, unless_disconnected
from impasto.server.http.uploads import Loader, from_base64
from impasto.server.openai.graph_bodies import Chat, ChatAudio, parse_nested
from impasto.server.openai.job_specs import capabilities, read_body, run_graph_job, voice_values
from impasto.server.openai.replies import b64
from impasto.server.protocol import AudioChunk, Data, GraphResult, JobEvent, JobSpec, TextChunk
from impasto.server.served_model import ServedModel
from impasto.server.voices import VoiceStore
from impasto.utils.schema import Schema

router = APIRouter(prefix="/v1/chat")
_PASSED = ("max_tokens", "temperature", "top_p", "stop", "seed", "speed", "language")
_KINDS = {"text": "text", "image_url": "image", "input_audio": "audio", "audio_url": "audio"}


@router.post("/completions", responses=response_docs("text/event-stream"), openapi_extra=request_docs(Chat))
async def chat(request: Request) -> Response:
    """Answer a conversation in writing, and in speech if asked."""
    model, body, key = await read_body(request, Chat, "chat")
    make = functools.partial(_job_spec, model, context(request).voices, body)
    work = functools.partial(run_graph_job, request, model, make, key)
    reply = _ChatReply(model.name, body)
    if body.stream:
        return await ChatStream(work, reply.chunk, reply.last_chunks).opened(request)
    return JSONResponse(reply.whole(await unless_disconnected(request, work())))


async def _job_spec(model: ServedModel, voices: VoiceStore, body: Chat) -> JobSpec:
    declared, given, loader = capabilities(model), body.given(), Loader(model.options)
    if body.speaks and "audio" not in declared["outputs"]:
        raise RequestError("this model makes no audio; ask for text alone", "modalities")
    values = {name: given[name] for name in _PASSED if name in given}
    names, format = {"voice": "audio.voice"}, ""
    if body.max_tokens is None:
        names["max_tokens"] = "max_completion_tokens"
    if body.max_completion_tokens is not None:
        values["max_tokens"] = body.max_completion_tokens
    if body.speaks:
        audio = body.audio or ChatAudio()
        format = (audio.format or ("pcm16" if body.stream else "wav")).removesuffix("16")
        values["modalities"] = body.modalities
        values |= await voice_values(model, voices, given, audio.voice, "audio.voice", loader)
    values["messages"] = await read_messages(body.messages, declared["inputs"], loader)
    return JobSpec("chat", values, names, format, stream=body.stream)


class _ChatReply:
    """Builds one chat completion, either whole or as chunks."""

    def __init__(self, model: str, body: Chat) -> None:
        self._body = body
        self._has_text = "text" in body.modalities
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        name, self._now = uuid.uuid4().hex, int(time.time())
        self._head = {"id": f"chatcmpl-{name}", "created": self._now, "model": model}
        self._audio_id = f"audio_{name}"
        self._begun = False

    def whole(self, result: GraphResult) -> Data:
        message: Data = {"role": "assistant", "content": result.text if self._has_text else None, "refusal": None}
        if self._body.speaks:  # the audio is not kept, so it has expired already
            audio = {"data": b64(result.audio), "transcript": result.text}
            message["audio"] = {"id": self._audio_id, "expires_at": self._now} | audio
        choice = {"index": 0, "message": message, "finish_reason": result.finish_reason, "logprobs": None}
        completion = {"object": "chat.completion", "choices": [choice], "usage": _usage(result)}
        return self._head | completion | self._extensions(result)

    def chunk(self, event: JobEvent) -> Data:
        if isinstance(event, AudioChunk):
            return self._delta({}, {"data": b64(event.audio)})
        assert isinstance(event, TextChunk)
        return self._delta({"content": event.text} if self._has_text else {}, {"transcript": event.text})

    def last_chunks(self, result: GraphResult) -> Iterator[Data]:
        yield self._delta({}, {"expires_at": self._now}, result.finish_reason) | self._extensions(result)
        if self._include_usage:
            yield self._head | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(result)}

    def _extensions(self, result: GraphResult) -> Data:
        fields = {"input_transcript": result.transcript, "warnings": self._body.warnings or None}
        return {name: value for name, value in fields.items() if value is not None}

    def _delta(self, delta: Data, audio: Data, finish_reason: str | None = None) -> Data:
        """Build a chunk. Clients concatenate the text under each key, so the role and the audio's id are sent once."""
        if not self._begun:
            self._begun = True
            delta = {"role": "assistant"} | ({"content": ""} if self._has_text else {}) | delta
            audio = {"id": self._audio_id, "data": "", "transcript": ""} | audio
        if self._body.speaks:
            delta |= {"audio": audio}
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        usage = {"usage": None} if self._include_usage else {}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]} | usage


def _usage(result: GraphResult) -> Data | None:
    if result.usage is None:
        return None
    prompt, completion = result.usage.prompt_tokens, result.usage.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class _Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: object = None
    audio: Data | None = None  # the audio of an earlier reply; only its transcript is used


class _Link(Schema):
    url: str


class _ImageLink(_Link):
    detail: Literal["auto"] = "auto"


class _InputAudio(Schema):
    data: str
    format: str | None = None  # ignored, as the format is read from the file


async def read_messages(messages: list[object], inputs: Collection[str], loader: Loader) -> list[Data]:
    """Convert OpenAI's messages to those of the conversation contract, loading their images and audio as bytes."""
    return [await _message(value, f"messages[{n}]", inputs, loader) for n, value in enumerate(messages)]


async def _message(value: object, place: str, inputs: Collection[str], loader: Loader) -> Data:
    message = parse_nested(_Message, value, place)
    if message.audio is not None and message.role != "assistant":
        raise RequestError("is for an earlier reply; send audio as an input_audio part", f"{place}.audio")
    content = (message.audio or {}).get("transcript") if message.content is None else message.content
    if content is None and message.audio:
        cause = "names an audio clip, but the server keeps none"
        raise RequestError(f"{cause}; send its words as content", f"{place}.audio")
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list) or not content:
        raise RequestError("should be text, or a list of one or more parts", f"{place}.content")
    parts = [await _part(part, f"{place}.content[{n}]", inputs, loader) for n, part in enumerate(content)]
    return {"role": "system" if message.role == "developer" else message.role, "content": parts}


async def _part(part: object, place: str, inputs: Collection[str], loader: Loader) -> Data:
    if not isinstance(part, dict) or not isinstance(key := part.get("type"), str) or key not in _KINDS:
        raise RequestError(f"should be one of {', '.join(_KINDS)}", f"{place}.type")
    for other in part.keys() - {"type", key}:
        raise RequestError("no such option; drop it", f"{place}.{other[:100]}")
    if inputs and _KINDS[key] not in inputs:
        raise RequestError(f"this model takes no {_KINDS[key]}; send {' or '.join(inputs)}", place)
    value, field = part.get(key), f"{place}.{key}"
    if key == "text":
        if not isinstance(value, str):
            raise RequestError("should be text", field)
        return {"type": "text", "text": value}
    if key == "image_url":
        data = await loader.files(parse_nested(_ImageLink, value, field).url, field, ["image"])
    elif key == "audio_url":
        data = await loader.load(parse_nested(_Link, value, field).url, field)
    else:
        data = _decode(parse_nested(_InputAudio, value, field).data, field)
    return {"type": _KINDS[key], "data": data, "field": field}


def _decode(text: str, field: str) -> bytes:
    try:
        return from_base64(text)
    except ValueError:
        raise RequestError("is not base64; for a URL, use an audio_url part", f"{field}.data") from None
