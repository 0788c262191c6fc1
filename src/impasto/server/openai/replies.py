"""The reply bodies of the media routes, which also appear in the OpenAPI description."""

import base64
import json
from typing import Literal

from pydantic import BaseModel, Field
from starlette.responses import FileResponse, Response

from impasto.errors import RequestError
from impasto.server.errors import ApiError, not_found, storage_failed
from impasto.server.http.context import Context
from impasto.server.jobs.store import Record
from impasto.server.protocol import Data, Outcome, ProgressEvent

MEDIA_TYPES = {
    **{format: f"image/{format}" for format in ("png", "jpeg", "webp", "gif")},
    **{format: f"audio/{format}" for format in ("wav", "flac", "aac", "pcm")},
    **{"mp3": "audio/mpeg", "opus": "audio/ogg", "mp4": "video/mp4"},
}


class Report(BaseModel):
    """The timings, counts and warnings of a completed job."""

    inference_time_s: float | None = Field(None, description="from the job's first turn on the device to its last")
    peak_memory_mb: float | None = None
    warnings: list[str] = Field([], description="where the job did not run quite as asked")
    denoiser_calls_computed: int | None = None
    denoiser_calls_total: int | None = None
    blocks_computed: int | None = None
    blocks_total: int | None = None
    num_inference_steps: int | None = None
    defaults: dict[str, str] | None = Field(None, description="the source of each value that the request left out")


class ImageEntry(BaseModel):
    """One image of a reply."""

    b64_json: str | None = None
    url: str | None = None
    seed: int = Field(description="makes this image again, alone")


class Images(Report):
    """The reply to an image generation or edit."""

    created: int
    model: str
    data: list[ImageEntry]
    size: str
    output_format: str
    quality: str | None = Field(description="as asked, if it is one of OpenAI's words")
    background: Literal["opaque"] = "opaque"


class JobOutput(BaseModel):
    """One output of a stored job."""

    seed: int
    url: str


class Problem(BaseModel):
    """An error, in the form that OpenAI uses."""

    message: str
    type: str
    param: str | None
    code: str


class Failure(BaseModel):
    """The body of every error reply."""

    error: Problem


class WebhookState(BaseModel):
    """How far the delivery of a job's webhook has got."""

    url: str
    status: Literal["pending", "delivered", "failed"]
    attempts: int
    last_error: str | None


class StoredJob(Report):
    """The fields that a video and an image job share."""

    id: str
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int = Field(description="per cent of the steps")
    step: int | None = Field(None, description="steps finished, while in progress")
    steps: int | None = None
    resumed_from_step: int | None = Field(None, description="if the job was interrupted; 0 if it had to start over")
    denoiser_calls_restored: int | None = Field(
        None, description="answered from checkpoints, and so not computed again"
    )
    blocks_restored: int | None = None
    previews: int = Field(0, description="how many have been made; the last is at content?variant=preview")
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    prompt: str | None = None
    size: str = Field(description="WIDTHxHEIGHT, or auto until the model has chosen")
    quality: str
    seed: int = Field(description="of the first output")
    outputs: list[JobOutput] = []
    num_outputs: int | None = Field(None, description="how many there are, once the job is completed")
    error: Problem | None = None
    request: Data | None = Field(None, description="a body that repeats the job: with its seed and LoRAs, and no files")
    request_files: list[str] = Field([], description="the fields that request leaves out, since they held files")
    webhook: WebhookState | None = None


class Video(StoredJob):
    """A video job."""

    object: Literal["video"] = "video"
    seconds: str
    num_frames: int | None = None
    fps: float | None = None
    remixed_from_video_id: None = None


class ImageJob(StoredJob):
    """An image job."""

    object: Literal["image.job"] = "image.job"
    output_format: str


class JobList(BaseModel):
    """The fields of any page of jobs."""

    object: Literal["list"] = "list"
    first_id: str | None
    last_id: str | None
    has_more: bool


class VideoList(JobList):
    """A page of video jobs."""

    data: list[Video]


class ImageJobList(JobList):
    """A page of image jobs."""

    data: list[ImageJob]


class VideoDeleted(BaseModel):
    """The reply to the deletion of a video job."""

    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


class ImageJobDeleted(BaseModel):
    """The reply to the deletion of an image job."""

    id: str
    object: Literal["image.job.deleted"] = "image.job.deleted"
    deleted: bool = True


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def progress_event(family: str, progress: ProgressEvent) -> Data:
    names = ("output", "outputs", "step", "steps", "fraction")
    return {"type": f"{family}.progress"} | {name: getattr(progress, name) for name in names}


def size_of(facts: Data) -> str:
    return f"{facts['width']}x{facts['height']}" if facts.get("width") and facts.get("height") else "auto"


def media_reply(outcome: Outcome) -> Response:
    """Reply with a job's only output as the body, and its facts and report in X- headers."""
    (output,) = outcome.outputs
    facts = output.facts | Report(**outcome.report).model_dump()
    headers = {"X-" + name.replace("_", "-"): _ascii(value) for name, value in facts.items() if value not in (None, [])}
    return Response(output.data, media_type=MEDIA_TYPES[output.format], headers=headers)


def output_reply(server: Context, record: Record, index: int, thumbnail: bool = False) -> Response:
    """Reply with a stored output of a job, or with its thumbnail."""
    if record.error:
        raise ApiError(409, "job_failed", f"the job failed: {record.error['message']}")
    if record.outcome is None:
        raise ApiError(409, "not_ready", "the job has not finished; wait until its status is completed")
    outputs = record.outcome.outputs
    if not 0 <= index < len(outputs):
        raise RequestError(f"should be from 0 to {len(outputs) - 1}", "index")
    suffix, format = ("thumbnail", "webp") if thumbnail else (outputs[index].format,) * 2
    path = server.storage.store.file(record.id, index, suffix)
    try:
        status = path.stat()
    except FileNotFoundError:
        raise storage_failed(fault) if (fault := server.storage.fault) else not_found("output", record.id) from None
    name = f"{record.id}_{index}.{format}"
    return FileResponse(
        path, media_type=MEDIA_TYPES[format], filename=name, content_disposition_type="inline", stat_result=status
    )


def _ascii(value: object) -> str:
    """Encode a header value as JSON, which keeps a warning that quotes a prompt on one line."""
    return json.dumps([text[:300] for text in value[:5]] if isinstance(value, list) else value).replace("\x7f", "")
