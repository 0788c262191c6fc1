"""Loads a client's media, which may only be an upload, a data: URL, or a URL on a host that the operator allows."""

import asyncio
import base64
import functools
import ssl
import warnings
from contextlib import suppress

import httpx
from PIL import Image

from impasto.errors import RequestError
from impasto.media.opening import TooManyPiecesError, open_image
from impasto.server.options import ServeOptions

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs
_MAX_FILES = 32
_MAX_LARGE_IMAGES = 8  # limits total pixels too, since a PNG of a few kilobytes can reach --max-pixels
_MAX_REDIRECTS = 5
_FETCH_TIMEOUT = 20  # seconds, for all the URLs of a request

Images = bytes | list["Images"]

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # --max-pixels is the limit here


class Loader:
    """Loads the files of one request, which share limits on their number, bytes, pixels and fetch time."""

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._bytes_left = options.body_bytes
        self._files_left = _MAX_FILES
        self._pixels_left = self._max_pixels = _MAX_LARGE_IMAGES * options.max_pixels
        self._deadline = asyncio.get_running_loop().time() + _FETCH_TIMEOUT

    async def images(self, source: object, field: str) -> Images:
        """Load an image's bytes and validate its header. A list, which may be nested, gives a list."""
        if isinstance(source, list):
            return [await self.images(item, field) for item in source]
        data = await self.load(source, field)
        await asyncio.to_thread(self._check_image, data, field)
        return data

    async def load(self, source: object, field: str) -> bytes:
        self._files_left -= 1
        if self._files_left < 0:
            raise RequestError(f"is over the limit of {_MAX_FILES} files in a request; send fewer", field)
        if isinstance(source, dict) and source.keys() == {"image_url"}:
            source = source["image_url"]
        if isinstance(source, bytes):
            return source
        if isinstance(source, dict) and "file_id" in source:
            raise RequestError("this server keeps no files for a file_id to name; send the file or image_url", field)
        scheme = source[:6].lower().partition(":")[0] if isinstance(source, str) else None
        if not isinstance(source, str) or scheme not in ("data", "http", "https"):
            raise RequestError("should be an uploaded file, a data: URL or an http(s) URL", field)
        if scheme == "data":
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
        # Not compressed, so that the bytes counted are the bytes held.
        headers = {"Accept-Encoding": "identity"}
        async with httpx.AsyncClient(verify=_certificates(), trust_env=False, timeout=None, headers=headers) as client:
            for _ in range(_MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as reply:
                    if reply.next_request is None:
                        return await self._read(reply, field)
                    url = reply.next_request.url
                self._check_host(url, field)
        raise RequestError(f"redirects more than {_MAX_REDIRECTS} times; give the last URL", field)

    def _check_host(self, url: httpx.URL, field: str) -> None:
        host = f"[{url.host}]" if ":" in url.host else url.host
        spellings = {f"{host}:{url.port}"} if url.port else {host, f"{host}:{443 if url.scheme == 'https' else 80}"}
        if url.scheme not in ("http", "https") or spellings.isdisjoint(self._options.allowed_media_domains):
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
            data += chunk
        return bytes(data)

    def _check_image(self, data: bytes, field: str) -> None:
        """Validate an image's format and size from its header, before any memory is spent on its pixels."""
        too_large = RequestError(f"is over the limit of {self._options.max_pixels:,} pixels; scale it down", field)
        try:
            with open_image(data, _FORMATS) as image:
                width, height = image.size
        except Image.DecompressionBombError:
            raise too_large from None
        except TooManyPiecesError as error:
            raise RequestError(f"is {error}; save it again", field) from error
        except Exception as error:  # Pillow's readers raise many types for a damaged file
            raise RequestError("is not an image; give a PNG, JPEG or WebP file", field) from error
        if width * height > self._options.max_pixels:
            raise too_large
        self._pixels_left -= width * height
        if self._pixels_left < 0:
            message = f"takes the request's images over the limit of {self._max_pixels:,} pixels; scale them down"
            raise RequestError(message, field)


def _decode(url: str, field: str) -> bytes:
    kind, _, text = url.partition(",")
    if kind.lower().endswith(";base64"):
        with suppress(ValueError):
            return from_base64(text)
    raise RequestError("is not a valid data: URL; write data:TYPE;base64,DATA", field)


def from_base64(text: str) -> bytes:
    """Decode base64, allowing only whitespace. Python would skip any stray character and give the wrong bytes."""
    return base64.b64decode(text.encode().translate(None, b" \t\r\n"), validate=True)


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
