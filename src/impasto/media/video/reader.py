"""`read_video`, which opens any kind of video and gathers its frames."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps

from impasto.errors import RequestError
from impasto.media.container import file_error, open_container, open_file
from impasto.media.image import is_opaque, over_white
from impasto.media.opening import MAX_IMAGE_BYTES, is_image
from impasto.media.video.images import read_animation, read_folder
from impasto.media.video.limits import Limits
from impasto.media.video.timing import Frame, Timeline, Warn, resampled
from impasto.media.video.track import read_track
from impasto.request import MAX_SIDE

MAX_FRAMES = 10_000
MAX_DECODED_BYTES = 4 * 2**30

_Size = tuple[int, int]


@dataclass(frozen=True)
class InputVideo:
    """A decoded input video."""

    frames: list[Image.Image]  # all of one size, in RGB, or in L for a mask
    fps: float | None  # None for a folder of frames or a still image, unless the caller gave one
    size: _Size  # the width and height that a player shows, even if the frames were scaled down
    has_more: bool  # the video goes on after `num_frames`
    warnings: list[str]


def read_video(
    source: object,
    field: str = "video_path",
    *,
    fps: float | None = None,
    num_frames: int | None = None,
    min_size: _Size | None = None,
    mask: bool = False,
    max_frames: int = MAX_FRAMES,
    max_bytes: int = MAX_DECODED_BYTES,
    max_pixels: int = MAX_SIDE**2,
) -> InputVideo:
    """Decode a path or bytes, at `fps` or else the video's own rate, and stop after `num_frames`.

    If the frames would take more than `max_bytes`, they are halved in size until they fit or just cover `min_size`.
    """
    warnings: list[str] = []

    def warn(message: str) -> None:
        if (warning := f"{field}: {message}") not in warnings:
            warnings.append(warning)

    limits = Limits(field, max_frames, max_bytes, max_pixels)
    with _open(source, limits, warn) as timeline:
        fps = fps or timeline.fps
        shown = resampled(timeline.frames, timeline.fps, fps, warn) if timeline.fps and fps else timeline.frames
        frames, size = _gather(itertools.islice(shown, num_frames), min_size, mask, limits, warn)
        has_more = next(shown, None) is not None
    return InputVideo(_as_masks(frames) if mask else frames, fps, size, has_more, warnings)


@contextmanager
def _open(source: object, limits: Limits, warn: Warn) -> Iterator[Timeline]:
    if isinstance(source, str | os.PathLike) and os.path.isdir(folder := os.path.expanduser(source)):
        yield read_folder(Path(folder), limits)
        return
    with open_file(source, limits.field) as file:
        if not is_image(head := file.read(16)):
            with open_container(file, limits.field, "video") as container:
                yield read_track(container, file, limits, warn)
        elif file.seek(0, os.SEEK_END) > MAX_IMAGE_BYTES:
            raise file_error(file, f"is over the limit of {MAX_IMAGE_BYTES >> 20} MB; give an MP4", limits.field)
        else:
            file.seek(len(head))
            yield read_animation(head + file.read(), str(getattr(file, "name", "the file")), limits, warn)


def _gather(
    shown: Iterable[Frame], min_size: _Size | None, mask: bool, limits: Limits, warn: Warn
) -> tuple[list[Image.Image], _Size]:
    """Render the frames at one size, and return them with the size of the first before any scaling."""
    frames: list[Image.Image] = []
    last, own_size, size = None, (0, 0), (0, 0)
    for frame in shown:
        if frame is not last:
            last, image = frame, frame.render()
            image = image.convert("LA") if mask else over_white(image)
        if not frames:
            own_size = size = image.size
        if image.size != own_size:
            warn(f"its size changes, so later frames were fitted into {own_size[0]}x{own_size[1]}")
        if min_size and (smaller := _fitting(len(frames) + 1, size, _covering(own_size, min_size), limits)) != size:
            size = smaller
            for index, earlier in enumerate(frames):
                frames[index] = earlier.resize(size, Image.Resampling.LANCZOS)
        limits.check_kept(len(frames) + 1, size)
        if image.size == own_size:
            frames.append(image.resize(size, Image.Resampling.LANCZOS))  # a copy, if the size is the same
        else:
            frames.append(ImageOps.pad(image, size, Image.Resampling.LANCZOS, "black"))
    if not frames:
        raise RequestError("has no frame that can be decoded; check the file", limits.field)
    limits.spend(len(frames), size)
    return frames, own_size


def _fitting(count: int, size: _Size, least: _Size, limits: Limits) -> _Size:
    """Halve a size until the frames fit. `least` alone would not do, as it changes once a record sets the size."""
    while size != least and not limits.fit(count, size):
        size = max(least[0], size[0] // 2), max(least[1], size[1] // 2)
    return size


def _covering(size: _Size, min_size: _Size) -> _Size:
    scale = min(1, max(min_size[0] / size[0], min_size[1] / size[1]))
    return math.ceil(size[0] * scale - 1e-6), math.ceil(size[1] * scale - 1e-6)


def _as_masks(frames: list[Image.Image]) -> list[Image.Image]:
    """Apply the rule of `read_mask` to the whole clip, so that an opaque frame among transparent ones is all kept."""
    if all(map(is_opaque, frames)):
        return [frame.getchannel("L") for frame in frames]
    return [ImageOps.invert(frame.getchannel("A")) for frame in frames]
