"""What a user asks for. A request is checked and resolved once, and never gains working state."""

import itertools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from impasto.errors import RequestError
from impasto.utils.files import read_text
from impasto.utils.schema import Float, Int, Schema, UserPath, listed

MAX_SIDE = 8192
MAX_PIXELS = 2**32  # over all frames of all outputs of one prompt
MAX_STEPS = 4000
MAX_PROMPT_CHARS = 100_000
MAX_OUTPUTS = 100_000  # over all prompts
MAX_SEED = 2**63 - 1
MAX_PRIORITY = 5
MAX_PREVIEWS = 16

# Options that may be given when loading too, as defaults for requests.
CACHE_FIELDS = ("speedup", "cache_plan", "cache_backend", "cache_config", "cache_dit_config", "accelerators")
LORA_FIELDS = ("lora_path", "lora_scale", "lora_weight_name", "lora_nickname", "lora_target")
SAMPLING_FIELDS = (
    *("negative_prompt", "strength", "height", "width", "num_frames", "fps", "audio_length", "num_inference_steps"),
    *("guidance_scale", "guidance_scale_2", "boundary_ratio", "true_cfg_scale", "guidance_rescale"),
    *("scheduler", "scheduler_config", "flow_shift", "max_sequence_length", "generator_device", "diffusers_kwargs"),
)
DEFAULT_FIELDS = (*SAMPLING_FIELDS, *CACHE_FIELDS, *LORA_FIELDS)


class Request(Schema):
    """A field left at None takes the pipeline's own default."""

    prompt: str | list[str] | None = Field(None, description="one prompt or several")
    prompt_path: UserPath | None = Field(None, description="a text file with a prompt on each line")
    negative_prompt: str | None = Field(None, description="what to steer away from")
    image_path: list[Any] | None = Field(None, min_length=1, max_length=16, description="input images")
    mask_path: Any = Field(None, description="a mask for the input image: white, or transparent, is repainted")
    strength: Float | None = Field(None, ge=0, le=1, description="how far to move from the input image, 0 to 1")
    height: Int | None = Field(None, ge=1, le=MAX_SIDE, description="in pixels")
    width: Int | None = Field(None, ge=1, le=MAX_SIDE, description="in pixels")
    num_frames: Int | None = Field(None, ge=1, le=4096, description="frames of video")
    fps: Float | None = Field(None, ge=0.1, le=240, description="frames a second; 23.976 is fine")
    audio_length: Float | None = Field(None, ge=0.01, le=3600, description="seconds of audio")
    num_inference_steps: Int | None = Field(None, ge=1, le=MAX_STEPS, description="denoising steps")
    guidance_scale: Float | None = Field(None, ge=0, le=1000, description="guidance strength")
    guidance_scale_2: Float | None = Field(None, ge=0, le=1000, description="guidance for a second transformer")
    boundary_ratio: Float | None = Field(None, ge=0, le=1, description="where a second transformer takes over")
    true_cfg_scale: Float | None = Field(None, ge=0, le=1000, description="guidance against the negative prompt")
    guidance_rescale: Float | None = Field(None, ge=0, le=1, description="damps the overexposure of strong guidance")
    scheduler: str | None = Field(
        None, min_length=1, max_length=100, description="a diffusers class, or a ComfyUI sampler such as dpmpp_2m"
    )
    scheduler_config: dict[str, Any] | None = Field(None, description="changes to the scheduler's config")
    flow_shift: Float | None = Field(None, ge=0.001, le=1000, description="the shift of a flow scheduler")
    max_sequence_length: Int | None = Field(None, ge=1, le=16384, description="prompt length in tokens")
    seed: Int | None = Field(None, ge=0, le=MAX_SEED, description="output i uses seed + i (default: random)")
    generator_device: Literal["cpu", "cuda", "mps"] | None = Field(None, description="draws the noise (default: cpu)")
    num_outputs_per_prompt: Int | None = Field(None, ge=1, le=100, description="outputs for each prompt")
    diffusers_kwargs: dict[str, Any] | None = Field(None, description="any other arguments of the pipeline")
    lora_path: list[str] | None = Field(None, max_length=16, description="LoRAs: files, folders or hub ids")
    lora_scale: list[Float] | None = Field(None, description="one for all, or one for each (default: 1)")
    lora_weight_name: list[str] | None = Field(None, description="the file within each folder or hub id")
    lora_nickname: list[str] | None = Field(None, description="names for LoRAs, by which later requests choose them")
    lora_target: list[str] | None = Field(
        None, description="where each LoRA applies: a component such as transformer_2, stage_1, stage_2, or all"
    )
    speedup: Float | None = Field(None, ge=1, le=100, description="call the denoiser this many times less often")
    cache_plan: Any = Field(
        None, description="a file from `impasto tune`; of several plans, the speedup and steps pick one"
    )
    cache_backend: Literal["none", "cache_dit"] | None = Field(None, description="cache_dit is the block cache")
    cache_config: dict[str, Any] | None = Field(None, description="the block cache's settings")
    cache_dit_config: Any = Field(None, description="the block cache's settings, as cache-dit's YAML file")
    accelerators: dict[str, dict[str, Any]] | None = Field(
        None, description="accelerators from --accelerator-path, by name, each with its settings"
    )

    @field_validator("cache_backend", mode="before")
    @classmethod
    def _dash(cls, value: Any) -> Any:
        return "cache_dit" if value == "cache-dit" else value

    @field_validator("prompt", "negative_prompt")
    @classmethod
    def _text(cls, value: str | list[str] | None) -> str | list[str] | None:
        if value == []:
            raise ValueError("is an empty list; give at least one")
        for text in [value] if isinstance(value, str) else value or []:
            if len(text) > MAX_PROMPT_CHARS:
                raise ValueError(f"is over the limit of {MAX_PROMPT_CHARS} characters; shorten it")
            if text != text.encode(errors="replace").decode():
                raise ValueError("holds bytes that are not text; give it as UTF-8")
        return value

    @field_validator("image_path", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return listed(value)

    @field_validator(*LORA_FIELDS, mode="before")
    @classmethod
    def _one_for_each_lora(cls, value: Any) -> Any:
        values = listed(value)
        return values and [os.fspath(item) if isinstance(item, os.PathLike) else item for item in values]

    @field_validator("diffusers_kwargs")
    @classmethod
    def _sane_extras(cls, extras: dict[str, Any] | None) -> dict[str, Any] | None:
        for key, value in (extras or {}).items():
            values = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(v, float) and not math.isfinite(v) for v in values):
                raise ValueError(f"{key} must be finite")
            if len(values) > MAX_STEPS or (key.endswith("_steps") and isinstance(value, int) and value > MAX_STEPS):
                raise ValueError(f"{key} is over the limit of {MAX_STEPS}")
        return extras

    @field_validator("scheduler_config")
    @classmethod
    def _plain_settings(cls, config: dict[str, Any] | None) -> dict[str, Any] | None:
        for key, value in (config or {}).items():
            numbers = [] if isinstance(value, str | None) else listed(value)
            if not all(isinstance(n, int) or (isinstance(n, float) and math.isfinite(n)) for n in numbers):
                raise ValueError(f"{key[:100]} should be text, true, false, null, a finite number or a list of numbers")
        return config

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.prompt is not None and self.prompt_path is not None:
            raise RequestError("cannot be given with prompt; drop one", "prompt_path")
        if self.cache_config is not None and self.cache_dit_config is not None:
            raise RequestError("cannot be given with cache_dit_config, as both set the block cache", "cache_config")
        if self.cache_backend == "none" and (self.cache_config, self.cache_dit_config) != (None, None):
            raise RequestError("is none, so the cache's settings would do nothing; drop one", "cache_backend")
        if self.mask_path is not None and self.image_path is None:
            raise RequestError("needs an image to mask; add image_path", "mask_path")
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
        """A resolved request as one request for each output, each of which makes that output alone."""
        assert self.seed is not None
        prompts = [prompt for prompt in self.prompts for _ in range(self.num_outputs_per_prompt or 1)]
        return [self.but(prompt=p, seed=self.seed + i, num_outputs_per_prompt=1) for i, p in enumerate(prompts)]

    def but(self, **changes: Any) -> Self:
        """A copy with `changes`, which are not validated."""
        return self.model_copy(update=changes)


def read_prompts(path: Path) -> list[str]:
    lines = re.finditer(r"\S.*", read_text(path, "prompt_path"))
    prompts = [line[0].rstrip() for line in itertools.islice(lines, MAX_OUTPUTS + 1)]
    if len(prompts) > MAX_OUTPUTS:
        raise RequestError(f"{path} is over the limit of {MAX_OUTPUTS:,} prompts; split it", "prompt_path")
    if not prompts:
        raise RequestError(f"{path} has no prompts; write one on each line", "prompt_path")
    return prompts


NOT_STORED = "<not stored>"


def storable(value: Any) -> Any:
    """`value` as JSON data. Images and tensors that came from memory leave a mark in their place."""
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
