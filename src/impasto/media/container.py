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
from impasto.request import MAX_SIDE
from impasto.utils.files import reason

_MAX_PIPED_BYTES = 2**30
_DEMUXERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,mxf,nut,rm,dv,ivf,yuv4mpegpipe,h264,hevc,m4v,mpegvideo,obu,"
    "wav,w64,mp3,flac,aac,loas,aiff,caf,au,amr,ac3,eac3,dts,truehd,wv,ape,tta,tak,mpc,mpc8,dsf,voc,sox,nistsphere"
)
# A playlist would have FFmpeg open the files and URLs that it names.
_NO_LINKS = {"protocol_whitelist": "none", "format_whitelist": _DEMUXERS}
_UNREADABLE = {
    "video": "is not a video that can be read; give a whole MP4, MOV, WebM, MKV or GIF file",
    "audio": "is not audio that can be read; give a WAV, MP3, FLAC or Ogg file",
}


@contextmanager
def open_file(source: object, field: str) -> Iterator[BinaryIO]:
    """Open a path or bytes as a file that can seek. FFmpeg is never given a name, which it could take for a URL."""
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"should be a path or bytes, not {type(source).__name__}", field)
    try:
        file = open(os.path.expanduser(source), "rb")  # noqa: SIM115
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {source} ({reason(error)}); check the path", field) from error
    with file:
        if file.seekable():
            yield file
        elif len(data := file.read(_MAX_PIPED_BYTES + 1)) <= _MAX_PIPED_BYTES:
            yield io.BytesIO(data)
        else:
            raise RequestError(f"{source} is over a pipe's limit of {_MAX_PIPED_BYTES >> 20} MB; give a file", field)


@contextmanager
def open_container(
    file: BinaryIO, field: str, kind: Literal["video", "audio"], **decoder_options: str
) -> Iterator[InputContainer]:
    """Open a file's tracks. FFmpeg's errors, in the caller's block too, become a RequestError."""
    options = decoder_limit(MAX_SIDE**2) | decoder_options  # FFmpeg decodes some frames as it opens a file
    try:
        file.seek(0)
        with av.open(file, "r", options=options, container_options=_NO_LINKS, metadata_errors="ignore") as container:
            yield container
    except RequestError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        raise file_error(file, _UNREADABLE[kind], field) from error


def decoder_limit(pixels: float) -> dict[str, str]:
    """Return the option that keeps a decoder from allocating frames far over `pixels`. It counts their padding."""
    return {"max_pixels": str(int(2 * pixels) + 2**16)}


def file_error(file: BinaryIO, message: str, field: str) -> RequestError:
    """Return an error whose message starts with the file's path, if it has one."""
    return RequestError(f"{getattr(file, 'name', '')} {message}".lstrip(), field)


def video_stream(container: InputContainer) -> VideoStream | None:
    """Return the video track that a player would show. Cover art is not one."""
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    return max(streams, key=lambda each: bool(each.disposition & Disposition.default), default=None)
