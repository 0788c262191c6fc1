"""Tells an image, a video, audio and a tensor file apart by their bytes."""

import io
from contextlib import suppress
from typing import Literal

from impasto.errors import RequestError
from impasto.media.container import open_container, video_stream
from impasto.media.opening import IMAGE_FORMATS, is_animated, is_image, open_image

__all__ = ["IMAGE_FORMATS", "NPY_MAGIC", "FileKind", "is_tensor", "kind_of"]

FileKind = Literal["image", "video", "audio", "tensor"]

NPY_MAGIC = b"\x93NUMPY"


def kind_of(data: bytes) -> FileKind | None:
    """Return what a file's header says that it is, or None. An animation is a video, and so is one with sound."""
    if is_tensor(data):
        return "tensor"
    if is_image(data):
        with suppress(Exception), open_image(data, IMAGE_FORMATS) as image:  # its reader will say what is wrong
            return "video" if is_animated(image) else "image"
        return "image"
    with suppress(RequestError), open_container(io.BytesIO(data), "", "video", codec_whitelist="none") as container:
        return "video" if video_stream(container) else "audio" if container.streams.audio else None
    return None


def is_tensor(head: bytes) -> bool:
    """Say whether a file starts as a .npy or .safetensors file does."""
    return head.startswith(NPY_MAGIC) or _is_safetensors(head)


def _is_safetensors(data: bytes) -> bool:
    """Say whether a file starts with the length of a JSON object, and then that object."""
    return data[8:9] == b"{" and 2 <= int.from_bytes(data[:8], "little") <= 100_000_000  # the format's own limit
