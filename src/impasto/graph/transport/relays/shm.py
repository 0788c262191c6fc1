"""The shared-memory relay.

A slot is an anonymous file, passed as a descriptor. It takes memory only where it was written, does not count against
/dev/shm, and is freed with the last process that maps it, however that process ends.
"""

import itertools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import Struct, convert

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relay import Peer, RelayReceiver, RelaySender
from impasto.graph.transport.tensors import ByteArray, Layout, Tensor, from_bytes, to_bytes
from impasto.runtime import ipc

_ALIGNMENT = 64
_ZERO_COPY_MIN_BYTES = 2**20  # below this a copy is cheap, and frees the slot at once
_MAX_PINNED_SLOTS = 4  # of an edge, held by the receiver's tensors; past this, the receiver copies
_IDLE_SLOT_BYTES = 16 * 2**20  # a free slot shrinks to this once its edge has carried nothing larger for a while
_IDLE_SECONDS = 10.0


class _SlotSegment(Struct, array_like=True):
    slot: int
    start: int  # this segment's offset in the message's bytes
    size: int
    total: int
    layouts: list[Layout] | None  # only with the last segment


def _offsets(layouts: list[Layout]) -> list[int]:
    """Return each tensor's aligned offset, followed by the total size."""
    offsets = [0]
    for layout in layouts:
        offsets.append(offsets[-1] + layout.size + -layout.size % _ALIGNMENT)
    return offsets


class Sender(RelaySender):
    """Copies tensors into a bounded pool of reusable slots, using several slots for a message that overflows one."""

    def __init__(self, spec: RelaySpec) -> None:
        self._size, self._limit = spec.slot_bytes, spec.credits + _MAX_PINNED_SLOTS
        self._slots: dict[int, mmap.mmap] = {}
        self._slot_ids = itertools.count()
        self._free: list[int] = []
        self._large: set[int] = set()  # slots written past _IDLE_SLOT_BYTES
        self._last_large = 0.0
        self._timer: threading.Timer | None = None
        self._closed = False
        self._changed = threading.Condition()

    def send(self, tensors: list[Tensor]) -> Iterator[tuple[Struct, list[int]]]:
        import numpy as np

        layouts, flats = map(list, zip(*map(to_bytes, tensors), strict=True))
        *offsets, total = _offsets(layouts)
        for start in range(0, total or 1, self._size):
            end = min(start + self._size, total)
            index, memory, fds = self._acquire()
            try:
                if end - start > _IDLE_SLOT_BYTES:
                    self._last_large = time.monotonic()
                    self._large.add(index)
                slot = np.frombuffer(memory, np.uint8)
                for offset, flat in zip(offsets, flats, strict=True):
                    if (low := max(start, offset)) < (high := min(end, offset + flat.size)):
                        slot[low - start : high - start] = flat[low - offset : high - offset]
                yield _SlotSegment(index, start, end - start, total, layouts if end == total else None), fds
            finally:
                for fd in fds:
                    os.close(fd)

    def _acquire(self) -> tuple[int, mmap.mmap, list[int]]:
        """Return a slot, with its descriptor if it is new. The last one freed comes first: its pages are resident."""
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
            self._slots[index := next(self._slot_ids)] = slot
            return index, slot, [fd]

    def release(self, token: int) -> None:
        """Free the slot numbered `token`. A token of `~slot` means that the receiver could not map it."""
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
        """Return the memory of large free slots, unless large messages are still coming and will reuse it."""
        with self._changed:
            self._timer = None
            if time.monotonic() - self._last_large < _IDLE_SECONDS:
                return self._shrink_later()
            for index in () if self._closed else self._large.intersection(self._free):
                self._large.remove(index)
                with suppress(OSError):  # a sandbox may not allow it
                    self._slots[index].madvise(mmap.MADV_REMOVE, _IDLE_SLOT_BYTES)


class Receiver(RelayReceiver):
    """Returns large tensors as views of their slot, which stays pinned until the last view is dropped."""

    def __init__(self, spec: RelaySpec, sender: Peer) -> None:
        self._size, self._spec, self._release = sender.spec.slot_bytes, spec, sender.release
        self._slots: dict[int, mmap.mmap] = {}
        self._pinned: set[int] = set()
        self._buffer: ByteArray | None = None  # the message being received

    def receive(self, control: object, fds: list[int]) -> list[Tensor] | None:
        import numpy as np

        segment = convert(control, _SlotSegment)
        if segment.slot not in self._slots:
            self._map(segment.slot, fds)
        data = np.frombuffer(self._slots[segment.slot], np.uint8, segment.size)
        if segment.size == segment.total >= _ZERO_COPY_MIN_BYTES and len(self._pinned) < _MAX_PINNED_SLOTS:
            self._pinned.add(segment.slot)
            weakref.finalize(data, _unpin, self._pinned, self._release, segment.slot).atexit = False
            self._buffer = data
        else:
            try:
                if segment.start == 0:
                    self._buffer = np.empty(segment.total, np.uint8)
                assert self._buffer is not None
                self._buffer[segment.start : segment.start + segment.size] = data
            finally:
                self._release(segment.slot)
        if segment.layouts is None:
            return None
        buffer, self._buffer = self._buffer, None
        assert buffer is not None
        offsets = zip(segment.layouts, _offsets(segment.layouts), strict=False)
        return [from_bytes(layout, buffer[start : start + layout.size], self._spec) for layout, start in offsets]

    def close(self) -> None:
        self._slots.clear()

    def _map(self, slot: int, fds: list[int]) -> None:
        try:
            if not fds:  # the kernel drops a passed descriptor if the process is at its limit
                raise OSError("no file descriptor is free for a tensor's shared memory")
            self._slots[slot] = mmap.mmap(fds[0], self._size)
        except OSError:
            self._release(~slot)
            raise
        finally:
            for fd in fds:
                os.close(fd)


def _unpin(pinned: set[int], release: Callable[[int], None], slot: int) -> None:
    pinned.discard(slot)
    release(slot)
