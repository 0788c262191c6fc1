"""Opens a video or audio file with FFmpeg, which is allowed to read nothing else."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, Literal

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video import VideoStream

from impasto.errors import RequestError
from impasto.utils.files import reason

_NO_LINKS = {"protocol_whitelist": "none"}  # a playlist would have FFmpeg open the files and URLs that it names
_UNREADABLE = {
    "video": "is not a video that can be read; give an MP4, MOV, WebM, MKV or GIF file, or a folder of frames",
    "audio": "is not audio that can be read; give a WAV, MP3, FLAC or Ogg file",
    "media": "is not a video or audio that can be read; check the file",
}


@contextmanager
def open_container(source: object, field: str, kind: Literal["video", "audio", "media"]) -> Iterator[InputContainer]:
    """Open a path or bytes. FFmpeg's errors, in the caller's block too, become a RequestError."""
    with open_source(source, field) as file:
        try:
            with av.open(file, "r", container_options=_NO_LINKS, metadata_errors="ignore") as container:
                yield container
        except RequestError:
            raise
        except (av.FFmpegError, ValueError, OSError) as error:
            raise RequestError(subject(source) + _UNREADABLE[kind], field) from error


def open_source(source: object, field: str) -> BinaryIO:
    """Return an open file, so that FFmpeg cannot take a name for a URL."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"should be a path or bytes, not {type(source).__name__}", field)
    try:
        return open(os.path.expanduser(source), "rb")
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {source} ({reason(error)}); check the path", field) from error


def subject(source: object) -> str:
    """Return the start of a message about a file: its path and a space. For bytes, the field's name is enough."""
    return f"{os.fspath(source)} " if isinstance(source, str | os.PathLike) else ""


def video_stream(container: InputContainer) -> VideoStream | None:
    """Return the video track that a player would show. Cover art is not one."""
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    return max(streams, key=lambda each: bool(each.disposition & Disposition.default), default=None)
