"""The sending end of an edge, with its credits.

A message in a lane takes a credit, which the receiver gives back when it has room. Payloads share one lane, and each
request's chunks have their own, so that a stalled stream holds up no other.
"""

import functools
import socket
import struct
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Protocol

from msgspec import Struct

from impasto.graph.spec import RelaySpec
from impasto.graph.transport import tensors
from impasto.graph.transport.codec import Packed, unpack
from impasto.graph.transport.relay import of_edge, open_outlet
from impasto.runtime import ipc

# Every edge says something for every request, so that nothing waits for what will not come. A `next` edge carries a
# payload or a skip. A stream ends with end (told), cut (not told) or unused (its stage never ran).
Kind = Literal["request", "payload", "skip", "chunk", "end", "cut", "unused"]
PAYLOAD_LANE = 0
REPLY = struct.Struct("!?q")  # from the receiver: a lane's credit if true, or else a token for the relay
Ack = Callable[[], None]


class Header(Struct, array_like=True, frozen=True):
    kind: Kind
    number: int  # the request's, counted from 1
    request_id: str
    lane: int | None = None


class Frame(Struct, array_like=True):
    header: Header
    body: bytes | None
    ticket: Any = None


class Hello(Struct):
    source: str
    target: str
    relay: RelaySpec

    def __post_init__(self) -> None:
        self.relay = of_edge(self.relay, self.source, self.target)


class Receiver(Protocol):
    relay: RelaySpec

    def deliver(self, source: str, header: Header, value: Any, ack: Ack) -> None:
        """Take a message, and call `ack` once, now or later."""

    def fail(self, number: int, error: BaseException) -> None: ...


class Credits:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._taken: Counter[int] = Counter()
        self._changed = threading.Condition()
        self.void = False  # the receiver is gone

    def take(self, lane: int, cancelled: threading.Event) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._taken[lane] < self._limit or cancelled.is_set() or self.void)
            if cancelled.is_set():
                return False
            self._taken[lane] += 1
            return True

    def give(self, lane: int | None) -> None:
        if lane is not None:
            with self._changed:
                self._taken[lane] -= 1
                if self._taken[lane] <= 0:
                    del self._taken[lane]
                self._changed.notify_all()

    def drain(self, lane: int, cancelled: threading.Event) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken[lane] or cancelled.is_set() or self.void)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class Link(Protocol):
    credits: Credits

    def send(self, header: Header, packed: Packed | None, cancelled: threading.Event) -> None:
        """Waits for a credit if the header has a lane, and gives up if cancelled meanwhile."""


class LocalLink:
    """To a stage of the same process. Fused stages share their tensors; others get copies, as over a relay."""

    def __init__(self, source: str, receiver: Receiver, relay: RelaySpec, fused: bool) -> None:
        self._source, self._receiver, self._fused = source, receiver, fused
        self.credits = Credits(relay.credits)

    def send(self, header: Header, packed: Packed | None, cancelled: threading.Event) -> None:
        value = None
        if packed is not None:
            relay = self._receiver.relay
            found = packed.tensors if self._fused else [tensors.handed_over(each, relay) for each in packed.tensors]
            value = unpack(packed.body, found)
        if header.lane is None or self.credits.take(header.lane, cancelled):
            self._receiver.deliver(self._source, header, value, functools.partial(self.credits.give, header.lane))


def dial_path(path: str) -> socket.socket:
    sock = ipc.blocking(socket.socket(socket.AF_UNIX))
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


class SocketLink:
    """To another process. A new connection, with new credits and slots, replaces one whose receiver died."""

    def __init__(self, address: str, hello: Hello, dial: Callable[[str], socket.socket] = dial_path) -> None:
        self._address, self._hello, self._dial = address, hello, dial
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._closed = False
        self.credits = Credits(hello.relay.credits)

    def send(self, header: Header, packed: Packed | None, cancelled: threading.Event) -> None:
        # Twice, as a death may show only now. Beyond that, the coordinator ends the request when it sees the death.
        for _ in range(2):
            with suppress(ConnectionError, FileNotFoundError):
                return self._connect().send(header, packed, cancelled)

    def _connect(self) -> "_Connection":
        with self._lock:
            if self._closed:
                raise BrokenPipeError
            if self._connection is None or self._connection.credits.void:
                self._connection = _Connection(self._dial(self._address), self._hello)
                self.credits = self._connection.credits
            return self._connection

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._connection:
            ipc.hang_up(self._connection.sock)
            self._connection.reader.join()


class _Connection:
    def __init__(self, sock: socket.socket, hello: Hello) -> None:
        self.credits = Credits(hello.relay.credits)
        self._outlet = open_outlet(hello.relay)
        self._writing = threading.Lock()
        self.sock = sock
        try:
            ipc.write(self.sock, hello)
        except OSError:
            self.sock.close()
            raise
        self.reader = ipc.spawn("credits", self._read_replies)

    def send(self, header: Header, packed: Packed | None, cancelled: threading.Event) -> None:
        if header.lane is not None and not self.credits.take(header.lane, cancelled):
            return
        try:
            with self._writing:
                if self.credits.void:
                    raise BrokenPipeError
                if packed is not None and packed.tensors:
                    for ticket, fds in self._outlet.put(packed.tensors):
                        ipc.write(self.sock, Frame(header, None, ticket), fds)
                ipc.write(self.sock, Frame(header, packed.body if packed else None))
        except BaseException as error:
            self.credits.give(header.lane)
            if isinstance(error, ConnectionError):
                self.credits.void = True
            raise

    def _read_replies(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                is_credit, number = REPLY.unpack(ipc.exactly(self.sock, REPLY.size))
                (self.credits.give if is_credit else self._outlet.release)(number)
        self.credits.void = True
        self.credits.wake()
        self._outlet.close()
        with self._writing:
            self.sock.close()
