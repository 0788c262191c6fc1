"""The route /v1/audio/generate, for diffusion models that make audio."""

import functools
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from impasto.server.http.context import context
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.streams import EventStream, unless_disconnected
from impasto.server.jobs.store import Record
from impasto.server.openai.bodies import AudioGeneration
from impasto.server.openai.job_specs import job_spec_for, read_body
from impasto.server.openai.replies import Report, b64, media_reply, progress_event
from impasto.server.protocol import Data, JobEvent, ProgressEvent

router = APIRouter(prefix="/v1/audio")
_REPLIES = response_docs("audio/*", "text/event-stream")


@router.post("/generate", response_class=Response, responses=_REPLIES, openapi_extra=request_docs(AudioGeneration))
async def generate_audio(request: Request) -> Response:
    """Make audio from a prompt."""
    server = context(request)
    body, key = await read_body(request, AudioGeneration)
    delivery = {"format": body.response_format, "stream": body.stream, "progress": body.progress}
    make = functools.partial(job_spec_for, server, body, "audio", **delivery)
    work = functools.partial(server.jobs.run, make, key, False)
    if body.stream:
        return await EventStream(work, _event, _completed).opened(request)
    record = await unless_disconnected(request, work())
    assert record.outcome
    return media_reply(record.outcome)


def _event(event: JobEvent) -> Data | None:
    return progress_event("audio_generation", event) if isinstance(event, ProgressEvent) else None


def _completed(record: Record) -> Iterator[Data]:
    assert record.outcome
    report = Report(**record.outcome.report).model_dump()
    for output in record.outcome.outputs:
        audio = {"response_format": output.format, "b64_json": b64(output.data)}
        yield {"type": "audio_generation.completed"} | output.facts | report | audio
