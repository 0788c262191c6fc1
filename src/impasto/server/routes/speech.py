"""The route /v1/audio/speech, for graphs that do text to speech."""

import functools

from fastapi import APIRouter, Request, Response

from impasto.server.chat_protocol import GraphResult
from impasto.server.http.context import Context, context
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.streams import AudioStream, EventStream, unless_disconnected
from impasto.server.http.uploads import Loader
from impasto.server.openai.chat.bodies import Speech
from impasto.server.openai.chat.conversation import run_graph_job, voice_values
from impasto.server.openai.job_specs import read_body
from impasto.server.openai.replies import MEDIA_TYPES, b64
from impasto.server.protocol import AudioChunk, Data, JobEvent, JobSpec

router = APIRouter(prefix="/v1/audio")
_REPLIES = response_docs("audio/*", "text/event-stream")


@router.post("/speech", response_class=Response, responses=_REPLIES, openapi_extra=request_docs(Speech))
async def speak(request: Request) -> Response:
    """Say a text aloud."""
    body, key = await read_body(request, Speech)
    work = functools.partial(run_graph_job, request, functools.partial(_job_spec, context(request), body), key)
    media_type = MEDIA_TYPES[body.response_format]
    if body.stream_format == "sse":
        return await EventStream(work, _delta, _done).opened(request)
    if body.stream_format == "audio":
        return await AudioStream(work, _bare_audio, lambda _: (), media_type).opened(request)
    return Response((await unless_disconnected(request, work())).audio, media_type=media_type)


async def _job_spec(server: Context, body: Speech) -> JobSpec:
    given = body.given()
    values = {"text": body.input} | {name: given[name] for name in ("speed", "language", "seed") if name in given}
    values |= await voice_values(server, given, body.voice, "voice", Loader(server.options))
    return JobSpec("speech", values, {"text": "input"}, body.response_format, stream=bool(body.stream_format))


def _bare_audio(event: JobEvent) -> Data | None:
    return {"audio": event.audio} if isinstance(event, AudioChunk) else None


def _delta(event: JobEvent) -> Data | None:
    return {"type": "speech.audio.delta", "audio": b64(event.audio)} if isinstance(event, AudioChunk) else None


def _done(result: GraphResult) -> list[Data]:
    read, made = (result.usage.prompt_tokens, result.usage.completion_tokens) if result.usage else (0, 0)
    usage = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
    return [{"type": "speech.audio.done", "usage": usage}]
