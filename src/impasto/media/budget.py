"""Limits on what the files of one request may decode to, which a server sets for each request that it admits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from impasto.errors import RequestError


@dataclass
class Budget:
    """Limits that apply besides each reader's own. The defaults add none."""

    max_pixels: float = math.inf  # of an image or a frame
    max_frames: float = math.inf  # of a video
    max_seconds: float = math.inf  # of a sound
    max_bytes: float = math.inf  # of all the request's files together, once decoded
    _spent: int = 0

    @property
    def spent(self) -> int:
        return self._spent

    @property
    def bytes_left(self) -> float:
        return self.max_bytes - self._spent

    def check_frame(self, width: int, height: int, field: str) -> None:
        if width * height > self.max_pixels:
            raise RequestError(f"is over the limit of {self.max_pixels:,} pixels; scale it down", field)

    def check_frames(self, count: int, field: str) -> None:
        if count > self.max_frames:
            raise RequestError(f"is over the limit of {self.max_frames:,} frames; shorten it", field)

    def check_seconds(self, seconds: float, field: str) -> None:
        if seconds > self.max_seconds:
            raise RequestError(f"is over the limit of {self.max_seconds:g} seconds; shorten it", field)

    def spend(self, size: int, field: str) -> None:
        """Count `size` more decoded bytes."""
        self._spent += size
        if self._spent > self.max_bytes:
            limit = f"{self.max_bytes / 2**20:,.4g} MB once decoded"
            raise RequestError(f"takes the request's files over the limit of {limit}; send smaller ones", field)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Hold the readers on this thread to these limits. What they spend also counts in an enclosing budget."""
        outer, before = budget(), self._spent
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            outer._spent += self._spent - before


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def budget() -> Budget:
    return _current.get() or Budget()
