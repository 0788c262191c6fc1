"""What the routes of videos and of image jobs share: creating, listing, describing and deleting a stored job."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response
from msgspec.structs import asdict

from impasto.errors import RequestError
from impasto.server.errors import ApiError, not_found
from impasto.server.http.context import context, named_model
from impasto.server.http.root_path import public_url
from impasto.server.jobs.manager import Key
from impasto.server.jobs.record import JobFilter, Record
from impasto.server.keys import caller
from impasto.server.openai.bodies import ImageJobCreation, VideoJobCreation
from impasto.server.openai.job_specs import job_spec_for
from impasto.server.openai.replies import MEDIA_TYPES, StoredJob, size_of
from impasto.server.openai.saved_requests import saved_request
from impasto.server.protocol import Data, JobSpec
from impasto.server.served_model import ServedModel

PageSize = Annotated[int, Query(ge=0, le=100)]
Order = Literal["asc", "desc"]


async def create(
    request: Request,
    task: str,
    model: ServedModel,
    body: ImageJobCreation | VideoJobCreation,
    key: Key | None,
    **encoding: Any,
) -> Record:
    """Start a job, or find the one that has its idempotency key. `encoding` holds the spec's format."""
    server = context(request)

    async def make() -> JobSpec:
        if body.webhook_url is not None:
            server.webhooks.check(body.webhook_url, caller(request).name)
        return await job_spec_for(model, body, task, progress=True, previews=body.partial_images, **encoding)

    saved = functools.partial(saved_request, body, model.name)
    return await server.jobs.create(model, make, key, saved, body.webhook_url)


async def find(request: Request, task: str, id: str) -> Record:
    """Return an asynchronous job. The kept reply to a synchronous request has an id too, but is no job."""
    if not (record := await context(request).jobs.get(task, id)).listed:
        raise not_found(task, id)
    return record


async def page(
    request: Request,
    task: str,
    describe: Callable[[Request, Record], StoredJob],
    *,
    after: str | None,
    limit: int,
    order: Order,
    model: str | None,
) -> Data:
    """Return the fields of a page of jobs."""
    named = named_model(request, model)
    only = JobFilter(task, named.spec.stored_names if named else None)
    records = await context(request).jobs.page(after, limit + 1, order == "asc", only)
    data = [describe(request, record) for record in records[:limit]]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return {"data": data, "first_id": first, "last_id": last, "has_more": len(records) > limit}


async def delete(request: Request, task: str, id: str) -> None:
    await context(request).jobs.delete((await find(request, task, id)).id)


def preview_reply(request: Request, record: Record) -> Response:
    """Reply with the latest preview of a job that is running."""
    if "index" in request.query_params:
        raise RequestError("a preview is the latest of any output; drop it", "index")
    if not (live := context(request).jobs.live.get(record.id)) or not live.preview:
        raise ApiError(404, "not_found", "there is no preview; only a running job with partial_images has one")
    headers = {"Cache-Control": "no-store"}
    return Response(live.preview.data, media_type=MEDIA_TYPES[live.preview.format], headers=headers)


def reply_fields(request: Request, record: Record) -> Data:
    """Return the fields of a `StoredJob`, and the other facts of its outputs."""
    server = context(request)
    fields: Data = {"status": "queued", "progress": 0} | record.facts
    if record.ended_at is not None:
        expires_at = (record.recovered_at or record.ended_at) + server.storage.lifetime
        ended = {"completed_at": int(record.ended_at), "expires_at": int(expires_at)}
        fields |= ended | {"status": "failed", "error": record.error}
    elif live := server.jobs.live.get(record.id):
        if live.warning:
            fields["warnings"] = [live.warning]
        if progress := live.progress or live.checkpoints.progress:
            percent = min(99, int(100 * progress.fraction))
            fields |= {"progress": percent, "step": progress.step, "steps": progress.steps}
        if live.progress:
            fields |= {"status": "in_progress", "previews": live.previews}
            fields["resumed_from_step"] = live.checkpoints.resumed_from_step
    if record.outcome:
        url = public_url(request, f"/v1/{record.task}s/{record.id}/content")
        outputs = [{"seed": o.facts["seed"], "url": f"{url}?index={i}"} for i, o in enumerate(record.outcome.outputs)]
        fields |= record.outcome.outputs[0].facts | record.outcome.report
        fields |= {"status": "completed", "progress": 100, "outputs": outputs, "num_outputs": len(outputs)}
    if record.request:
        # The defaults come with the outcome, as a restart may change them between a job's admission and its run.
        defaults = record.outcome.default_values if record.outcome else {}
        fields |= {"request": record.request.fields | defaults, "request_files": record.request.files}
    if record.webhook:
        fields["webhook"] = asdict(record.webhook)
    identity = {"id": record.id, "model": record.model, "created_at": int(record.created_at)}
    return fields | identity | {"size": size_of(fields)}
