"""The inline relay, which sends tensors on the edge's own socket. It needs no library and no shared memory."""

from collections.abc import Iterator

from msgspec import Struct, convert

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relay import Peer, RelayReceiver, RelaySender
from impasto.graph.transport.tensors import Layout, Reassembler, Tensor, to_segments

_SEGMENT_BYTES = 2**18  # a segment is copied several times, so it should fit in the CPU's cache


class _InlineSegment(Struct, array_like=True):
    layouts: list[Layout] | None
    data: bytes


class Sender(RelaySender):
    """Puts each segment's bytes in its control message."""

    def __init__(self, spec: RelaySpec) -> None:
        self._size = min(spec.slot_bytes, _SEGMENT_BYTES)

    def send(self, tensors: list[Tensor]) -> Iterator[tuple[Struct, list[int]]]:
        for layouts, segment in to_segments(tensors, self._size):
            yield _InlineSegment(layouts, b"".join(part.data for part in segment)), []


class Receiver(RelayReceiver):
    """Rebuilds tensors from the bytes in the control messages."""

    def __init__(self, spec: RelaySpec, sender: Peer) -> None:
        self._reassembler = Reassembler(min(sender.spec.slot_bytes, _SEGMENT_BYTES), spec)

    def receive(self, control: object, fds: list[int]) -> list[Tensor] | None:
        segment = convert(control, _InlineSegment)
        return self._reassembler.add(segment.layouts, segment.data)
