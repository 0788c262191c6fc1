"""The routes under /v1/videos: OpenAI's asynchronous video jobs, and a synchronous variant."""

import functools
from typing import Literal

from fastapi import APIRouter, Request, Response

from impasto.errors import RequestError
from impasto.server.http.context import ModelInUrl, context
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.streams import unless_disconnected
from impasto.server.jobs.store import Record
from impasto.server.openai.bodies import VideoCreation, VideoJobCreation
from impasto.server.openai.job_specs import job_spec_for, read_body
from impasto.server.openai.replies import Video, VideoDeleted, VideoList, media_reply, output_reply
from impasto.server.routes import stored_jobs
from impasto.server.routes.stored_jobs import Order, PageSize

router = APIRouter(prefix="/v1/videos")


@router.post("", openapi_extra=request_docs(VideoJobCreation))
async def create_video(request: Request) -> Video:
    """Start a video. Once this has answered, the job survives a crash."""
    model, body, key = await read_body(request, VideoJobCreation, "video")
    return _video(request, await stored_jobs.create(request, "video", model, body, key, format="mp4"))


@router.post(
    "/sync", response_class=Response, responses=response_docs("video/mp4"), openapi_extra=request_docs(VideoCreation)
)
async def create_video_and_wait(request: Request) -> Response:
    """Make one video, and answer with it."""
    server = context(request)
    model, body, key = await read_body(request, VideoCreation, "video")
    for field, most in (("n", 1), ("num_outputs_per_prompt", 1), ("partial_images", 0)):
        if (getattr(body, field) or 0) > most:
            raise RequestError("this route answers with one MP4 and nothing else; use /v1/videos", field)
    make = functools.partial(job_spec_for, model, body, "video", format="mp4")
    record = await unless_disconnected(request, server.jobs.run(model, make, key))
    assert record.outcome
    return media_reply(record.outcome)


@router.get("")
async def list_videos(
    request: Request, model: ModelInUrl, after: str | None = None, limit: PageSize = 20, order: Order = "desc"
) -> VideoList:
    """A page of the jobs that are kept."""
    page = await stored_jobs.page(request, "video", _video, after=after, limit=limit, order=order, model=model)
    return VideoList(**page)


@router.get("/{id}")
async def get_video(request: Request, id: str) -> Video:
    """A job's status and progress."""
    return _video(request, await stored_jobs.find(request, "video", id))


@router.get("/{id}/content", response_class=Response, responses=response_docs("video/mp4", "image/webp"))
async def video_content(
    request: Request, id: str, variant: Literal["video", "thumbnail", "preview"] = "video", index: int = 0
) -> Response:
    """An output, its first frame, or the latest preview of a job that is running."""
    record = await stored_jobs.find(request, "video", id)
    if variant == "preview":
        return stored_jobs.preview_reply(request, record)
    return output_reply(context(request), record, index, variant == "thumbnail")


@router.delete("/{id}")
async def delete_video(request: Request, id: str) -> VideoDeleted:
    """Stop a job if it is unfinished, and delete it and its files."""
    await stored_jobs.delete(request, "video", id)
    return VideoDeleted(id=id)


def _video(request: Request, record: Record) -> Video:
    fields = stored_jobs.reply_fields(request, record)
    frames, fps = fields.get("num_frames"), fields.get("fps")
    return Video(**fields, seconds=f"{frames / fps:.4g}" if frames and fps else "auto")
