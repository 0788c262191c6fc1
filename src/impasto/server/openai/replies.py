"""The bodies that the routes answer with, and their entries in the OpenAPI description."""

import base64
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.responses import FileResponse, Response

from impasto.server.errors import not_found
from impasto.server.protocol import Data, Outcome, ProgressEvent

MEDIA_TYPES = {
    **{format: f"image/{format}" for format in ("png", "jpeg", "webp", "gif")},
    **{format: f"audio/{format}" for format in ("wav", "flac", "aac", "pcm")},
    **{"mp3": "audio/mpeg", "opus": "audio/ogg", "mp4": "video/mp4"},
}


class Report(BaseModel):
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
    b64_json: str | None = None
    url: str | None = None
    seed: int = Field(description="makes this image again, alone")


class Images(Report):
    created: int
    model: str
    data: list[ImageEntry]
    size: str
    output_format: str
    quality: str | None = Field(description="as asked, if it is one of OpenAI's words")
    background: Literal["opaque"] = "opaque"


class VideoEntry(BaseModel):
    seed: int
    url: str


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Failure(BaseModel):
    error: Problem


class Video(Report):
    id: str
    object: Literal["video"] = "video"
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int = Field(description="per cent of the steps")
    step: int | None = Field(None, description="steps finished, while in progress")
    steps: int | None = None
    previews: int = Field(0, description="how many have been made; the last is at content?variant=preview")
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    prompt: str | None = None
    size: str = Field(description="WIDTHxHEIGHT, or auto until the model has chosen")
    seconds: str
    num_frames: int | None = None
    fps: float | None = None
    quality: str
    seed: int = Field(description="of the first output")
    outputs: list[VideoEntry] = []
    error: Problem | None = None
    remixed_from_video_id: None = None


class VideoList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class VideoDeleted(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def progress_event(family: str, progress: ProgressEvent) -> Data:
    names = ("output", "outputs", "step", "steps", "fraction")
    return {"type": f"{family}.progress"} | {name: getattr(progress, name) for name in names}


def size_of(facts: dict[str, Any]) -> str:
    return f"{facts['width']}x{facts['height']}" if facts.get("width") and facts.get("height") else "auto"


def media_reply(outcome: Outcome) -> Response:
    """The one output as the body, with the rest in headers."""
    (output,) = outcome.outputs
    facts = output.facts | Report(**outcome.report).model_dump()
    headers = {"X-" + name.replace("_", "-"): _ascii(value) for name, value in facts.items() if value not in (None, [])}
    return Response(output.data, media_type=MEDIA_TYPES[output.format], headers=headers)


def file_reply(path: Path, format: str, id: str) -> Response:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise not_found("output", id) from None
    name = f"{id}_{path.stem}.{format}"
    return FileResponse(
        path, media_type=MEDIA_TYPES[format], filename=name, content_disposition_type="inline", stat_result=status
    )


def _ascii(value: Any) -> str:
    """JSON, which keeps a warning that quotes a prompt on one line."""
    return json.dumps([text[:300] for text in value[:5]] if isinstance(value, list) else value).replace("\x7f", "")
