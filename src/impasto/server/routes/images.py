"""The routes under /v1/images: generations, edits and stored images."""

import functools
import time
from collections.abc import Iterator
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response

from impasto.server.http.context import context
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.root_path import public_url
from impasto.server.http.streams import EventStream, unless_disconnected
from impasto.server.jobs.store import Record
from impasto.server.openai.bodies import ImageEdit, ImageGeneration
from impasto.server.openai.job_specs import job_spec_for, read_body
from impasto.server.openai.replies import ImageEntry, Images, Report, b64, output_reply, progress_event, size_of
from impasto.server.options import AUTO
from impasto.server.protocol import Data, JobEvent, PreviewEvent, ProgressEvent
from impasto.server.routes.stored_jobs import preview_reply

router = APIRouter(prefix="/v1/images")
_EVENTS = response_docs("text/event-stream")
# Strict clients take no other quality in a reply, and demand a count of tokens in a completed event.
_QUALITIES = {name: name for name in ("low", "medium", "high", "xhigh", "max")}
_USAGE = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
_USAGE_DETAILS = {"input_tokens_details": {"image_tokens": 0, "text_tokens": 0}}


@router.post("/generations", response_model=Images, responses=_EVENTS, openapi_extra=request_docs(ImageGeneration))
async def generate_images(request: Request) -> Response:
    """Make images from a prompt."""
    return await _generate(request, ImageGeneration, "image_generation")


@router.post("/edits", response_model=Images, responses=_EVENTS, openapi_extra=request_docs(ImageEdit))
async def edit_images(request: Request) -> Response:
    """Make images from images, with or without a mask."""
    return await _generate(request, ImageEdit, "image_edit")


@router.get("/{id}/content", response_class=Response, responses=response_docs("image/*"))
async def image_content(
    request: Request, id: str, variant: Literal["image", "preview"] = "image", index: int = 0
) -> Response:
    """The image behind a url in a reply or a job, or the latest preview of a job that is running."""
    server = context(request)
    record = await server.jobs.get("image", id)
    return preview_reply(request, record) if variant == "preview" else output_reply(server, record, index)


async def _generate(request: Request, schema: type[ImageGeneration], family: str) -> Response:
    server = context(request)
    model, body, key = await read_body(request, schema, "image")
    events = {"stream": body.stream, "progress": body.progress, "previews": body.partial_images}
    encoding = {"format": body.output_format, "compression": body.output_compression}
    make = functools.partial(job_spec_for, model, body, "image", **encoding, **events)
    work = functools.partial(server.jobs.run, model, make, key, body.wants_url)
    if body.stream:
        common = {"model": model.name, "background": "opaque", "quality": _QUALITIES.get(body.quality, AUTO)}
        each, last = functools.partial(_event, family, common), functools.partial(_completed, family, common)
        return await EventStream(work, each, last).opened(request)
    reply = _images(request, body, await unless_disconnected(request, work()))
    return Response(msgspec.json.encode(reply), media_type="application/json")


def _images(request: Request, body: ImageGeneration, record: Record) -> Data:
    assert record.outcome
    outputs = record.outcome.outputs
    reply = Images(
        created=int(record.created_at),
        model=record.model,
        data=[ImageEntry(seed=output.facts["seed"]) for output in outputs],
        size=size_of(outputs[0].facts),
        output_format=body.output_format,
        quality=_QUALITIES.get(body.quality),
        **record.outcome.report,
    ).model_dump(exclude_none=True)
    for index, entry in enumerate(reply["data"]):
        if body.wants_url:
            entry["url"] = public_url(request, f"/v1/images/{record.id}/content") + (f"?index={index}" if index else "")
        if body.response_format == "b64_json":
            # msgspec writes bytes as base64 in one pass, where a string would be made, scanned and copied.
            entry["b64_json"] = outputs[index].data
    return reply


def _event(family: str, common: Data, event: JobEvent) -> Data | None:
    if isinstance(event, ProgressEvent):
        return progress_event(family, event)
    if isinstance(event, PreviewEvent):
        indices = {"output_index": event.output, "partial_image_index": event.index}
        image = _image(event.data, event.format, {"width": event.width, "height": event.height})
        return {"type": f"{family}.partial_image"} | common | indices | image
    return None


def _completed(family: str, common: Data, record: Record) -> Iterator[Data]:
    assert record.outcome
    common = {"type": f"{family}.completed", "usage": _USAGE | _USAGE_DETAILS} | common
    common |= Report(**record.outcome.report).model_dump()
    for index, output in enumerate(record.outcome.outputs):
        fields = {"output_index": index, "seed": output.facts["seed"]}
        yield common | fields | _image(output.data, output.format, output.facts)


def _image(data: bytes, format: str, facts: Data) -> Data:
    return {"created_at": int(time.time()), "size": size_of(facts), "output_format": format, "b64_json": b64(data)}
