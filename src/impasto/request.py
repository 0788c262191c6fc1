"""`Request`, which is also the table of request fields.

Each field is one entry: its type, its limits and a `FieldSpec`. The command's flags, the HTTP bodies, the model card,
the decoding of input media and the pipeline's arguments are all derived from that entry.
"""

import itertools
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from impasto.errors import RequestError
from impasto.utils.files import read_text
from impasto.utils.parsing import parse_json
from impasto.utils.schema import Float, Int, Schema, UserPath, allowed_types, listed, path_as_text

MAX_SIDE = 8192
MAX_PIXELS = 2**32  # over all frames of all outputs of one prompt
MAX_STEPS = 4000
MAX_PROMPT_CHARS = 100_000
MAX_OUTPUTS = 100_000  # over all prompts
MAX_SEED = 2**63 - 1
MAX_PRIORITY = 5
MAX_LORAS = 16
MAX_PREVIEWS = 16
MIN_FPS, MAX_FPS = 0.1, 240
NOT_STORED = "<not stored>"
TENSOR_SUFFIXES = (".safetensors", ".npy")
TENSOR_NAMES = re.compile("(latents|embeds|embeddings|attention_mask)$")  # arguments that only a tensor can fill

Route = Literal["image", "edit", "video", "audio"]  # the HTTP routes that generate media; "edit" extends "image"
MediaKind = Literal["image", "mask", "video", "audio"]

VISUAL: tuple[Route, ...] = ("image", "edit", "video")
ALL: tuple[Route, ...] = (*VISUAL, "audio")


@dataclass(frozen=True)
class FieldSpec:
    """How the rest of Impasto treats one field of `Request`."""

    # An "input" belongs to one request. The other groups may also be given when loading, as defaults for requests.
    group: Literal["input", "sampling", "accelerator", "lora"]
    routes: tuple[Route, ...] = ()  # the routes whose bodies take the field
    http_names: tuple[str, ...] = ()  # default: its own name. With no routes, the body field that sets it indirectly
    pipeline_names: tuple[str, ...] = ()  # the pipeline's argument, in order of preference; default: its own name
    engine: bool = False  # applied by the engine, not the pipeline; implied for accelerators and LoRAs
    media: MediaKind | None = None  # the kind of files in the field, which are decoded before the pipeline runs
    plan: Literal["size", "score"] | None = None  # a plan's fidelity holds only if this field is as it was tuned
    warmup: bool = False  # changes the denoiser's shapes or calls, so a compiled model's warm-up needs it
    on_card: bool = True  # listed in the model card, if both a route and the pipeline take the field
    allow_empty: bool = False  # the flag may be given with no values

    def field(self, description: str, **limits: Any) -> Any:
        """Return an optional pydantic field that carries this spec. `limits` are pydantic's, such as `ge`."""
        info: FieldInfo = Field(None, description=description, **limits)
        info.metadata.append(self)
        return info


_AUDIO_LENGTHS = ("audio_end_in_s", "audio_length_in_s", "audio_duration", "audio_duration_s", "duration")
_OUTPUT_COUNTS = ("num_images_per_prompt", "num_videos_per_prompt", "num_waveforms_per_prompt")
_VIDEOS = ("video", "control_video", "conditioning_frames", "controls", "pose_video", "driving_video")
_SOUNDS = ("audio", "src_audio", "initial_audio_waveforms", "reference_audio")
CONDITION_NAMES = ("reference_conditions", "conditions", "references")  # arguments that take condition objects
_MEDIA_NAMES: dict[MediaKind, str] = {
    "mask": "mask$|^mask_image$",
    "image": "(images?|references|image_reference|depth_map|^hint)$",
    "video": "^(?!num_|max_).*(videos?|frames)$|^controls$",
    "audio": "(audio|waveforms)$",
}
_Scales = Annotated[list[Float], Field(min_length=1, max_length=16)]
_ByBlock = Float | dict[Annotated[str, Field(pattern=r"^block_\d+$")], Float | _Scales]


class BlockScales(TypedDict, total=False):
    """An IP-Adapter's weights in the parts of a UNet, in the form of diffusers' `set_ip_adapter_scale`."""

    down: _ByBlock
    mid: Float
    up: _ByBlock


def _scale_form(value: object) -> str:
    """Tell which form a scale was meant to have, so that an error describes that form."""
    is_map = isinstance(value, Mapping) or (isinstance(value, str) and value.startswith("{"))
    return "map" if is_map else "list" if isinstance(value, list | tuple) else "number"


def _from_json(value: object) -> object:
    return parse_json(value, "it", "ip_adapter_scale") if isinstance(value, str) else value  # from a flag or a form


IPScale = Annotated[Float, Tag("number")] | Annotated[BlockScales, BeforeValidator(_from_json), Tag("map")]
_IPScaleList = Annotated[list[Annotated[IPScale, Discriminator(_scale_form)]], Field(min_length=1, max_length=16)]
_IPScales = Annotated[IPScale | Annotated[_IPScaleList, Tag("list")], Discriminator(_scale_form)]
_SIDE = FieldSpec("sampling", VISUAL, plan="size", warmup=True)
_CFG = FieldSpec("sampling", ALL, plan="score", warmup=True)
_SAMPLING_BY_ENGINE = FieldSpec("sampling", ALL, engine=True)
_LORA = FieldSpec("lora", http_names=("lora",))


class Request(Schema):
    """An immutable request for generation. A field left at None takes the model's default."""

    prompt: str | list[str] | None = FieldSpec("input", ALL, ("prompt", "input")).field("one prompt or several")
    prompt_path: UserPath | None = FieldSpec("input", engine=True).field("a text file with a prompt on each line")
    negative_prompt: str | None = FieldSpec("sampling", ALL, warmup=True).field("what to steer away from")
    image_path: list[object] | None = FieldSpec(
        "input",
        ("edit", "video"),
        http_names=("image", "images", "input_reference", "image_reference"),
        pipeline_names=("image", "images", "control_image"),
        media="image",
        warmup=True,
        on_card=False,
    ).field("input images", min_length=1, max_length=16)
    video_path: object = FieldSpec(
        "input",
        ("video",),
        http_names=("video", "video_reference"),
        pipeline_names=(*_VIDEOS, *CONDITION_NAMES),
        media="video",
        warmup=True,
        on_card=False,
    ).field("an input video, or a folder of frames")
    audio_path: object = FieldSpec(
        "input",
        ("video", "audio"),
        http_names=("audio", "audio_reference"),
        pipeline_names=(*_SOUNDS, "references"),
        media="audio",
        warmup=True,
        on_card=False,
    ).field("an input sound, or a video with one")
    mask_path: object = FieldSpec(
        "input",
        ("edit", "video"),
        http_names=("mask", "mask_image"),
        pipeline_names=("mask_image", "mask", "mask_video"),
        media="mask",
        warmup=True,
        on_card=False,
    ).field("a mask for the input image or video: white, or transparent, is repainted")
    control_image_path: list[object] | None = FieldSpec(
        "input",
        VISUAL,
        ("control_image",),
        pipeline_names=("control_image",),
        media="image",
        warmup=True,
        on_card=False,
    ).field("edges, depth or the like: one image for each ControlNet", min_length=1, max_length=16)
    controlnet_conditioning_scale: Float | _Scales | None = FieldSpec(
        "sampling", VISUAL, pipeline_names=("controlnet_conditioning_scale", "adapter_conditioning_scale"), plan="score"
    ).field("the ControlNets' weight: one for all, or one for each")
    ip_adapter_image_path: list[object] | None = FieldSpec(
        "input", VISUAL, ("ip_adapter_image",), ("ip_adapter_image",), media="image", warmup=True, on_card=False
    ).field("an image prompt: one for each IP-Adapter", min_length=1, max_length=16)
    ip_adapter_scale: _IPScales | None = FieldSpec(
        "sampling", VISUAL, engine=True, plan="score", warmup=True, on_card=False
    ).field("the IP-Adapters' weight: one for all, or one for each; a number, or JSON by block (default: 1)")
    strength: Float | None = FieldSpec("sampling", ("edit", "video"), plan="score").field(
        "how far to move from the input image or video, 0 to 1", ge=0, le=1
    )
    height: Int | None = _SIDE.field("in pixels", ge=1, le=MAX_SIDE)
    width: Int | None = _SIDE.field("in pixels", ge=1, le=MAX_SIDE)
    num_frames: Int | None = FieldSpec(
        "sampling", ("video",), pipeline_names=("num_frames", "video_length"), plan="size", warmup=True
    ).field("frames of video", ge=1, le=4096)
    fps: Float | None = FieldSpec("sampling", ("video",), pipeline_names=("frame_rate", "fps")).field(
        "frames a second; 23.976 is fine", ge=MIN_FPS, le=MAX_FPS
    )
    audio_length: Float | None = FieldSpec(
        "sampling", ("audio",), pipeline_names=_AUDIO_LENGTHS, plan="size", warmup=True
    ).field("seconds of audio", ge=0.01, le=3600)
    num_inference_steps: Int | None = FieldSpec("sampling", ALL).field("denoising steps", ge=1, le=MAX_STEPS)
    guidance_scale: Float | None = _CFG.field("the CFG scale, or a distilled model's guidance input", ge=0, le=1000)
    guidance_scale_2: Float | None = FieldSpec("sampling", VISUAL, plan="score").field(
        "guidance for a second transformer", ge=0, le=1000
    )
    boundary_ratio: Float | None = FieldSpec("sampling", ("video",), plan="score", on_card=False).field(
        "where a second transformer takes over", ge=0, le=1
    )
    true_cfg_scale: Float | None = _CFG.field("the CFG scale, where guidance_scale is a model input", ge=0, le=1000)
    guidance_rescale: Float | None = FieldSpec("sampling", ALL, plan="score").field(
        "damps the overexposure of strong guidance", ge=0, le=1
    )
    scheduler: str | None = _SAMPLING_BY_ENGINE.field(
        "a diffusers class, or a ComfyUI sampler such as dpmpp_2m", min_length=1, max_length=100
    )
    scheduler_config: dict[str, Any] | None = _SAMPLING_BY_ENGINE.field("changes to the scheduler's config")
    flow_shift: Float | None = FieldSpec("sampling", ALL, pipeline_names=("flow_shift", "shift"), on_card=False).field(
        "the shift of a flow scheduler", ge=0.001, le=1000
    )
    max_sequence_length: Int | None = FieldSpec("sampling", ALL, warmup=True).field(
        "prompt length in tokens", ge=1, le=16384
    )
    use_tiny_decoder: bool | None = FieldSpec("sampling", VISUAL, engine=True, warmup=True).field(
        "decode with the model's --tiny-decoder: faster, and less detailed"
    )
    seed: Int | None = FieldSpec("input", ALL, engine=True).field(
        "output i uses seed + i (default: random)", ge=0, le=MAX_SEED
    )
    generator_device: Literal["cpu", "cuda", "mps"] | None = _SAMPLING_BY_ENGINE.field("draws the noise (default: cpu)")
    num_outputs_per_prompt: Int | None = FieldSpec(
        "input", VISUAL, ("n", "num_outputs_per_prompt"), pipeline_names=_OUTPUT_COUNTS, on_card=False
    ).field("outputs for each prompt", ge=1, le=100)
    diffusers_kwargs: dict[str, Any] | None = FieldSpec("sampling", ALL, engine=True, plan="score").field(
        "any other arguments of the pipeline"
    )
    lora_path: list[str] | None = replace(_LORA, plan="score", allow_empty=True).field(
        "LoRAs: files, folders, hub ids or OWNER/REPOSITORY/FILE", max_length=MAX_LORAS
    )
    lora_scale: list[Float] | None = replace(_LORA, plan="score").field("one for all, or one for each (default: 1)")
    lora_weight_name: list[str] | None = _LORA.field("the file within each folder or hub id")
    lora_nickname: list[str] | None = _LORA.field("names for LoRAs, by which later requests choose them")
    lora_target: list[str] | None = replace(_LORA, plan="score").field(
        "where each LoRA applies: a component such as transformer_2, stage_1, stage_2, or all"
    )
    speedup: Float | None = FieldSpec("accelerator", ALL).field(
        "call the denoiser this many times less often", ge=1, le=100
    )
    cache_plan: Any = FieldSpec("accelerator", http_names=("quality",)).field(
        "a file from `impasto tune`; of several plans, the speedup and steps pick one"
    )
    cache_backend: Literal["none", "cache_dit"] | None = FieldSpec("accelerator", (), ("cache_dit_params",)).field(
        "cache_dit is the block cache"
    )
    cache_config: dict[str, Any] | None = FieldSpec("accelerator", ALL, ("cache_dit_params",)).field(
        "the block cache's settings"
    )
    cache_dit_config: Any = FieldSpec("accelerator").field("the block cache's settings, as cache-dit's YAML file")
    accelerators: dict[str, dict[str, Any]] | None = FieldSpec("accelerator", ALL).field(
        "cfg_truncation, sol_attn or accelerators from --accelerator-path, by name, each with its settings"
    )

    @field_validator("*", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: object, info: ValidationInfo) -> object:
        """Let a field that holds a list take a single value too. A LoRA's path may be a Path."""
        if value is None or info.field_name not in LIST_FIELDS:
            return value
        return [path_as_text(item) if info.field_name in LORA_FIELDS else item for item in listed(value)]

    @field_validator("cache_backend", mode="before")
    @classmethod
    def _accept_dash(cls, value: object) -> object:
        return "cache_dit" if value == "cache-dit" else value

    @field_validator("prompt", "negative_prompt")
    @classmethod
    def _check_text(cls, value: str | list[str] | None) -> str | list[str] | None:
        if value == []:
            raise ValueError("is an empty list; give at least one")
        for text in [value] if isinstance(value, str) else value or []:
            if len(text) > MAX_PROMPT_CHARS:
                raise ValueError(f"is over the limit of {MAX_PROMPT_CHARS} characters; shorten it")
            if text != text.encode(errors="replace").decode():
                raise ValueError("holds bytes that are not text; give it as UTF-8")
        return value

    @field_validator("diffusers_kwargs")
    @classmethod
    def _check_extras(cls, extras: dict[str, object] | None) -> dict[str, object] | None:
        for key, value in (extras or {}).items():
            values = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(v, float) and not math.isfinite(v) for v in values):
                raise ValueError(f"{key} must be finite")
            if len(values) > MAX_STEPS or (key.endswith("_steps") and isinstance(value, int) and value > MAX_STEPS):
                raise ValueError(f"{key} is over the limit of {MAX_STEPS}")
        return extras

    @field_validator("scheduler_config")
    @classmethod
    def _check_scheduler_config(cls, config: dict[str, object] | None) -> dict[str, object] | None:
        for key, value in (config or {}).items():
            numbers = [] if isinstance(value, str | None) else listed(value)
            if not all(isinstance(n, int) or (isinstance(n, float) and math.isfinite(n)) for n in numbers):
                raise ValueError(f"{key[:100]} should be text, true, false, null, a finite number or a list of numbers")
        return config

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.prompt is not None and self.prompt_path is not None:
            raise RequestError("cannot be given with prompt; drop one", "prompt_path")
        if self.cache_config is not None and self.cache_dit_config is not None:
            raise RequestError("cannot be given with cache_dit_config, as both set the block cache", "cache_config")
        if self.cache_backend == "none" and (self.cache_config, self.cache_dit_config) != (None, None):
            raise RequestError("is none, so the cache's settings would do nothing; drop one", "cache_backend")
        if self.mask_path is not None and not self.diffusers_kwargs and len(self.given().keys() & MEDIA_FIELDS) == 1:
            raise RequestError("needs an image or a video to mask; add image_path or video_path", "mask_path")
        if (outputs := len(self.prompts) * (self.num_outputs_per_prompt or 1)) > MAX_OUTPUTS:
            raise RequestError(f"comes to {outputs:,} outputs, over the limit of {MAX_OUTPUTS:,}; give fewer", "prompt")
        sizes = ("height", "width", "num_frames", "num_outputs_per_prompt")
        if (pixels := math.prod(getattr(self, name) or 1 for name in sizes)) > MAX_PIXELS:
            raise RequestError(f"{' x '.join(sizes)} is {pixels:,} pixels, over the limit of {MAX_PIXELS:,}; lower one")
        return self

    @property
    def prompts(self) -> list[str | None]:
        return [*self.prompt] if isinstance(self.prompt, list) else [self.prompt]

    def outputs(self) -> list[Self]:
        """Split a resolved request into one request per output, each of which reproduces that output alone."""
        assert self.seed is not None
        prompts = [prompt for prompt in self.prompts for _ in range(self.num_outputs_per_prompt or 1)]
        return [self.but(prompt=p, seed=self.seed + i, num_outputs_per_prompt=1) for i, p in enumerate(prompts)]

    def but(self, **changes: object) -> Self:
        """Return a copy with `changes`, which are not validated."""
        return self.model_copy(update=changes)


def _spec_of(name: str, info: FieldInfo) -> FieldSpec:
    """Return a field's spec with its defaults filled in."""
    (spec,) = (item for item in info.metadata if isinstance(item, FieldSpec))
    engine = spec.engine or spec.group in ("accelerator", "lora")
    return replace(
        spec, http_names=spec.http_names or (name,), pipeline_names=spec.pipeline_names or (name,), engine=engine
    )


FIELDS = {name: _spec_of(name, info) for name, info in Request.model_fields.items()}

SAMPLING_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.group == "sampling")
ACCELERATOR_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.group == "accelerator")
LORA_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.group == "lora")
DEFAULT_FIELDS = (*SAMPLING_FIELDS, *ACCELERATOR_FIELDS, *LORA_FIELDS)  # may be given when loading
PIPELINE_FIELDS = tuple(name for name, spec in FIELDS.items() if not spec.engine)
MEDIA_FIELDS = {name: spec.media for name, spec in FIELDS.items() if spec.media}
LIST_FIELDS = {name for name, info in Request.model_fields.items() if allowed_types(info.annotation)[0] is list}
# A plan stores these fields. A request with other values can still use the plan, but its score no longer holds.
SIZE_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.plan == "size")
PLAN_FIELDS = (*SIZE_FIELDS, *(name for name, spec in FIELDS.items() if spec.plan == "score"))


def warmup_for(given: Mapping[str, Any], *, is_only_request: bool) -> dict[str, object]:
    """Return the warm-up request that gives a compiled model the shapes of a request's `given` fields."""
    shapes = {field: value for field, value in given.items() if FIELDS[field].warmup}
    extras = given.get("diffusers_kwargs", {})
    if media := {name: value for name, value in extras.items() if argument_media(name) or name in CONDITION_NAMES}:
        shapes["diffusers_kwargs"] = media
    if not is_only_request:
        return shapes
    # The speed mode merges a lone LoRA at the warm-up's scale.
    loras = {field: value for field, value in given.items() if field in LORA_FIELDS}
    return shapes | loras | {"speedup": 1}  # never empty, as an empty one also prepares for requests of other sizes


def argument_media(name: str) -> MediaKind | None:
    """Return the kind of media that a key of `diffusers_kwargs` holds, going by its name, such as `last_image`."""
    return next((kind for kind, pattern in _MEDIA_NAMES.items() if re.search(pattern, name)), None)


def map_files(name: str, value: Any, change: Callable[[Any], object]) -> Any:
    """Return the value of a key of `diffusers_kwargs` with each path in it changed, at any depth.

    It goes by names, for callers that have no pipeline to ask.
    """
    if isinstance(value, list | tuple):
        return [map_files(name, item, change) for item in value]
    if isinstance(value, Mapping):  # a condition's fields, or else videos by any names
        is_videos = argument_media(name) == "video"
        return {key: map_files(name if is_videos else str(key), item, change) for key, item in value.items()}
    is_media = argument_media(name) or name in CONDITION_NAMES
    is_path = isinstance(value, str | os.PathLike) and (is_media or os.fspath(value).lower().endswith(TENSOR_SUFFIXES))
    return change(value) if is_path else value


def read_prompts(path: Path) -> list[str]:
    """Return the lines of a prompt file that are not blank."""
    lines = re.finditer(r"\S.*", read_text(path, "prompt_path"))
    prompts = [line[0].rstrip() for line in itertools.islice(lines, MAX_OUTPUTS + 1)]
    if len(prompts) > MAX_OUTPUTS:
        raise RequestError(f"{path} is over the limit of {MAX_OUTPUTS:,} prompts; split it", "prompt_path")
    if not prompts:
        raise RequestError(f"{path} has no prompts; write one on each line", "prompt_path")
    return prompts


def storable(value: object) -> Any:
    """Return `value` as JSON data, with NOT_STORED in place of in-memory objects such as images and tensors."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Schema):
        return storable(value.given())
    if isinstance(value, Mapping):
        return {str(key): storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    return NOT_STORED
