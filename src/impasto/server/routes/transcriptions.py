"""/v1/audio/transcriptions."""

import functools

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from impasto.server.chat_protocol import GraphResult
from impasto.server.http.openapi import gives, takes
from impasto.server.http.streams import EventStream, attended
from impasto.server.openai.chat import subtitles
from impasto.server.openai.chat.bodies import Transcription
from impasto.server.openai.chat.conversation import run_order
from impasto.server.openai.job_specs import read_body
from impasto.server.protocol import Data, JobEvent, JobSpec, TextChunk

router = APIRouter(prefix="/v1/audio")
_REPLIES = gives("text/plain", "text/vtt", "text/event-stream")


@router.post("/transcriptions", responses=_REPLIES, openapi_extra=takes(Transcription))
async def transcribe(request: Request) -> Response:
    """Write down the words in a recording."""
    body, key = await read_body(request, Transcription)
    work = functools.partial(run_order, request, functools.partial(_order, body), key)
    if body.stream:
        return await EventStream(work, _delta, _done).opened(request)
    result = await attended(request, work())
    match body.response_format:
        case "text":
            return PlainTextResponse(result.text + "\n")
        case "srt":
            return PlainTextResponse(subtitles.srt(result.segments))
        case "vtt":
            return Response(subtitles.vtt(result.segments), media_type="text/vtt")
    reply: Data = {"text": result.text}
    if result.duration is not None:
        reply["usage"] = {"type": "duration", "seconds": result.duration}
    if body.timed:
        segments = [{"id": n} | msgspec.structs.asdict(segment) for n, segment in enumerate(result.segments)]
        reply |= {"task": "transcribe", "language": result.language, "duration": result.duration, "segments": segments}
    return JSONResponse(reply)


async def _order(body: Transcription) -> JobSpec:
    given = body.given()
    values = {"audio": body.file} | {key: given[key] for key in ("language", "prompt", "temperature") if key in given}
    names = {"audio": "file", "timestamps": "response_format"}
    return JobSpec("transcribe", values | ({"timestamps": True} if body.timed else {}), names, stream=body.stream)


def _delta(event: JobEvent) -> Data:
    assert isinstance(event, TextChunk)
    return {"type": "transcript.text.delta", "delta": event.text}


def _done(result: GraphResult) -> list[Data]:
    return [{"type": "transcript.text.done", "text": result.text}]
