"""The routes under /v1/videos: OpenAI's asynchronous video jobs, and a synchronous variant."""

import functools
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from impasto.errors import RequestError
from impasto.server.errors import ApiError
from impasto.server.http.context import context
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.root_path import public_url
from impasto.server.http.streams import unless_disconnected
from impasto.server.jobs.store import Record
from impasto.server.openai.bodies import VideoCreation
from impasto.server.openai.job_specs import job_spec_for, read_body
from impasto.server.openai.replies import (
    MEDIA_TYPES,
    Video,
    VideoDeleted,
    VideoList,
    media_reply,
    output_reply,
    size_of,
)
from impasto.server.protocol import Data

router = APIRouter(prefix="/v1/videos")


@router.post("", openapi_extra=request_docs(VideoCreation))
async def create_video(request: Request) -> Video:
    """Start a video. Once this has answered, the job survives a crash."""
    server = context(request)
    model, body, key = await read_body(request, VideoCreation, "video")
    delivery = {"format": "mp4", "progress": True, "previews": body.partial_images}
    make = functools.partial(job_spec_for, model, body, "video", **delivery)
    return _video(request, await server.jobs.create(model, make, key))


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
    request: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> VideoList:
    """A page of the jobs that are kept."""
    records = await context(request).jobs.page(after, limit + 1, order == "asc")
    data = [_video(request, record) for record in records[:limit]]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return VideoList(data=data, first_id=first, last_id=last, has_more=len(records) > limit)


@router.get("/{id}")
async def get_video(request: Request, id: str) -> Video:
    """A job's status and progress."""
    return _video(request, await context(request).jobs.get("video", id))


@router.get("/{id}/content", response_class=Response, responses=response_docs("video/mp4", "image/webp"))
async def video_content(
    request: Request, id: str, variant: Literal["video", "thumbnail", "preview"] = "video", index: int = 0
) -> Response:
    """An output, its first frame, or the latest preview of a job that is running."""
    server = context(request)
    record = await server.jobs.get("video", id)
    if variant != "preview":
        return output_reply(server, record, index, variant == "thumbnail")
    if "index" in request.query_params:
        raise RequestError("a preview is the latest of any output; drop it", "index")
    if not (live := server.jobs.live.get(id)) or not live.preview:
        raise ApiError(404, "not_found", "there is no preview; only a running job with partial_images has one")
    headers = {"Cache-Control": "no-store"}
    return Response(live.preview.data, media_type=MEDIA_TYPES[live.preview.format], headers=headers)


@router.delete("/{id}")
async def delete_video(request: Request, id: str) -> VideoDeleted:
    """Stop a job if it is unfinished, and delete it and its files."""
    jobs = context(request).jobs
    await jobs.delete((await jobs.get("video", id)).id)
    return VideoDeleted(id=id)


def _video(request: Request, record: Record) -> Video:
    server = context(request)
    fields: Data = {"status": "queued", "progress": 0} | record.facts
    if record.ended_at is not None:
        expires_at = (record.recovered_at or record.ended_at) + server.storage.lifetime
        ended = {"completed_at": int(record.ended_at), "expires_at": int(expires_at)}
        fields |= ended | {"status": "failed", "error": record.error}
    elif (live := server.jobs.live.get(record.id)) and (progress := live.progress or live.checkpoints.progress):
        fields |= {"progress": min(99, int(100 * progress.fraction)), "step": progress.step, "steps": progress.steps}
        if live.progress:
            fields |= {"status": "in_progress", "previews": live.previews}
            fields["resumed_from_step"] = live.checkpoints.resumed_from_step
    if record.outcome:
        url = public_url(request, f"/v1/videos/{record.id}/content")
        outputs = [{"seed": o.facts["seed"], "url": f"{url}?index={i}"} for i, o in enumerate(record.outcome.outputs)]
        fields |= record.outcome.outputs[0].facts | record.outcome.report
        fields |= {"status": "completed", "progress": 100, "outputs": outputs, "num_outputs": len(outputs)}
    frames, fps = fields.get("num_frames"), fields.get("fps")
    fields |= {"size": size_of(fields), "seconds": f"{frames / fps:.4g}" if frames and fps else "auto"}
    return Video(id=record.id, model=record.model, created_at=int(record.created_at), **fields)
