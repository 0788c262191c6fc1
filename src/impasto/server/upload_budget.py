"""Bounds the bytes that all clients have sent or had fetched, from their arrival until their job ends."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from impasto.server.errors import ApiError
from impasto.server.protocol import Data
from impasto.utils import malloc

_STALLED = 2.0  # seconds behind, after which an upload gives way to others if room is short
_IDLE = 1.0  # seconds in which no upload has ended, after which their memory goes back to the system
_TINY = 2**16  # bytes of a request that always has room; the limit on connections bounds their sum
_SMALL = 2**22  # bytes of a request that may use the last eighth of the room


class Sender(Protocol):
    """A client's connection."""

    heard_at: float

    def refuse(self, error: ApiError) -> None: ...


@dataclass(eq=False)
class Upload:
    """One request's share of the budget."""

    budget: "UploadBudget"
    sender: Sender
    size: int = 0
    ended: bool = False


_current: ContextVar[Upload | None] = ContextVar("upload", default=None)


class UploadBudget:
    """Counts bytes as they arrive, so that a declared length takes no room. Everything runs on the event loop."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self._arriving: set[Upload] = set()
        self._released = 0  # bytes, since memory was last returned
        self._idle_timer: asyncio.TimerHandle | None = None

    @contextmanager
    def request(self, sender: Sender) -> Iterator[Upload]:
        token = _current.set(upload := Upload(self, sender))
        try:
            yield upload
        finally:
            _current.reset(token)
            self._end(upload)

    def add(self, upload: Upload, size: int, more: bool = False) -> None:
        """Count `size` bytes, and note whether `more` of the body follows. Raise 429 if there is no room for them."""
        if upload.ended:
            return
        self._arriving.discard(upload)
        upload.size += size
        self.held += size
        room = self.limit if upload.size <= _SMALL else self.limit * 7 // 8
        while upload.size > _TINY and self.held > max(room, upload.size):
            slowest = min(self._arriving, key=lambda each: each.sender.heard_at, default=None)
            if slowest is None or slowest.sender.heard_at > time.monotonic() - _STALLED:
                self._end(upload)
                message = f"uploads and queued inputs fill the limit of {self.limit / 2**20:g} MB; try again later"
                raise ApiError(429, "uploads_full", message, retry_after=round(_STALLED))
            slowest.sender.refuse(too_slow("stalled while others needed its room"))
            self._end(slowest)
        if more:
            self._arriving.add(upload)

    def hold_until(self, job: asyncio.Task[None], values: Data) -> None:
        """Count the values of a stored job, which outlives its request."""
        self.held += (size := _size_of(values))
        job.add_done_callback(lambda _: self._release(size))

    def _end(self, upload: Upload) -> None:
        self._arriving.discard(upload)
        self._release(upload.size)
        upload.size, upload.ended = 0, True

    def _release(self, size: int) -> None:
        """Free room. Memory is not returned each time, since the next upload is faster in what malloc has kept."""
        self.held -= size
        if size <= _TINY:
            return
        if self._released > self.limit / 4:  # a busy server is never idle
            self._return_memory()
        self._released += size
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(_IDLE, self._return_memory)

    def _return_memory(self) -> None:
        self._released = 0
        malloc.collect_and_trim()


def count_upload(size: int) -> None:
    """Count bytes that the current request holds besides its body, such as those of a URL."""
    if upload := _current.get():
        upload.budget.add(upload, size)


def _size_of(value: object) -> int:
    """Return the bytes of the files and the text in a job's values."""
    if isinstance(value, dict | list):
        return sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else 0


def too_slow(cause: str) -> ApiError:
    return ApiError(408, "request_timeout", f"sending the request {cause}; send it again", retry_after=1)
