"""The base of the relays over transfer libraries: the sender offers data, and the receiver fetches and acknowledges it.

A `send` ends only when everything has been fetched, so a message that was sent outlives its sender. The sender waits
for acknowledgements and never inside a library, so it notices the receiver's death at once. After any failure the
request fails at the receiver, and both ends reconnect for the next message.

NIXL and Mooncake read another process's memory, so each end registers one small staging buffer, once. Registering
every tensor would cost about as much as copying it, and would expose the stage's own memory to the network.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from msgspec import Struct, convert

from impasto.errors import GenerationError, one_line
from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relay import Peer, RelayReceiver, RelaySender
from impasto.graph.transport.tensors import ByteArray, Layout, Reassembler, Tensor, to_segments

TRANSFER_TIMEOUT = 60  # seconds for one segment to cross
_STAGING_BYTES = 4 * 2**20
_FETCHED, _FAILED = 0, 1  # the receiver's tokens


class _Connect(Struct, array_like=True, tag=True):
    address: object


class _Fetch(Struct, array_like=True, tag=True):
    offer: object


class _Abort(Struct, array_like=True, tag=True):
    cause: str


class PendingAcks:
    """Counts the control messages that the receiver has yet to acknowledge."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = 0
        self.failed = self.closed = False

    def expect(self) -> None:
        with self._changed:
            self._count += 1

    def acknowledge(self, token: int) -> None:
        with self._changed:
            self._count -= 1
            self.failed |= token == _FAILED
            self._changed.notify_all()

    def wait(self, at_most: int = 0) -> None:
        """Wait until `at_most` messages are unacknowledged. Raise if the receiver failed or is gone."""
        with self._changed:
            self._changed.wait_for(lambda: self._count <= at_most or self.closed)
        if self.closed:
            raise BrokenPipeError
        if self.failed:
            raise GenerationError("the receiver could not fetch")

    def reset(self) -> None:
        """Wait for the acknowledgements of a failed transfer, and clear the failure."""
        with self._changed:
            self._changed.wait_for(lambda: not self._count or self.closed)
            self.failed = False

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()


class Source(Protocol):
    """The sending end of one connection of a transfer library."""

    address: object  # serializable; the receiver connects its `Sink` to this

    def offer(self, tensors: list[Tensor], acks: PendingAcks) -> Iterator[Struct]:
        """Yield offers for `Sink.fetch`. Offered memory must not change until the offer is acknowledged."""

    def close(self) -> None: ...


class Sink(Protocol):
    """The receiving end of one connection of a transfer library."""

    def fetch(self, offer: object) -> list[Tensor] | None:
        """Fetch one offer, and return the tensors if it was the message's last."""

    def close(self) -> None: ...


class PullSender(RelaySender):
    """Offers tensors through a `Source`, which is opened for the first tensor, as many edges never carry one."""

    def __init__(self, open_source: Callable[[RelaySpec], Source], spec: RelaySpec) -> None:
        self._open_source, self._spec = open_source, spec
        self._source: Source | None = None
        self._acks = PendingAcks()
        self._source_lock = threading.Lock()

    def send(self, tensors: list[Tensor]) -> Iterator[tuple[Struct, list[int]]]:
        with self._source_lock:
            for control in self._control_messages(tensors):
                self._acks.expect()
                yield control, []

    def _control_messages(self, tensors: list[Tensor]) -> Iterator[Struct]:
        acks = self._acks
        try:
            acks.wait()
            if self._source is None:
                self._source = self._open_source(self._spec)
                yield _Connect(self._source.address)
                acks.wait()
            for offer in self._source.offer(tensors, acks):
                yield _Fetch(offer)
            acks.wait()
            return
        except Exception as error:
            if acks.closed:
                raise BrokenPipeError from None
            cause = one_line(error)
        self._close_source()
        # The receiver raises the error: it may hold part of the message, or its death may be the cause.
        yield _Abort(cause)
        acks.reset()

    def release(self, token: int) -> None:
        self._acks.acknowledge(token)

    def close(self) -> None:
        self._acks.close()
        with self._source_lock:
            self._close_source()

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if source:
            source.close()


class PullReceiver(RelayReceiver):
    """Fetches offers through a `Sink`, which is opened with the source's address."""

    def __init__(self, open_sink: Callable[[object, RelaySpec, Peer], Sink], spec: RelaySpec, sender: Peer) -> None:
        self._open_sink, self._spec, self._sender = open_sink, spec, sender
        self._sink: Sink | None = None

    def receive(self, control: object, fds: list[int]) -> list[Tensor] | None:
        try:
            tensors = self._handle(convert(control, _Connect | _Fetch | _Abort))
        except Exception as error:
            self.close()
            self._sender.release(_FAILED)
            raise GenerationError(f"the {self._sender.spec.backend} relay failed: {one_line(error)}") from error
        self._sender.release(_FETCHED)
        return tensors

    def _handle(self, control: _Connect | _Fetch | _Abort) -> list[Tensor] | None:
        if self._sender.disconnected():  # a library would keep retrying the sender's address
            raise EOFError("the sender is gone")
        if isinstance(control, _Connect):
            self._sink = self._open_sink(control.address, self._spec, self._sender)
            return None
        if isinstance(control, _Fetch) and self._sink:
            return self._sink.fetch(control.offer)
        raise GenerationError(control.cause if isinstance(control, _Abort) else "an earlier segment was lost")

    def close(self) -> None:
        sink, self._sink = self._sink, None
        if sink:
            sink.close()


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
    """A `Source` that copies each segment into one half of its staging buffer while the other half is being read."""

    def __init__(self, endpoint_class: type[Endpoint], spec: RelaySpec) -> None:
        self._size = min(spec.slot_bytes, _STAGING_BYTES)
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
    """A `Sink` that reads each offered segment into its staging buffer, and copies it from there into the tensors."""

    def __init__(self, endpoint_class: type[Endpoint], address: object, spec: RelaySpec, sender: Peer) -> None:
        self._address, self._sender = address, sender
        self._buffer = np.zeros(min(sender.spec.slot_bytes, _STAGING_BYTES), np.uint8)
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
