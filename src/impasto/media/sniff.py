"""Tells an image, a video, audio and a tensor file apart by their bytes."""

from typing import Literal

from PIL import Image

from impasto.errors import RequestError
from impasto.media.container import open_container, video_stream
from impasto.media.opening import TooManyPiecesError, is_animated, open_image

FileKind = Literal["image", "video", "audio", "tensor"]

IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow hands some others to outside programs
NPY_MAGIC = b"\x93NUMPY"


def kind_of(data: bytes) -> FileKind | None:
    """Return what a file's header says that it is, or None. An animation is a video, and so is one with sound."""
    if data.startswith(NPY_MAGIC) or is_safetensors(data):
        return "tensor"
    try:
        with open_image(data, IMAGE_FORMATS) as image:
            return "video" if is_animated(image) else "image"
    except (Image.DecompressionBombError, TooManyPiecesError):
        return "image"  # whose reader names the limit
    except Exception:  # Pillow's readers raise many types for a damaged file
        return _kind_of_container(data)


def is_safetensors(data: bytes) -> bool:
    """Say whether a file starts with the length of a JSON object, and then that object."""
    return data[8:9] == b"{" and 2 <= int.from_bytes(data[:8], "little") <= len(data) - 8


def _kind_of_container(data: bytes) -> FileKind | None:
    try:
        with open_container(data, "file", "media") as container:
            return "video" if video_stream(container) else "audio" if container.streams.audio else None
    except RequestError:
        return None
