"""The route /v1/chat/completions, for graphs that chat."""

import functools
import time
import uuid
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from impasto.errors import RequestError
from impasto.server.chat_protocol import GraphResult
from impasto.server.http.context import Context, context
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.streams import ChatStream, unless_disconnected
from impasto.server.http.uploads import Loader
from impasto.server.openai.chat.bodies import Chat, ChatAudio
from impasto.server.openai.chat.conversation import capabilities, run_graph_job, voice_values
from impasto.server.openai.chat.messages import read_messages
from impasto.server.openai.job_specs import read_body
from impasto.server.openai.replies import b64
from impasto.server.protocol import AudioChunk, Data, JobEvent, JobSpec, TextChunk

router = APIRouter(prefix="/v1/chat")
_PASSED = ("max_tokens", "temperature", "top_p", "stop", "seed", "speed", "language")


@router.post("/completions", responses=response_docs("text/event-stream"), openapi_extra=request_docs(Chat))
async def chat(request: Request) -> Response:
    """Answer a conversation in writing, and in speech if asked."""
    server = context(request)
    body, key = await read_body(request, Chat)
    work = functools.partial(run_graph_job, request, functools.partial(_job_spec, server, body), key)
    reply = _ChatReply(server.model, body)
    if body.stream:
        return await ChatStream(work, reply.chunk, reply.last_chunks).opened(request)
    return JSONResponse(reply.whole(await unless_disconnected(request, work())))


async def _job_spec(server: Context, body: Chat) -> JobSpec:
    declared, given, loader = capabilities(server), body.given(), Loader(server.options)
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
        values |= await voice_values(server, given, audio.voice, "audio.voice", loader)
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
        return (
            self._head
            | {"object": "chat.completion", "choices": [choice], "usage": _usage(result)}
            | _input_transcript(result)
        )

    def chunk(self, event: JobEvent) -> Data:
        if isinstance(event, AudioChunk):
            return self._delta({}, {"data": b64(event.audio)})
        assert isinstance(event, TextChunk)
        return self._delta({"content": event.text} if self._has_text else {}, {"transcript": event.text})

    def last_chunks(self, result: GraphResult) -> Iterator[Data]:
        yield self._delta({}, {"expires_at": self._now}, result.finish_reason) | _input_transcript(result)
        if self._include_usage:
            yield self._head | {"object": "chat.completion.chunk", "choices": [], "usage": _usage(result)}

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


def _input_transcript(result: GraphResult) -> Data:
    return {} if result.transcript is None else {"input_transcript": result.transcript}
