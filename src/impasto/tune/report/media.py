"""Encodes an example's two outputs, and their difference, as data URLs."""

import base64
import io
import math
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.media.write import Audio, encode_audio, write_mp4_frames
from impasto.tune.results import Example
from impasto.utils.psnr import psnr

GAIN = 8  # of every difference, so that examples can be compared with each other
_DEFAULT_FPS = 16
_MIN_VIDEO_SIDE = 256
_VIDEO_BITS = 48_000_000  # roughly the most that one video takes
_MACROBLOCK = 16
_MARGIN = 8  # rows above and below each view of a video, so that no colour bleeds from the next
_WAVEFORM_POINTS = 400

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Stills:
    """An image of each run, without loss. For a video it is the frame that differs most."""

    reference: str
    output: str
    width: int
    height: int
    frame: int


@dataclass(frozen=True)
class Clip:
    """One video that has the full run, the plan and their difference one above another, so they cannot drift apart."""

    url: str
    width: int  # of each of the three
    height: int
    tops: list[int]  # the first row of each
    frames: int
    fps: float


@dataclass(frozen=True)
class Sound:
    """Audio as 16-bit FLAC, with the SVG points of its waveform."""

    url: str
    waveform: str


@dataclass(frozen=True)
class Comparison:
    """The media of one example."""

    stills: Stills | None
    clip: Clip | None
    sounds: list[Sound]  # of the full run, the plan and their difference

    @property
    def size(self) -> int:
        stills = [self.stills.reference, self.stills.output] if self.stills else []
        return sum(map(len, [*stills, self.clip.url if self.clip else "", *(sound.url for sound in self.sounds)]))


def compare(example: Example) -> Comparison:
    reference, output = example.reference(), example.output()
    stills, clip, sounds = None, None, []
    if "pixels" in reference:
        full, planned = (np.asarray(tracks["pixels"], np.uint8) for tracks in (reference, output))
        frame = min(range(len(full)), key=lambda index: psnr(planned[index][None], full[index][None]))
        stills = Stills(_image(full[frame]), _image(planned[frame]), full.shape[2], full.shape[1], frame)
        if len(full) > 1:
            clip = _clip(full, planned, example.fps or _DEFAULT_FPS)
    if "samples" in reference:
        assert example.sample_rate
        first, second = (np.asarray(tracks["samples"], np.float32) for tracks in (reference, output))
        peak = max(float(np.abs(first).max()), float(np.abs(second).max()), 1e-9)
        sounds = [_sound(each, example.sample_rate, peak) for each in (first, second, (second - first) * GAIN)]
    return Comparison(stills, clip, sounds)


def _image(pixels: Pixels) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "WEBP", lossless=True, method=1, quality=30)  # the last two set the effort
    return _data_url("image/webp", file.getvalue())


def _clip(reference: Pixels, output: Pixels, fps: float) -> Clip:
    count, height, width = reference.shape[:3]
    # An even enlargement gives each pixel of a small video its own colour in 4:2:0.
    scale = 2 * math.ceil(_MIN_VIDEO_SIDE / 2 / max(height, width)) if max(height, width) <= _MIN_VIDEO_SIDE else 1
    height, width = height * scale, width * scale
    # Whole macroblocks, so that they fall on the same pixels of both runs.
    stride = math.ceil((height + 2 * _MARGIN) / _MACROBLOCK) * _MACROBLOCK
    padding = (0, 0), (_MARGIN, stride - height - _MARGIN), (0, 0), (0, 0)

    def stacked(first: Pixels, second: Pixels) -> Pixels:
        # Taken before encoding, so that the codec's own errors are not amplified.
        difference = (np.abs(first.astype(np.int16) - second) * GAIN).clip(max=255).astype(np.uint8)
        panels = np.stack([first, second, difference])
        if scale > 1:
            panels = panels.repeat(scale, 1).repeat(scale, 2)
        return np.pad(panels, padding, mode="edge").reshape(-1, width, 3)

    rate = str(round(_VIDEO_BITS / (count / fps + 1)))  # the encoder's buffer adds a second
    limits = {"crf": "14", "preset": "veryfast", "maxrate": rate, "bufsize": rate}
    with TemporaryDirectory() as folder:
        write_mp4_frames(path := Path(folder, "clip.mp4"), map(stacked, reference, output), fps, None, {}, **limits)
        url = _data_url("video/mp4", path.read_bytes())
    return Clip(url, width, height, [_MARGIN + view * stride for view in range(3)], count, fps)


def _sound(samples: NDArray[np.float32], rate: int, peak: float) -> Sound:
    parts = np.array_split(np.abs(samples).max(0), min(_WAVEFORM_POINTS, samples.shape[1]))
    levels = [min(float(part.max()) / peak, 1) for part in parts]
    top = list(zip(np.linspace(0, 1, len(levels)), levels, strict=True))
    outline = " ".join(f"{x:.4f},{y:.2f}" for x, y in [*top, *((x, -y) for x, y in reversed(top))])
    audio = Audio(samples / max(peak, 1), rate)  # clipping would hide differences
    return Sound(_data_url("audio/flac", encode_audio(audio, "flac")), outline)


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
