"""The route /v1/audio/transcriptions, and its subtitle formats."""

import functools
import html
import re

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from impasto.server.chat_protocol import GraphResult, Segment
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.streams import EventStream, unless_disconnected
from impasto.server.openai.chat.bodies import Transcription
from impasto.server.openai.chat.conversation import run_graph_job
from impasto.server.openai.job_specs import read_body
from impasto.server.protocol import Data, JobEvent, JobSpec, TextChunk

router = APIRouter(prefix="/v1/audio")
_REPLIES = response_docs("text/plain", "text/vtt", "text/event-stream")
_JOINER = "\u2060"  # SubRip has no escapes, but this character is not drawn


@router.post("/transcriptions", responses=_REPLIES, openapi_extra=request_docs(Transcription))
async def transcribe(request: Request) -> Response:
    """Write down the words in a recording."""
    body, key = await read_body(request, Transcription)
    work = functools.partial(run_graph_job, request, functools.partial(_job_spec, body), key)
    if body.stream:
        return await EventStream(work, _delta, _done).opened(request)
    result = await unless_disconnected(request, work())
    match body.response_format:
        case "text":
            return PlainTextResponse(result.text + "\n")
        case "srt":
            return PlainTextResponse(_srt(result.segments))
        case "vtt":
            return Response(_vtt(result.segments), media_type="text/vtt")
    reply: Data = {"text": result.text}
    if result.duration is not None:
        reply["usage"] = {"type": "duration", "seconds": result.duration}
    if body.timed:
        segments = [{"id": n} | msgspec.structs.asdict(segment) for n, segment in enumerate(result.segments)]
        reply |= {"task": "transcribe", "language": result.language, "duration": result.duration, "segments": segments}
    return JSONResponse(reply)


async def _job_spec(body: Transcription) -> JobSpec:
    given = body.given()
    values = {"audio": body.file} | {key: given[key] for key in ("language", "prompt", "temperature") if key in given}
    names = {"audio": "file", "timestamps": "response_format"}
    return JobSpec("transcribe", values | ({"timestamps": True} if body.timed else {}), names, stream=body.stream)


def _delta(event: JobEvent) -> Data:
    assert isinstance(event, TextChunk)
    return {"type": "transcript.text.delta", "delta": event.text}


def _done(result: GraphResult) -> list[Data]:
    return [{"type": "transcript.text.done", "text": result.text}]


def _srt(segments: list[Segment]) -> str:
    """Write SubRip. As in `_vtt`, text is escaped so that it cannot end its cue, start another, or be markup."""

    def plain(text: str) -> str:
        return re.sub(r"[<{\\&]|--(?=>)", rf"\g<0>{_JOINER}", text)

    return "".join(f"{n}\n{times}\n{plain(text)}\n\n" for n, (times, text) in enumerate(_cues(segments, ","), 1))


def _vtt(segments: list[Segment]) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: list[Segment], mark: str) -> list[tuple[str, str]]:
    lines = ((segment, " ".join(segment.text.split())) for segment in segments)
    return [(f"{_clock(part.start, mark)} --> {_clock(part.end, mark)}", text) for part, text in lines if text]


def _clock(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
