"""The bodies that the media routes take: OpenAI's fields, and the extensions beside them."""

import copy
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from impasto.errors import RequestError
from impasto.request import MAX_PREVIEWS, MAX_PRIORITY, Request
from impasto.server.options import AUTO
from impasto.utils.schema import Float, Int, Schema, listed

STRUCTURED = (
    "diffusers_kwargs",
    "scheduler_config",
    "cache_dit_params",
    "lora",
    "images",
    "input_reference",
    "extra_body",
)

Rivals = tuple[tuple[str, ...], ...]  # groups of fields, of which only one may be given

_FILE = {"type": "string", "format": "binary"}
_URL = {"type": "object", "properties": {"image_url": {"type": "string"}}, "required": ["image_url"]}
Picture = Annotated[Any, WithJsonSchema({"anyOf": [_FILE, {"type": "string", "format": "uri"}, _URL]})]
one_or_many = BeforeValidator(listed)


def _like(field: str) -> Any:
    """The engine's own limits and words for a field."""
    return copy.copy(Request.model_fields[field])


class LoraChoice(Schema):
    name: str = Field(description="one of those that the server lists")
    scale: Float = 1.0
    target: str | None = Field(None, max_length=100, description="a component, a stage or all (default: the server's)")

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if isinstance(value, dict) and (unknown := value.keys() - cls.model_fields.keys()):
            cause = f"takes name, scale and target, not {min(unknown)[:100]!r}"
            raise ValueError(f"{cause}; choose a LoRA by its registered name")
        if not isinstance(value.get("name") if isinstance(value, dict) else value, str):
            raise ValueError('should be a name, {"name": NAME, "scale": SCALE}, or a list of them')
        return {"name": value} if isinstance(value, str) else value


class Body(Schema):
    unsupported: ClassVar[Mapping[str, str]] = {}  # OpenAI's fields that cannot be applied, and why
    no_choice: ClassVar[Mapping[str, str]] = {}  # their default values, which some clients always send
    rivals: ClassVar[Rivals] = ()

    model: str | None = Field(None, description="the served model's id")
    user: str | None = Field(None, max_length=256, description="the end user, for the server's log")
    safety_identifier: str | None = Field(None, max_length=256, description="the same as user")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        values = {k: v for k, v in values.items() if k not in cls.unsupported or v not in (None, cls.no_choice.get(k))}
        for key in values:
            if key in cls.unsupported:
                raise RequestError(f"is not supported, as {cls.unsupported[key]}", key)
        for rivals in cls.rivals:
            given = [key for key in rivals if values.get(key) not in (None, AUTO)]
            if len(given) > 1:
                raise RequestError(f"cannot be given with {given[0]}; drop one", given[1])
        return super().parse(values)


class Sampling(Body):
    rivals: ClassVar[Rivals] = (("quality", "speedup", "cache_dit_params"),)

    negative_prompt: str | None = _like("negative_prompt")
    num_inference_steps: Int | None = _like("num_inference_steps")
    guidance_scale: Float | None = _like("guidance_scale")
    true_cfg_scale: Float | None = _like("true_cfg_scale")
    guidance_rescale: Float | None = _like("guidance_rescale")
    scheduler: str | None = _like("scheduler")
    scheduler_config: dict[str, Any] | None = _like("scheduler_config")
    flow_shift: Float | None = _like("flow_shift")
    max_sequence_length: Int | None = _like("max_sequence_length")
    seed: Int | None = _like("seed")
    generator_device: Literal["cpu", "cuda", "mps"] | None = _like("generator_device")
    diffusers_kwargs: dict[str, Any] | None = _like("diffusers_kwargs")
    quality: str = Field(AUTO, max_length=100, description="a plan's name, exact, or auto for the server's default")
    speedup: Float | None = _like("speedup")
    cache_dit_params: dict[str, Any] | None = Field(None, description="use the block cache, with these settings")
    lora: Annotated[list[LoraChoice], one_or_many] | None = Field(None, description="one or several; [] for none")
    priority: Int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="higher is sooner")


class Visual(Sampling):
    rivals: ClassVar[Rivals] = (
        *Sampling.rivals,
        ("size", "width"),
        ("size", "height"),
        ("n", "num_outputs_per_prompt"),
    )

    prompt: str | None = Field(None, description="what to make")
    size: str | None = Field(None, description="WIDTHxHEIGHT, or auto for the model's own")
    width: Int | None = _like("width")
    height: Int | None = _like("height")
    n: Int | None = Field(None, ge=1, description="how many outputs; output i uses seed + i")
    num_outputs_per_prompt: Int | None = Field(None, ge=1, description="the same as n")
    guidance_scale_2: Float | None = _like("guidance_scale_2")
    partial_images: Int = Field(0, ge=0, le=MAX_PREVIEWS, description="previews of each output, evenly spread")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Two spellings may both be given if they agree."""
        values = dict(values)
        if values.get("size") == f"{values.get('width')}x{values.get('height')}":
            values |= {"width": None, "height": None}
        if str(values.get("n")) == str(values.get("num_outputs_per_prompt")):
            values.pop("num_outputs_per_prompt", None)
        return super().parse(values)

    @field_validator("size")
    @classmethod
    def _two_sides(cls, size: str) -> str | None:
        if size != AUTO and not re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", size):
            raise ValueError(f"should be WIDTHxHEIGHT, such as 1024x1024, or auto, not {size[:40]!r}")
        return None if size == AUTO else size


class Streamable(Schema):
    stream: bool = Field(False, description="answer with server-sent events")
    progress: bool = Field(False, description="in a stream, send an event for each step")

    @model_validator(mode="after")
    def _needs_a_stream(self) -> Self:
        for field in ("progress", "partial_images"):
            if getattr(self, field, None) and not self.stream:
                raise RequestError("arrives only in a stream; add stream=true", field)
        return self


_STILL = "this route makes still images; use /v1/videos"
_PIXELS = "the model makes pixels, not SVG; drop it"
_STATELESS = "an edit keeps no state; send the image again"


class ImageGeneration(Streamable, Visual):
    unsupported: ClassVar[Mapping[str, str]] = {
        "style": "the model has no styles; describe it in the prompt",
        **dict.fromkeys(("complexity", "svg"), _PIXELS),
        **dict.fromkeys(("frame_count", "frame_duration_ms"), _STILL),
    }
    no_choice: ClassVar[Mapping[str, str]] = {"style": "vivid", "input_fidelity": "low"}

    response_format: Literal["b64_json", "url"] = Field("b64_json", description="a url lasts as long as a job is kept")
    output_format: Literal["png", "jpeg", "webp", "gif"] = Field("png", description="png carries its request")
    output_compression: Int | None = Field(None, ge=0, le=100, description="jpeg's or webp's quality (default: 95)")
    background: Literal["auto", "opaque"] = Field("auto", description="images are never transparent")
    moderation: Literal["auto"] = Field("auto", description="the model's own safety checker, if it has one")

    @field_validator("output_format", mode="before")
    @classmethod
    def _jpg(cls, format: Any) -> Any:
        return "jpeg" if format == "jpg" else format

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        lossless = (self.output_format, self.output_compression) == ("png", 100)
        if self.output_compression is not None and self.output_format not in ("jpeg", "webp") and not lossless:
            raise RequestError("applies to jpeg and webp; set output_format, or drop it", "output_compression")
        if self.stream and self.response_format == "url":
            raise RequestError("is url, but a stream carries the images themselves; drop it", "response_format")
        return self


class ImageEdit(ImageGeneration):
    unsupported: ClassVar[Mapping[str, str]] = {
        **ImageGeneration.unsupported,
        **dict.fromkeys(("encrypted_edit_state", "previous_request_id"), _STATELESS),
        "input_fidelity": "the model has no such setting; give strength",
        "markup": "the model reads no markup; give mask",
    }
    rivals: ClassVar[Rivals] = (*Visual.rivals, ("image", "images"), ("mask", "mask_image"))

    image: Annotated[list[Picture], one_or_many] | None = Field(None, description="the images to start from")
    images: Annotated[list[Picture], one_or_many] | None = Field(None, description="the same as image")
    mask: Picture = Field(None, description="transparent, or else white, where the image is to be repainted")
    mask_image: Picture = Field(None, description="the same as mask")
    strength: Float | None = _like("strength")
    store: bool = Field(False, description="only false: an edit keeps no state")

    @model_validator(mode="after")
    def _has_an_image(self) -> Self:
        if self.store:
            raise RequestError(f"is not supported, as {_STATELESS}", "store")
        if not (self.image or self.images):
            raise RequestError("is required; upload an image, or use /v1/images/generations", "image")
        return self


class VideoCreation(Visual):
    input_reference: Picture = Field(None, description="an image to start from")
    seconds: Float | None = Field(None, gt=0, le=3600, description="the length, to the nearest that the model makes")
    num_frames: Int | None = _like("num_frames")
    fps: Float | None = _like("fps")
    strength: Float | None = _like("strength")
    boundary_ratio: Float | None = _like("boundary_ratio")


class AudioGeneration(Streamable, Sampling):
    input: str = Field(description="what to make")
    audio_length: Float | None = _like("audio_length")
    response_format: Literal["wav", "flac", "mp3", "opus", "aac", "pcm"] = Field("wav", description="pcm is 16-bit")
