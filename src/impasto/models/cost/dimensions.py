"""The dimensions of a request: the sizes that its cost follows, whether it states them or its inputs imply them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from PIL import Image

from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.signature import Signature
from impasto.models.sampling.sizes import size_of
from impasto.models.sampling.sizing import Size, default_size, sizing_of, upscale_factor

# Arguments of pipelines that denoise a long video or a panorama piece by piece, so that no call grows with it.
_IN_PIECES = re.compile(r"per_chunk|window_size|segment_frame|base_num_frames|tile_size|view_batch_size")
_USUAL_AREA = 1024**2  # of a model that states none
_RESOLUTION = re.compile(r"(^|_)resolution$")


@dataclass(frozen=True)
class Dimensions:
    """The size of each of a request's outputs. What it does not have, or what cannot be known, is 0."""

    width: int = 0
    height: int = 0
    frames: int = 1
    seconds: float = 0  # of audio
    outputs: int = 1
    reference_pixels: int = 0  # of the input images that the denoiser attends to beside the output
    size_field: str = "width"  # the request field that has set the width and the height
    upscale: int = 1  # how many times longer the sides are than those that the user gives

    @property
    def area(self) -> int:
        return self.width * self.height

    def within(self, other: Self) -> Self:
        """Return these dimensions, cut to the other's area and frames."""
        smaller = min(self, other, key=lambda each: each.area) if other.area else self
        return replace(self, width=smaller.width, height=smaller.height, frames=min(self.frames, other.frames))


def usual_dimensions(
    signature: Signature, checkpoint: Checkpoint, size: Size | None = None, frames: int = 1
) -> Dimensions:
    """Return the dimensions of a request that states none. `size` and `frames` are what such requests got."""

    def default(field: str) -> float | None:
        found = checkpoint.defaults.get(field) or signature.defaults.get(signature.parameter(field) or "")
        return found if isinstance(found, int | float) and found > 0 else None

    if signature.kind == "sound":
        return Dimensions(seconds=default("audio_length") or 0)
    width, height = default_size(signature, checkpoint) or size or (0, 0)
    frames = int(default("num_frames") or frames)
    return Dimensions(int(default("width") or width), int(default("height") or height), frames)


def dimensions_of(
    call: ResolvedRequest, checkpoint: Checkpoint, usual: Dimensions, latent_side: int | None
) -> Dimensions:
    """Return a request's dimensions. `latent_side` is the pixels along one side of a latent."""
    request = call.request
    outputs = len(request.prompts) * (request.num_outputs_per_prompt or 1)
    if call.signature.kind == "sound":
        return Dimensions(seconds=request.audio_length or usual.seconds, outputs=outputs)
    factor = upscale_factor(call.signature, checkpoint)
    (width, height), field = _size(call, usual, latent_side, is_upscaler=factor > 1)
    upscale = 1 if field == "diffusers_kwargs" else factor
    frames = request.num_frames or call.input_frames or usual.frames
    largest = usual.area or _USUAL_AREA  # pipelines scale their references down to about that
    references = sum(min(image.width * image.height, largest) for image in _references(call))
    return Dimensions(width * upscale, height * upscale, frames, 0, outputs, references, field, upscale)


def works_in_pieces(signature: Signature) -> bool:
    return any(map(_IN_PIECES.search, signature.defaults))


def has_references(signature: Signature) -> bool:
    """Return whether the denoiser attends to the input images beside the output."""
    return signature.kind == "picture" and sizing_of(signature).is_edit and not sizing_of(signature).stretches


def _size(call: ResolvedRequest, usual: Dimensions, latent_side: int | None, is_upscaler: bool) -> tuple[Size, str]:
    """Return the size that the pipeline works at, and the field that sets it."""
    request, signature = call.request, call.signature
    arguments = signature.defaults | call.arguments
    if latent_side and isinstance(latents := arguments.get("latents"), torch.Tensor) and latents.ndim > 3:
        return (latents.shape[-1] * latent_side, latents.shape[-2] * latent_side), "diffusers_kwargs"
    if arguments.get("use_resolution_binning") is True:  # it works at about its own size, and resizes the output
        return (usual.width, usual.height), "width"
    width, height = request.width or usual.width or request.height, request.height or usual.height or request.width
    if (request.width or request.height) and width and height:
        area = arguments.get("max_area")
        if isinstance(area, int) and area > 0 and area != width * height:
            scale, is_given = math.sqrt(area / width / height), "max_area" in (request.diffusers_kwargs or ())
            return (round(width * scale), round(height * scale)), "diffusers_kwargs" if is_given else "width"
        return (width, height), "width" if width >= height else "height"
    resolutions = [value for name, value in arguments.items() if _RESOLUTION.search(name)]
    if side := next((value for value in resolutions if type(value) is int and value > 0), None):
        return (side, side), "diffusers_kwargs"
    sizing, has_size = sizing_of(signature), bool(signature.parameter("height"))
    follows_image = is_upscaler or sizing.needs_resizing or (sizing.stretches and not has_size)
    follows = {"video_path": sizing.needs_resizing or not has_size, "image_path": follows_image}
    for field, is_followed in follows.items():
        is_followed = all(value == 0 for value in resolutions) if resolutions else is_followed  # 0 is "the input's"
        if is_followed and (shape := size_of(call.arguments.get(signature.parameter(field) or ""))):
            return shape, field
    return (usual.width, usual.height), "width"


def _references(call: ResolvedRequest) -> Iterator[Image.Image]:
    if has_references(call.signature):
        yield from _images(call.arguments.get(call.signature.parameter("image_path") or ""))


def _images(value: object) -> Iterator[Image.Image]:
    if isinstance(value, Image.Image):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _images(item)
