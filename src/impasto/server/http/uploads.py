"""Loads a client's media, which may only be an upload, a data: URL, or a URL on a host that the operator allows."""

import asyncio
import base64
import warnings
from collections.abc import Sequence
from contextlib import suppress

import httpx
from PIL import Image

from impasto.errors import RequestError
from impasto.media.opening import TooManyPiecesError, open_image
from impasto.media.sniff import IMAGE_FORMATS, FileKind, kind_of
from impasto.server.options import ServeOptions
from impasto.server.outbound import is_allowed, outbound_client
from impasto.server.upload_budget import count_upload

_MAX_FILES = 32
_MAX_LARGE_IMAGES = 8  # limits total pixels too, since a PNG of a few kilobytes can reach --max-pixels
_MAX_REDIRECTS = 5
_FETCH_TIMEOUT = 20  # seconds, for all the URLs of a request

URL_KEYS = ("image_url", "video_url", "audio_url")
_WANTED: dict[FileKind, str] = {
    "image": "an image (PNG, JPEG, WebP, HEIC or AVIF)",
    "video": "a video (MP4, MOV, WebM, MKV or GIF)",
    "audio": "audio (WAV, MP3, FLAC or Ogg)",
    "tensor": "a tensor (.safetensors or .npy)",
}
ANY_KIND = tuple(_WANTED)

Files = bytes | list["Files"]

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # --max-pixels is the limit here


class Loader:
    """Loads the files of one request, which share limits on their number, bytes, pixels and fetch time."""

    def __init__(self, options: ServeOptions) -> None:
        self.has_clips = False  # whether any file is a video or audio
        self._options = options
        self._bytes_left = options.body_bytes
        self._files_left = _MAX_FILES
        self._pixels_left = self._max_pixels = _MAX_LARGE_IMAGES * options.max_pixels
        self._deadline = asyncio.get_running_loop().time() + _FETCH_TIMEOUT

    async def files(self, source: object, field: str, kinds: Sequence[FileKind]) -> Files:
        """Load a file's bytes, and check that its header is of one of `kinds`. A list, even nested, gives a list."""
        if isinstance(source, list):
            return [await self.files(item, field, kinds) for item in source]
        data = await self.load(source, field)
        kind = await asyncio.to_thread(self._check_kind, data, field, kinds)
        self.has_clips |= kind in ("video", "audio")
        return data

    async def load(self, source: object, field: str) -> bytes:
        self._files_left -= 1
        if self._files_left < 0:
            raise RequestError(f"is over the limit of {_MAX_FILES} files in a request; send fewer", field)
        if isinstance(source, dict) and _wraps_url(source):
            (source,) = source.values()
        if isinstance(source, bytes):
            return source
        if isinstance(source, dict) and "file_id" in source:
            raise RequestError("this server keeps no files for a file_id to name; send the file or image_url", field)
        if not isinstance(source, str) or not _is_url(source):
            raise RequestError("should be an uploaded file, a data: URL or an http(s) URL", field)
        if source[:4].lower() == "data":
            return _decode(source, field)
        try:
            async with asyncio.timeout_at(self._deadline):
                return await self._fetch(httpx.URL(source), field)
        except TimeoutError:
            raise RequestError(f"was not fetched within the limit of {_FETCH_TIMEOUT} s; upload it", field) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise RequestError(f"cannot be fetched ({type(error).__name__}); check the URL", field) from error

    async def _fetch(self, url: httpx.URL, field: str) -> bytes:
        self._check_host(url, field)
        async with outbound_client() as client:
            for _ in range(_MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as reply:
                    if reply.next_request is None:
                        return await self._read(reply, field)
                    url = reply.next_request.url
                self._check_host(url, field)
        raise RequestError(f"redirects more than {_MAX_REDIRECTS} times; give the last URL", field)

    def _check_host(self, url: httpx.URL, field: str) -> None:
        if not is_allowed(url, self._options.allowed_media_domains):
            remedy = "upload it, or ask the operator for --allowed-media-domains"
            raise RequestError(f"leads to a host that this server does not fetch from; {remedy}", field)

    async def _read(self, reply: httpx.Response, field: str) -> bytes:
        if reply.status_code != 200:
            raise RequestError(f"its URL answers {reply.status_code}; check it", field)
        data = bytearray()
        async for chunk in reply.aiter_raw():
            self._bytes_left -= len(chunk)
            if self._bytes_left < 0:
                raise RequestError(f"is over the limit of {self._options.max_body_mb:g} MB; send less", field)
            count_upload(len(chunk))
            data += chunk
        return bytes(data)

    def _check_kind(self, data: bytes, field: str, kinds: Sequence[FileKind]) -> FileKind:
        """Return a file's kind. The worker measures a video or audio as it decodes it, since a header can be wrong."""
        kind = "image" if tuple(kinds) == ("image",) else kind_of(data)  # an animation gives its first frame
        if kind == "video" and "video" not in kinds and "audio" in kinds:
            return "audio"  # its sound track
        if kind is None or kind not in kinds:
            raise RequestError(f"is not {' or '.join(_WANTED[each] for each in kinds)}; give one", field)
        if kind == "image" or (kind == "video" and is_image(data)):
            self._check_image(data, field)
        return kind

    def _check_image(self, data: bytes, field: str) -> None:
        """Validate an image's format and size from its header, before any memory is spent on its pixels."""
        too_large = RequestError(f"is over the limit of {self._options.max_pixels:,} pixels; scale it down", field)
        try:
            with open_image(data, IMAGE_FORMATS) as image:
                width, height = image.size
        except Image.DecompressionBombError:
            raise too_large from None
        except TooManyPiecesError as error:
            raise RequestError(f"is {error}; save it again", field) from error
        except Exception as error:  # Pillow's readers raise many types for a damaged file
            raise RequestError(f"is not {_WANTED['image']}; give one", field) from error
        if width * height > self._options.max_pixels:
            raise too_large
        self._pixels_left -= width * height
        if self._pixels_left < 0:
            message = f"takes the request's images over the limit of {self._max_pixels:,} pixels; scale them down"
            raise RequestError(message, field)


def is_file(value: object) -> bool:
    """Return whether a value is an upload or a URL, bare or in an object such as {"image_url": URL}."""
    if isinstance(value, dict):
        return _wraps_url(value) or value.keys() == {"file_id"}
    return isinstance(value, bytes) or (isinstance(value, str) and _is_url(value))


def is_image(data: bytes) -> bool:
    """Return whether a file is in a format of images. It may be animated."""
    with suppress(Exception), open_image(data, IMAGE_FORMATS):
        return True
    return False


def _wraps_url(value: dict[str, object]) -> bool:
    return len(value) == 1 and next(iter(value)) in URL_KEYS


def _is_url(text: str) -> bool:
    return text[:6].lower().startswith(("data:", "http:", "https:"))


def _decode(url: str, field: str) -> bytes:
    kind, _, text = url.partition(",")
    if kind.lower().endswith(";base64"):
        with suppress(ValueError):
            return from_base64(text)
    raise RequestError("is not a valid data: URL; write data:TYPE;base64,DATA", field)


def from_base64(text: str) -> bytes:
    """Decode base64, allowing only whitespace. Python would skip any stray character and give the wrong bytes."""
    return base64.b64decode(text.encode().translate(None, b" \t\r\n"), validate=True)
