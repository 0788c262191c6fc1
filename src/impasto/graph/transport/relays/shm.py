"""The shared-memory relay.

A slot is a file with no name, passed as a descriptor: it takes memory only where it was written, does not count
against /dev/shm, and vanishes with the last process that maps it, however that process ends.
"""

import itertools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.tensors import Layout, from_bytes, to_bytes
from impasto.runtime import ipc

_ALIGNMENT = 64
_LEND_FROM = 2**20  # below this a copy is cheap, and frees the slot at once
_LOANS = 4  # slots of an edge that a receiver may keep; it copies what comes while all are kept
_KEPT = 16 * 2**20  # of a slot's memory, once its edge has carried nothing larger for a while
_IDLE_SECONDS = 10.0


class Ticket(msgspec.Struct, array_like=True):
    slot: int
    start: int  # of this piece, among the bytes of the whole
    size: int
    total: int
    layouts: list[Layout] | None  # with the last piece


def _offsets(layouts: list[Layout]) -> list[int]:
    """Where each tensor starts, and then the end."""
    offsets = [0]
    for layout in layouts:
        offsets.append(offsets[-1] + layout.size + -layout.size % _ALIGNMENT)
    return offsets


class SlotOutlet:
    def __init__(self, sender: RelaySpec) -> None:
        self._size, self._limit = sender.slot_bytes, sender.credits + _LOANS
        self._slots: dict[int, mmap.mmap] = {}
        self._numbers = itertools.count()
        self._free: list[int] = []
        self._large: set[int] = set()  # written beyond what is kept
        self._last_large = 0.0
        self._timer: threading.Timer | None = None
        self._closed = False
        self._changed = threading.Condition()

    def put(self, tensors: list[Any]) -> Iterator[tuple[Any, list[int]]]:
        import numpy as np

        layouts, flats = map(list, zip(*map(to_bytes, tensors), strict=True))
        *offsets, total = _offsets(layouts)
        for start in range(0, total or 1, self._size):
            end = min(start + self._size, total)
            index, memory, fds = self._acquire()
            try:
                if end - start > _KEPT:
                    self._last_large = time.monotonic()
                    self._large.add(index)
                slot = np.frombuffer(memory, np.uint8)
                for offset, flat in zip(offsets, flats, strict=True):
                    if (low := max(start, offset)) < (high := min(end, offset + flat.size)):
                        slot[low - start : high - start] = flat[low - offset : high - offset]
                yield Ticket(index, start, end - start, total, layouts if end == total else None), fds
            finally:
                for fd in fds:
                    os.close(fd)

    def _acquire(self) -> tuple[int, mmap.mmap, list[int]]:
        """The slot used last if one is free, as its pages are backed already."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._free or len(self._slots) < self._limit)
            if self._closed:
                raise BrokenPipeError
            if self._free:
                index = self._free.pop()
                return index, self._slots[index], []
            fd = ipc.nameless_file()
            try:
                os.ftruncate(fd, self._size)
                slot = mmap.mmap(fd, self._size)
            except OSError:
                os.close(fd)
                raise
            self._slots[index := next(self._numbers)] = slot
            return index, slot, [fd]

    def release(self, token: int) -> None:
        """A slot's number, or its complement if the receiver could not map it."""
        with self._changed:
            if token < 0:
                del self._slots[~token]
            else:
                self._free.append(token)
                if token in self._large and self._timer is None:
                    self._shrink_later()
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._slots.clear()
            self._changed.notify_all()
            if self._timer:
                self._timer.cancel()

    def _shrink_later(self) -> None:
        # Only Linux can punch a hole. Elsewhere a slot is a file on disk, which the system can page out.
        if hasattr(mmap, "MADV_REMOVE") and not self._closed:
            self._timer = threading.Timer(_IDLE_SECONDS, self._shrink)
            self._timer.daemon = True
            self._timer.start()

    def _shrink(self) -> None:
        """One large request must not hold its memory for ever, while a run of them should find their pages backed."""
        with self._changed:
            self._timer = None
            if time.monotonic() - self._last_large < _IDLE_SECONDS:
                return self._shrink_later()
            for index in () if self._closed else self._large.intersection(self._free):
                self._large.remove(index)
                with suppress(OSError):  # a sandbox may not allow it
                    self._slots[index].madvise(mmap.MADV_REMOVE, _KEPT)


class SlotInlet:
    """Large tensors are views of their slot, which goes back when the last is dropped: one copy in all, not two."""

    def __init__(
        self, sender: RelaySpec, receiver: RelaySpec, release: Callable[[int], None], gone: Callable[[], bool]
    ) -> None:
        self._size, self._receiver, self._release = sender.slot_bytes, receiver, release
        self._slots: dict[int, mmap.mmap] = {}
        self._lent: set[int] = set()
        self._whole: Any = None

    def take(self, ticket: Any, fds: list[int]) -> list[Any] | None:
        import numpy as np

        piece = msgspec.convert(ticket, Ticket)
        if piece.slot not in self._slots:
            self._map(piece.slot, fds)
        data = np.frombuffer(self._slots[piece.slot], np.uint8, piece.size)
        if piece.size == piece.total >= _LEND_FROM and len(self._lent) < _LOANS:
            self._lent.add(piece.slot)
            weakref.finalize(data, _end_loan, self._lent, self._release, piece.slot).atexit = False
            self._whole = data
        else:
            try:
                if piece.start == 0:
                    self._whole = np.empty(piece.total, np.uint8)
                self._whole[piece.start : piece.start + piece.size] = data
            finally:
                self._release(piece.slot)
        if piece.layouts is None:
            return None
        whole, self._whole = self._whole, None
        places = zip(piece.layouts, _offsets(piece.layouts), strict=False)
        return [from_bytes(layout, whole[start : start + layout.size], self._receiver) for layout, start in places]

    def close(self) -> None:
        self._slots.clear()

    def _map(self, slot: int, fds: list[int]) -> None:
        try:
            if not fds:  # the kernel drops one that the process has no room for
                raise OSError("no file descriptor is free for a tensor's shared memory")
            self._slots[slot] = mmap.mmap(fds[0], self._size)
        except OSError:
            self._release(~slot)
            raise
        finally:
            for fd in fds:
                os.close(fd)


def _end_loan(lent: set[int], release: Callable[[int], None], slot: int) -> None:
    lent.discard(slot)
    release(slot)
