"""The routes under /v1/images/jobs: images as asynchronous jobs. Their outputs are served by `images.py`."""

from fastapi import APIRouter, Request

from impasto.server.http.context import ModelInUrl
from impasto.server.http.openapi import request_docs
from impasto.server.jobs.record import Record
from impasto.server.openai.bodies import ImageJobCreation
from impasto.server.openai.job_specs import read_body
from impasto.server.openai.replies import ImageJob, ImageJobDeleted, ImageJobList
from impasto.server.routes import stored_jobs
from impasto.server.routes.stored_jobs import Order, PageSize

router = APIRouter(prefix="/v1/images/jobs")


@router.post("", openapi_extra=request_docs(ImageJobCreation))
async def create_image_job(request: Request) -> ImageJob:
    """Start a generation or an edit. Once this has answered, the job survives a crash."""
    model, body, key = await read_body(request, ImageJobCreation, "image")
    encoding = {"format": body.output_format, "compression": body.output_compression}
    return _image_job(request, await stored_jobs.create(request, "image", model, body, key, **encoding))


@router.get("")
async def list_image_jobs(
    request: Request, model: ModelInUrl, after: str | None = None, limit: PageSize = 20, order: Order = "desc"
) -> ImageJobList:
    """A page of the jobs that are kept."""
    page = await stored_jobs.page(request, "image", _image_job, after=after, limit=limit, order=order, model=model)
    return ImageJobList(**page)


@router.get("/{id}")
async def get_image_job(request: Request, id: str) -> ImageJob:
    """A job's status and progress."""
    return _image_job(request, await stored_jobs.find(request, "image", id))


@router.delete("/{id}")
async def delete_image_job(request: Request, id: str) -> ImageJobDeleted:
    """Stop a job if it is unfinished, and delete it and its files."""
    await stored_jobs.delete(request, "image", id)
    return ImageJobDeleted(id=id)


def _image_job(request: Request, record: Record) -> ImageJob:
    fields = stored_jobs.reply_fields(request, record)
    return ImageJob(**fields, output_format=fields.get("request", {}).get("output_format", "png"))
