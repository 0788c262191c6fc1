"""The relay on a Ray cluster, through Ray's object store.

Each segment is an in-memory file whose descriptor goes with its control message. The sending process's actor puts the
file in the store, and the receiving process's actor takes it out. So a stage's own environment does not need Ray.
"""

import mmap
import os
import threading
from collections.abc import Iterator

from msgspec import Struct, convert

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relay import Peer, RelayReceiver, RelaySender
from impasto.graph.transport.tensors import Layout, Reassembler, Tensor, to_segments
from impasto.runtime import ipc

_SEGMENT_BYTES = 8 * 2**20
_MAX_BYTES_IN_FLIGHT = 3 * _SEGMENT_BYTES  # bounds one edge's use of the object store


class _StoredSegment(Struct, array_like=True):
    layouts: list[Layout] | None


class Sender(RelaySender):
    """Writes each segment to an in-memory file, and waits while too many are unacknowledged."""

    def __init__(self, spec: RelaySpec) -> None:
        self._size = min(spec.slot_bytes, _SEGMENT_BYTES)
        self._in_flight = threading.Semaphore(_MAX_BYTES_IN_FLIGHT // self._size)
        self._closed = False

    def send(self, tensors: list[Tensor]) -> Iterator[tuple[Struct, list[int]]]:
        for layouts, segment in to_segments(tensors, self._size):
            with ipc.memory_files([[part.data for part in segment]] if segment else []) as fds:
                self._in_flight.acquire()
                if self._closed:
                    self._in_flight.release()
                    raise BrokenPipeError
                yield _StoredSegment(layouts), fds

    def release(self, token: int) -> None:
        self._in_flight.release()

    def close(self) -> None:
        self._closed = True
        self._in_flight.release()


class Receiver(RelayReceiver):
    """Copies each segment out of its file, and acknowledges it."""

    def __init__(self, spec: RelaySpec, sender: Peer) -> None:
        self._reassembler, self._sender = Reassembler(min(sender.spec.slot_bytes, _SEGMENT_BYTES), spec), sender

    def receive(self, control: object, fds: list[int]) -> list[Tensor] | None:
        try:
            data = memoryview(mmap.mmap(fds[0], 0, prot=mmap.PROT_READ)) if fds else b""
            return self._reassembler.add(convert(control, _StoredSegment).layouts, data)
        finally:
            for fd in fds:
                os.close(fd)
            self._sender.release(0)
