"""Reads a video that is made of images: an animated GIF, WebP, PNG or AVIF, a still image, or a folder of frames."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from impasto.errors import RequestError
from impasto.media.image import as_shown, decoding
from impasto.media.opening import IMAGE_SUFFIXES, MAX_IMAGE_BYTES, is_animated
from impasto.media.video.limits import Limits
from impasto.media.video.timing import Frame, Timeline, Warn, frame_rate
from impasto.utils.files import read_bytes, reason

_FRAMES_AHEAD = 100  # decoded once more, to find the frame rate
_SHORTEST_DELAY, _USUAL_DELAY = 10, 100  # milliseconds; browsers show a frame with no longer a delay for the usual one


def read_animation(data: bytes, name: str, limits: Limits, warn: Warn) -> Timeline:
    with decoding(data, name, limits.field) as image:
        limits.check_size(*image.size)
        if not is_animated(image):
            return Timeline(iter([Frame(0, 0, as_shown(image).copy)]), None)
        delays = list(itertools.islice(_delays(image, limits), _FRAMES_AHEAD))
        tick = 0.01 if image.format == "GIF" else 0.001
    return Timeline(_frames(data, name, limits, warn), frame_rate([0, *itertools.accumulate(delays)], tick))


def _frames(data: bytes, name: str, limits: Limits, warn: Warn) -> Iterator[Frame]:
    start = 0.0
    with decoding(data, name, limits.field) as image:
        for delay in _delays(image, limits):
            yield Frame(start, delay, as_shown(image).copy)
            start += delay
        if image.format == "GIF" and not data.rstrip(b"\0\r\n").endswith(b";"):
            warn("the file is cut short, so the end of the video may be missing; copy it again")


def _delays(image: Image.Image, limits: Limits) -> Iterator[float]:
    """Load each frame in turn, and yield the seconds for which it is shown."""
    first = 1 if image.info.get("default_image") else 0  # a PNG may start with a still that is not a frame
    for index in range(first, getattr(image, "n_frames", 1)):
        image.seek(index)
        limits.count_decoded(*image.size)
        image.load()
        delay = image.info.get("duration", 0)
        yield (delay if delay > _SHORTEST_DELAY else _USUAL_DELAY) / 1000


def read_folder(folder: Path, limits: Limits) -> Timeline:
    """Read a folder's images in natural order, with 2.png before 10.png. Hidden and other files are left out."""
    try:
        files = [file for file in folder.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES and file.name[0] != "."]
    except OSError as error:
        raise RequestError(f"cannot read {folder} ({reason(error)}); check the path", limits.field) from error
    if not files:
        raise RequestError(f"{folder} holds no images; give a video, or a folder of numbered frames", limits.field)
    files.sort(key=_natural_order)
    sizes: list[tuple[int, int]] = []

    def render(file: Path) -> Image.Image:
        with decoding(read_bytes(file, limits.field, MAX_IMAGE_BYTES), str(file), limits.field) as image:
            limits.count_decoded(*image.size)
            shown = as_shown(image)
        sizes.append(shown.size)
        if shown.size != sizes[0]:
            found = f"is {shown.width}x{shown.height}, and {files[0].name} is {sizes[0][0]}x{sizes[0][1]}"
            raise RequestError(f"{file} {found}; give frames of one size", limits.field)
        return shown

    return Timeline((Frame(0, 0, functools.partial(render, file)) for file in files), None)


def _natural_order(file: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", file.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
