"""The one way in for a client's media: an upload, a data: URL, or a URL on a host that the operator allows."""

import asyncio
import base64
import functools
import ssl
import warnings
from typing import Any

import httpx
from PIL import Image

from impasto.errors import RequestError
from impasto.media.opening import TooManyPiecesError, open_image
from impasto.server.options import ServeOptions

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs
_MOST_FILES = 32
_MOST_LARGE_IMAGES = 8  # a few kilobytes of PNG can stand for all the pixels that one may have
_MOST_REDIRECTS = 5
_SECONDS = 20


class Loader:
    """For one request, whose files share its limits."""

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._bytes_left = options.body_bytes
        self._files_left = _MOST_FILES
        self._pixels_left = self._most_pixels = _MOST_LARGE_IMAGES * options.max_pixels
        self._deadline = asyncio.get_running_loop().time() + _SECONDS

    async def images(self, source: Any, field: str) -> Any:
        """An image's bytes, or lists of them for lists."""
        if isinstance(source, list):
            return [await self.images(item, field) for item in source]
        data = await self.load(source, field)
        await asyncio.to_thread(self._check_image, data, field)
        return data

    pictures = images

    async def load(self, source: Any, field: str) -> bytes:
        self._files_left -= 1
        if self._files_left < 0:
            raise RequestError(f"is over the limit of {_MOST_FILES} files in a request; send fewer", field)
        if isinstance(source, dict) and source.keys() == {"image_url"}:
            source = source["image_url"]
        if isinstance(source, bytes):
            return source
        if isinstance(source, dict) and "file_id" in source:
            raise RequestError("this server keeps no files for a file_id to name; send the file or image_url", field)
        scheme = source[:6].lower().partition(":")[0] if isinstance(source, str) else None
        if scheme == "data":
            return _decode(source, field)
        if scheme not in ("http", "https"):
            raise RequestError("should be an uploaded file, a data: URL or an http(s) URL", field)
        try:
            async with asyncio.timeout_at(self._deadline):
                return await self._fetch(httpx.URL(source), field)
        except TimeoutError:
            raise RequestError(f"was not fetched within the limit of {_SECONDS} s; upload it", field) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise RequestError(f"cannot be fetched ({type(error).__name__}); check the URL", field) from error

    async def _fetch(self, url: httpx.URL, field: str) -> bytes:
        self._check_host(url, field)
        # Not compressed, so that the bytes counted are the bytes held.
        headers = {"Accept-Encoding": "identity"}
        async with httpx.AsyncClient(verify=_certificates(), trust_env=False, timeout=None, headers=headers) as client:
            for _ in range(_MOST_REDIRECTS + 1):
                async with client.stream("GET", url) as reply:
                    if reply.next_request is None:
                        return await self._read(reply, field)
                    url = reply.next_request.url
                self._check_host(url, field)
        raise RequestError(f"redirects more than {_MOST_REDIRECTS} times; give the last URL", field)

    def _check_host(self, url: httpx.URL, field: str) -> None:
        host = f"[{url.host}]" if ":" in url.host else url.host
        spellings = {f"{host}:{url.port}"} if url.port else {host, f"{host}:{443 if url.scheme == 'https' else 80}"}
        if url.scheme not in ("http", "https") or spellings.isdisjoint(self._options.allowed_media_domains):
            cure = "upload it, or ask the operator for --allowed-media-domains"
            raise RequestError(f"leads to a host that this server does not fetch from; {cure}", field)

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
        """From its header alone, before any memory is spent on its pixels."""
        too_large = RequestError(f"is over the limit of {self._options.max_pixels:,} pixels; scale it down", field)
        try:
            with open_image(data, _FORMATS) as picture:
                width, height = picture.size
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
            message = f"takes the request's images over the limit of {self._most_pixels:,} pixels; scale them down"
            raise RequestError(message, field)


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the limit here is the operator's


def _decode(url: str, field: str) -> bytes:
    kind, _, text = url.partition(",")
    try:
        if kind.lower().endswith(";base64"):
            return from_base64(text)
    except ValueError:
        pass
    raise RequestError("is not a valid data: URL; write data:TYPE;base64,DATA", field)


def from_base64(text: str) -> bytes:
    """Line breaks are allowed. Python would skip any other stray character too, and so give the wrong bytes."""
    return base64.b64decode(text.encode().translate(None, b" \t\r\n"), validate=True)


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
