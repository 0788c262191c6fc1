"""Extracting media from a pipeline's output. Layout and range follow from the output's type, never from its values."""

import functools
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from impasto.errors import GenerationError
from impasto.media.color import srgb_encoded
from impasto.models.families import FloatRange, family_of
from impasto.models.sampling.signature import AUDIO_FIELDS, IMAGE_FIELDS, VIDEO_FIELDS

# Where pipelines keep the rate of the audio that they return, the last stage first.
_SAMPLE_RATES = (
    "vocoder.config.output_sampling_rate",
    "vocoder.config.sampling_rate",
    "sound_tokenizer.config.sampling_rate",
    "audio_sample_rate",
    "sample_rate",
    "vae.config.sampling_rate",
    "vae.config.sample_rate",
    "unet.config.sample_rate",
)
_Frame = Image.Image | NDArray[np.generic] | torch.Tensor


class NotFiniteError(GenerationError):
    """The output holds NaN or infinity."""


@dataclass
class Media:
    """A run's outputs, as lists with one entry for each output. `frames` holds videos as (frames, height, width, 3)."""

    images: list[Image.Image] = field(default_factory=list)
    frames: list[NDArray[np.uint8]] = field(default_factory=list)
    audio: list[NDArray[np.float32]] = field(default_factory=list)
    latents: list[torch.Tensor] = field(default_factory=list)
    audio_latents: list[torch.Tensor] = field(default_factory=list)
    floats: list[dict[str, NDArray[np.float32]]] = field(default_factory=list)  # by the pipeline's output field
    sample_rate: int | None = None
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return max(len(self.images), len(self.frames), len(self.audio), len(self.latents), len(self.audio_latents))


def read_output(output: object, pipeline: object) -> Media:
    """Convert what `pipeline` returned for output_type="np"."""
    fields, floats = _fields(output), family_of(type(pipeline).__name__, {}).floats
    entries = functools.partial(_entries, fields)
    images, clips, tracks = entries(IMAGE_FIELDS), entries(VIDEO_FIELDS), entries(AUDIO_FIELDS)
    if getattr(images, "ndim", 4) == 5:  # views from around a 3D object
        clips = images
    if len(clips) and (isinstance(clips[0], Image.Image) or getattr(clips[0], "ndim", 4) == 3):  # no batch axis
        clips, tracks = [clips], [tracks] if getattr(tracks, "ndim", 3) < 3 else tracks
    media = Media(frames=[_clip(clip, floats) for clip in clips])
    if not media.frames:
        media.images = [_image(image, floats) for image in images]
    media.audio = [np.atleast_2d(_floats(track)) for track in tracks]
    if not media:
        found = ", ".join(fields) or type(output).__name__
        raise GenerationError(f"{type(pipeline).__name__} returns no image, video or audio ({found}); use another")
    if media.audio:
        media.sample_rate = int(fields.get("sampling_rate") or _sample_rate(pipeline))
    if floats:
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        media.floats = [{name: _floats(array[i]) for name, array in arrays.items()} for i in range(len(media))]
    if floats == "linear HDR" and (peak := max(clip.max() for clip in clips)) > 1:
        remedy = "save it as .safetensors, or take the result's floats, for its whole range"
        media.warnings.append(f"the video is HDR, up to {peak:.3g} times white, and 8-bit frames clip it; {remedy}")
    if any(entries(("nsfw_content_detected", "nsfw_detected"))):
        media.warnings.append("the model's safety checker blacked out an image")
    return media


def read_latents(output: object) -> Media:
    """Convert what a pipeline returned for output_type="latent". Each entry keeps its batch axis."""
    found = (_entries(_fields(output), names) for names in (VIDEO_FIELDS + IMAGE_FIELDS, AUDIO_FIELDS))
    latents, audio_latents = ([row[None].cpu() for row in batch] for batch in found)
    return Media(latents=latents, audio_latents=audio_latents)


def _fields(output: object) -> Mapping[str, Any]:
    return output if isinstance(output, Mapping) else getattr(output, "__dict__", {})


def _entries(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), [])


def _floats(values: torch.Tensor | ArrayLike) -> NDArray[np.float32]:
    array = values.float().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values, dtype=np.float32)
    if not np.isfinite(array).all():
        raise NotFiniteError
    return array


def _pixels(image: _Frame, floats: FloatRange | None) -> NDArray[np.uint8]:
    if isinstance(image, Image.Image) or image.dtype == np.uint8:
        return np.asarray(image)
    if isinstance(image, torch.Tensor):  # from a pipeline that ignores output_type; torch puts channels first
        image = image.movedim(0, -1)
    values = ((_floats(image) + 1) / 2 if floats == "-1 to 1" else _floats(image)).clip(0, 1)
    shown = srgb_encoded(values) if floats == "linear HDR" else values
    return np.asarray(np.rint(shown * 255), dtype=np.uint8)


def _image(image: _Frame, floats: FloatRange | None) -> Image.Image:
    pixels = _pixels(image, floats)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _clip(frames: Sequence[_Frame], floats: FloatRange | None) -> NDArray[np.uint8]:
    # A frame at a time, to hold no second copy of the clip in floats.
    clip = np.empty((len(frames), *_pixels(frames[0], floats).shape[:2], 3), np.uint8)
    for index, frame in enumerate(frames):
        clip[index] = np.atleast_3d(_pixels(frame, floats))[..., :3]
    return clip


def _sample_rate(pipeline: object) -> int:
    for attribute in _SAMPLE_RATES:
        with suppress(AttributeError):
            if rate := operator.attrgetter(attribute)(pipeline):
                return int(rate)
    raise GenerationError(f"{type(pipeline).__name__} does not state its sample rate; give it a sample_rate attribute")
