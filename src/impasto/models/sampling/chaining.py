"""Lets a `Result` stand for its output among the inputs of the next request."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from impasto.errors import RequestError
from impasto.media.write import Audio
from impasto.request import MAX_FPS, MEDIA_FIELDS, argument_media
from impasto.result import Result

_FLOAT_SAMPLES = 3  # a WAV file's format code


def with_outputs(values: Mapping[str, Any]) -> dict[str, object]:
    """Return request fields with each Result replaced by its output. A video brings its rate, unless `fps` is given."""
    values = dict(values)
    if isinstance(video := values.get("video_path"), Result) and video.fps:
        values.setdefault("fps", video.fps)
    fps = values.get("fps")
    for field, kind in MEDIA_FIELDS.items():
        if field in values:
            values[field] = _replaced(values[field], field, kind, fps)
    if isinstance(extras := values.get("diffusers_kwargs"), Mapping):
        kinds = {key: key if key in ("latents", "audio_latents") else argument_media(str(key)) for key in extras}
        values["diffusers_kwargs"] = {key: _replaced(value, key, kinds[key], fps) for key, value in extras.items()}
    return values


def as_wav(audio: Audio) -> bytes:
    """Return a WAV file with the exact samples, so that they are resampled and mixed as any file's are."""
    samples = np.atleast_2d(audio.samples)
    data, frame_bytes = samples.T.astype("<f4").tobytes(), 4 * len(samples)
    form = struct.pack(
        "<IHHIIHH", 16, _FLOAT_SAMPLES, len(samples), audio.rate, audio.rate * frame_bytes, frame_bytes, 32
    )
    body = b"WAVEfmt " + form + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


def _replaced(value: object, field: str, kind: str | None, fps: object) -> object:
    if isinstance(value, list) and any(isinstance(item, Result) for item in value):
        return [_replaced(item, field, kind, fps) for item in value]
    if not isinstance(value, Result):
        return value
    if len(value.requests) > 1:
        raise RequestError(f"is a result with {len(value.requests)} outputs; give one, such as its images[0]", field)
    if kind in ("image", "mask") and value.images:
        return value.images[0]
    if kind == "video" and value.frames and value.fps:
        return _frames_at(value.frames[0], value.fps, fps if isinstance(fps, int | float) and fps > 0 else value.fps)
    if kind == "audio" and value.audio and value.sample_rate:
        return as_wav(Audio(value.audio[0], value.sample_rate))
    if kind in ("image", "video", "latents") and value.latents:
        return value.latents[0]
    if kind == "audio_latents" and value.audio_latents:
        return value.audio_latents[0]
    hint = '; make it with output_type="latent"' if kind and kind.endswith("latents") else "; give one that has"
    raise RequestError(f"is a result with no {kind or 'output for it'}{hint}", field)


def _frames_at(frames: np.ndarray, own_fps: float, fps: float) -> list[Image.Image]:
    """Return the frames that a player would show at each tick of another rate."""
    images, step = list(map(Image.fromarray, frames)), own_fps / min(fps, MAX_FPS)
    return [images[int(time + 1e-9)] for time in np.arange(0, len(images) - 1e-6, step)]
