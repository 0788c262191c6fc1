"""Transfers over a library that reads another process's memory, through a staging buffer at each end.

Each end registers one small buffer, once. Registering every tensor would cost about as much as copying it, and would
expose the stage's own memory to the network. The sender fills one half of its buffer while the other is being read.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from msgspec import Struct, convert

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relay import Peer
from impasto.graph.transport.relays.pull import PendingAcks
from impasto.graph.transport.tensors import ByteArray, Layout, Reassembler, Tensor, to_segments

_SEGMENT_BYTES = 4 * 2**20


class _StagedSegment(Struct, array_like=True):
    layouts: list[Layout] | None
    pointer: int  # in the sender's memory
    size: int


class Endpoint(Protocol):
    """An instance of a transfer library, which listens on `host` and has registered `buffer`."""

    address: object

    def __init__(self, host: str, buffer: ByteArray) -> None: ...

    def read(self, peer: object, pointer: int, size: int, disconnected: Callable[[], bool]) -> None:
        """Copy from `pointer` in the endpoint whose address is `peer` to the start of this endpoint's buffer."""

    def close(self) -> None:
        """Stop the library, which does not touch the buffer afterwards."""


class StagedSource:
    """Copies each segment into the staging buffer, and offers its location."""

    def __init__(self, endpoint_class: type[Endpoint], spec: RelaySpec) -> None:
        self._size = min(spec.slot_bytes, _SEGMENT_BYTES)
        self._halves = np.zeros((2, self._size), np.uint8)
        endpoint = endpoint_class(spec.host, self._halves.reshape(-1))
        self.address, self.close = endpoint.address, endpoint.close

    def offer(self, tensors: list[Tensor], acks: PendingAcks) -> Iterator[Struct]:
        for index, (layouts, segment) in enumerate(to_segments(tensors, self._size)):
            half = self._halves[index % 2, : sum(part.size for part in segment)]
            acks.wait(at_most=1)
            if segment:
                np.concatenate(segment, out=half)
            yield _StagedSegment(layouts, half.ctypes.data, half.size)


class StagedSink:
    """Reads each offered segment into the staging buffer, and copies it from there into the tensors."""

    def __init__(self, endpoint_class: type[Endpoint], address: object, spec: RelaySpec, sender: Peer) -> None:
        self._address, self._sender = address, sender
        self._buffer = np.zeros(min(sender.spec.slot_bytes, _SEGMENT_BYTES), np.uint8)
        self._reassembler = Reassembler(self._buffer.size, spec)
        self._endpoint = endpoint_class(spec.host, self._buffer)
        self.close = self._endpoint.close

    def fetch(self, offer: object) -> list[Tensor] | None:
        segment = convert(offer, _StagedSegment)
        if segment.size > self._buffer.size:
            raise ValueError(f"a segment of {segment.size} bytes does not fit")
        if segment.size:
            self._endpoint.read(self._address, segment.pointer, segment.size, self._sender.disconnected)
        return self._reassembler.add(segment.layouts, self._buffer[: segment.size].data)
