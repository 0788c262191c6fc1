"""The request bodies of the image, video and audio routes.

The classes declare OpenAI's fields and the server's own. `_with_request_fields` adds the rest from `Request`'s table.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, WithJsonSchema, create_model, field_validator, model_validator

from impasto.errors import RequestError
from impasto.request import FIELDS, LIST_FIELDS, MAX_PREVIEWS, MAX_PRIORITY, MEDIA_FIELDS, Request, Route
from impasto.server.http.uploads import URL_KEYS
from impasto.server.options import AUTO
from impasto.utils.schema import Float, Int, Schema, allowed_types, one_or_many

_MAPS = [name for name, info in Request.model_fields.items() if dict in allowed_types(info.annotation)]
# The fields that a form may give as JSON text, or spell out with brackets.
STRUCTURED = (*(name for field in (*_MAPS, *MEDIA_FIELDS) for name in FIELDS[field].http_names), "lora", "extra_body")

Exclusive = tuple[tuple[str, ...], ...]  # groups of mutually exclusive fields
B = TypeVar("B", bound="Body")

_FILE = {"type": "string", "format": "binary"}
_URL_KEYS = {key: {"type": "string"} for key in URL_KEYS}
_URL = {"type": "object", "properties": _URL_KEYS, "minProperties": 1, "maxProperties": 1}
Upload = Annotated[object, WithJsonSchema({"anyOf": [_FILE, {"type": "string", "format": "uri"}, _URL]})]
Uploads = Annotated[list[Upload], one_or_many]
_DESCRIPTIONS = {  # where the table's description is of paths
    "video_path": "an input video, or a list of its frames",
    "diffusers_kwargs": "any other arguments of the pipeline; media and tensors in them are uploads or URLs",
}
# The worker bounds these by the server's limits. The table's looser bounds would give a client a second, wrong limit.
_LIMITED = ("width", "height", "num_frames", "num_inference_steps", "audio_length", "max_sequence_length")


def _with_request_fields(route: Route) -> Callable[[type[B]], type[B]]:
    """Add to a body each request field that `route` takes, unless the body declares it under one of its HTTP names."""

    def extend(body: type[B]) -> type[B]:
        fields: dict[str, Any] = {}
        for name, spec in FIELDS.items():
            if route in spec.routes and body.model_fields.keys().isdisjoint(spec.http_names):
                info = copy.copy(Request.model_fields[name])
                if name in _LIMITED:
                    info.metadata = [rule for rule in info.metadata if not hasattr(rule, "le")]
                upload = Uploads | None if name in LIST_FIELDS else Upload
                first, *others = spec.http_names
                info.description = _DESCRIPTIONS.get(name, info.description)
                fields[first] = (upload if spec.media else info.annotation, info)
                for other in others if spec.media else ():
                    fields[other] = (upload, Field(None, description=f"the same as {first}"))
        return create_model(body.__name__, __base__=body, __module__=__name__, **fields)

    return extend


class LoraChoice(Schema):
    """A registered LoRA, chosen by name."""

    name: str = Field(description="one of those that the server lists")
    scale: Float = 1.0
    target: str | None = Field(None, max_length=100, description="a component, a stage or all (default: the server's)")

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, value: object) -> object:
        if isinstance(value, dict) and (unknown := value.keys() - cls.model_fields.keys()):
            cause = f"takes name, scale and target, not {min(unknown)[:100]!r}"
            raise ValueError(f"{cause}; choose a LoRA by its registered name")
        if not isinstance(value.get("name") if isinstance(value, dict) else value, str):
            raise ValueError('should be a name, {"name": NAME, "scale": SCALE}, or a list of them')
        return {"name": value} if isinstance(value, str) else value


class Body(Schema):
    """The base of the bodies of OpenAI's routes."""

    unsupported: ClassVar[Mapping[str, str]] = {}  # OpenAI's fields that cannot be applied, and why
    neutral: ClassVar[Mapping[str, str]] = {}  # values of those that ask for nothing, and that some clients send
    exclusive: ClassVar[Exclusive] = ()

    model: str | None = Field(None, description="the served model's id")
    user: str | None = Field(None, max_length=256, description="the end user, for the server's log")
    safety_identifier: str | None = Field(None, max_length=256, description="the same as user")

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        values = {k: v for k, v in values.items() if k not in cls.unsupported or v not in (None, cls.neutral.get(k))}
        for key in values:
            if key in cls.unsupported:
                raise RequestError(f"is not supported, as {cls.unsupported[key]}", key)
        for group in cls.exclusive:
            given = [key for key in group if values.get(key) not in (None, AUTO)]
            if len(given) > 1:
                raise RequestError(f"cannot be given with {given[0]}; drop one", given[1])
        return super().parse(values)


class Sampling(Body):
    """The base of the bodies that ask a diffusion model for media."""

    exclusive: ClassVar[Exclusive] = (("quality", "speedup"),)

    quality: str = Field(AUTO, max_length=100, description="a plan's name, exact, or auto for the server's default")
    cache_dit_params: dict[str, object] | None = Field(None, description="use the block cache, with these settings")
    lora: Annotated[list[LoraChoice], one_or_many] | None = Field(None, description="one or several; [] for none")
    priority: Int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="higher is sooner")


class Visual(Sampling):
    """The base of the image and video bodies."""

    exclusive: ClassVar[Exclusive] = (
        *Sampling.exclusive,
        ("size", "width"),
        ("size", "height"),
        ("n", "num_outputs_per_prompt"),
    )

    prompt: str | None = Field(None, description="what to make")
    size: str | None = Field(None, description="WIDTHxHEIGHT, or auto for the model's own")
    n: Int | None = Field(None, ge=1, description="how many outputs; output i uses seed + i")
    num_outputs_per_prompt: Int | None = Field(None, ge=1, description="the same as n")
    partial_images: Int = Field(0, ge=0, le=MAX_PREVIEWS, description="previews of each output, evenly spread")

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Parse a body, allowing both spellings of the size or the output count if they agree."""
        values = dict(values)
        if values.get("size") == f"{values.get('width')}x{values.get('height')}":
            values |= {"width": None, "height": None}
        if str(values.get("n")) == str(values.get("num_outputs_per_prompt")):
            values.pop("num_outputs_per_prompt", None)
        return super().parse(values)

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str) -> str | None:
        if size != AUTO and not re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", size):
            raise ValueError(f"should be WIDTHxHEIGHT, such as 1024x1024, or auto, not {size[:40]!r}")
        return None if size == AUTO else size


class Streamable(Schema):
    """The fields of a route that can answer with server-sent events."""

    stream_only: ClassVar[tuple[str, ...]] = ("progress", "partial_images")

    stream: bool = Field(False, description="answer with server-sent events")
    progress: bool = Field(False, description="in a stream, send an event for each step")

    @model_validator(mode="after")
    def _require_stream(self) -> Self:
        for field in self.stream_only:
            if getattr(self, field, None) and not self.stream:
                raise RequestError("arrives only in a stream; add stream=true", field)
        return self


class Stored(Schema):
    """The fields of a route that stores a job and answers before it has run."""

    webhook_url: str | None = Field(
        None, max_length=2048, description="gets a signed event when the job ends; the server must allow its host"
    )


_NO_WEBHOOK = "this route answers with the result; use {}"
_STILL = "this route makes still images; use /v1/videos"
_PIXELS = "the model makes pixels, not SVG; drop it"
_STATELESS = "an edit keeps no state; send the image again"


@_with_request_fields("image")
class ImageGeneration(Streamable, Visual):
    """The body of /v1/images/generations."""

    unsupported: ClassVar[Mapping[str, str]] = {
        "style": "the model has no styles; describe it in the prompt",
        **dict.fromkeys(("complexity", "svg"), _PIXELS),
        **dict.fromkeys(("frame_count", "frame_duration_ms"), _STILL),
        "webhook_url": _NO_WEBHOOK.format("/v1/images/jobs"),
    }
    neutral: ClassVar[Mapping[str, str]] = {"style": "vivid", "input_fidelity": "low"}

    response_format: Literal["b64_json", "url"] = Field("b64_json", description="a url lasts as long as a job is kept")
    output_format: Literal["png", "jpeg", "webp", "gif"] = Field("png", description="png carries its request")
    output_compression: Int | None = Field(None, ge=0, le=100, description="jpeg's or webp's quality (default: 95)")
    background: Literal["auto", "opaque"] = Field("auto", description="images are never transparent")
    moderation: Literal["auto"] = Field("auto", description="the model's own safety checker, if it has one")

    @property
    def wants_url(self) -> bool:
        """A client that is written for DALL-E expects a URL unless it asks otherwise, and gets both."""
        implied = (self.model or "").startswith("dall-e") and "response_format" not in self.model_fields_set
        return self.response_format == "url" or (implied and not self.stream)

    @field_validator("output_format", mode="before")
    @classmethod
    def _accept_jpg(cls, format: object) -> object:
        return "jpeg" if format == "jpg" else format

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        lossless = (self.output_format, self.output_compression) == ("png", 100)
        if self.output_compression is not None and self.output_format not in ("jpeg", "webp") and not lossless:
            raise RequestError("applies to jpeg and webp; set output_format, or drop it", "output_compression")
        if self.stream and self.response_format == "url":
            raise RequestError("is url, but a stream carries the images themselves; drop it", "response_format")
        return self


@_with_request_fields("edit")
class ImageEdit(ImageGeneration):
    """The body of /v1/images/edits."""

    unsupported: ClassVar[Mapping[str, str]] = {
        **ImageGeneration.unsupported,
        **dict.fromkeys(("encrypted_edit_state", "previous_request_id"), _STATELESS),
        "input_fidelity": "the model has no such setting; give strength",
        "markup": "the model reads no markup; give mask",
    }
    exclusive: ClassVar[Exclusive] = (*Visual.exclusive, ("image", "images"), ("mask", "mask_image"))
    needs_image: ClassVar[bool] = True

    image: Uploads | None = Field(None, description="the images to start from")
    images: Uploads | None = Field(None, description="the same as image")
    mask: Upload = Field(None, description="transparent, or else white, where the image is to be repainted")
    mask_image: Upload = Field(None, description="the same as mask")
    store: bool = Field(False, description="only false: an edit keeps no state")

    @model_validator(mode="after")
    def _check_edit(self) -> Self:
        if self.store:
            raise RequestError(f"is not supported, as {_STATELESS}", "store")
        if self.needs_image and not (self.image or self.images):
            raise RequestError("is required; upload an image, or use /v1/images/generations", "image")
        return self


class ImageJobCreation(Stored, ImageEdit):
    """The body of /v1/images/jobs: that of an edit if it has an image, and otherwise that of a generation."""

    unsupported: ClassVar[Mapping[str, str]] = {k: v for k, v in ImageEdit.unsupported.items() if k != "webhook_url"}
    stream_only: ClassVar[tuple[str, ...]] = ()
    needs_image: ClassVar[bool] = False

    stream: bool = Field(False, description="only false: a job is polled")
    progress: bool = Field(True, description="a job always shows its progress")
    response_format: Literal["url"] = Field("url", description="only url: a job's outputs are fetched")

    @field_validator("stream")
    @classmethod
    def _refuse_stream(cls, stream: bool) -> bool:
        if stream:
            raise ValueError("does not apply to a job; poll it, or use /v1/images/generations or /v1/images/edits")
        return stream


@_with_request_fields("video")
class VideoCreation(Visual):
    """The body of /v1/videos/sync."""

    unsupported: ClassVar[Mapping[str, str]] = {"webhook_url": _NO_WEBHOOK.format("/v1/videos")}

    input_reference: Upload = Field(None, description="an image or a video to start from")
    image_reference: Upload = Field(None, description="an image to start from")
    seconds: Float | None = Field(None, gt=0, le=3600, description="the length, to the nearest that the model makes")


class VideoJobCreation(Stored, VideoCreation):
    """The body of /v1/videos."""

    unsupported: ClassVar[Mapping[str, str]] = {}


@_with_request_fields("audio")
class AudioGeneration(Streamable, Sampling):
    """The body of /v1/audio/generate."""

    input: str = Field(description="what to make")
    response_format: Literal["wav", "flac", "mp3", "opus", "aac", "pcm"] = Field("wav", description="pcm is 16-bit")
