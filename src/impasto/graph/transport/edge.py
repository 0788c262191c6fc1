"""The two ends of an edge, `EdgeSender` and `EdgeListener`, with credit-based flow control.

A message takes a credit from its flow, and the receiver returns the credit when it is ready for more. All payloads on
an edge share one flow. Each request's chunks have their own, so that a stalled stream blocks no other.
"""

import functools
import select
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Literal, Protocol

from msgspec import Struct, structs

from impasto.graph.spec import CLIENT, RelaySpec
from impasto.graph.transport.codec import Packed, unpack
from impasto.graph.transport.relay import Peer, RelayReceiver, client_backend, import_backend
from impasto.graph.transport.tensors import Tensor, copy_for
from impasto.runtime import ipc
from impasto.runtime.ray import peers

# Every edge sends a message for every request, so that no stage waits forever. A `next` edge sends "payload" or "skip".
# A stream closes with "end", "cut" (stream_done_to_fn left the target out) or "unused" (the source never ran).
Kind = Literal["request", "payload", "skip", "chunk", "end", "cut", "unused"]
PAYLOAD_FLOW = 0
REPLY = struct.Struct("!?q")  # receiver to sender: (True, a flow whose credit returns) or (False, a relay token)
Ack = Callable[[], None]  # returns a message's credit to its sender


class Header(Struct, array_like=True, frozen=True):
    """The kind of a message, and the request that it belongs to."""

    kind: Kind
    number: int  # the request's sequence number, from 1
    request_id: str
    flow: int | None = None  # None if the message needs no credit


class Frame(Struct, array_like=True):
    """One write on an edge's socket: a relay's control message, or the body that completes a message."""

    header: Header
    body: bytes | None
    control: object = None  # a relay's struct, which is typed again by the relay's receiver


class Hello(Struct):
    """The first message on a connection: the edge's two stages, and the sender's relay settings."""

    source: str
    target: str
    relay: RelaySpec

    def __post_init__(self) -> None:
        if CLIENT in (self.source, self.target):
            self.relay = structs.replace(self.relay, backend=client_backend(self.relay.backend))


class MessageHandler(Protocol):
    """The consumer of an edge's messages: a stage's runner, or the coordinator for the client."""

    relay: RelaySpec

    def deliver(self, source: str, header: Header, value: object, ack: Ack) -> None:
        """Accept a message, and call `ack` exactly once, now or later."""

    def fail(self, number: int, error: BaseException) -> None:
        """Fail the request whose message could not be received."""


class Credits:
    """The credits of one edge: at most `limit` unacknowledged messages in each flow."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._in_use: Counter[int] = Counter()
        self._changed = threading.Condition()
        self.closed = False  # the receiver is gone

    def take(self, flow: int, cancelled: threading.Event) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._in_use[flow] < self._limit or cancelled.is_set() or self.closed)
            if cancelled.is_set():
                return False
            self._in_use[flow] += 1
            return True

    def give(self, flow: int | None) -> None:
        if flow is not None:
            with self._changed:
                self._in_use[flow] -= 1
                if self._in_use[flow] <= 0:
                    del self._in_use[flow]
                self._changed.notify_all()

    def drain(self, flow: int, cancelled: threading.Event) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_use[flow] or cancelled.is_set() or self.closed)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class EdgeSender(Protocol):
    """The sending end of an edge."""

    credits: Credits

    def send(self, header: Header, packed: Packed | None, cancelled: threading.Event) -> None:
        """Send a message. If it has a flow, wait for a credit first, and drop it if cancelled meanwhile."""


class LocalEdgeSender:
    """Sends to a stage in the same process. Fused stages share tensors; others get copies, as over a relay."""

    def __init__(self, source: str, handler: MessageHandler, relay: RelaySpec, fused: bool) -> None:
        self._source, self._handler, self._fused = source, handler, fused
        self.credits = Credits(relay.credits)

    def send(self, header: Header, packed: Packed | None, cancelled: threading.Event) -> None:
        value = None
        if packed is not None:
            relay = self._handler.relay
            tensors = packed.tensors if self._fused else [copy_for(each, relay) for each in packed.tensors]
            value = unpack(packed.body, tensors)
        if header.flow is None or self.credits.take(header.flow, cancelled):
            self._handler.deliver(self._source, header, value, functools.partial(self.credits.give, header.flow))


def dial_path(path: str) -> socket.socket:
    sock = ipc.blocking(socket.socket(socket.AF_UNIX))
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


class SocketEdgeSender:
    """Sends to another process. If that process dies, it reconnects with fresh credits and a fresh relay."""

    def __init__(self, address: str, hello: Hello, dial: Callable[[str], socket.socket] = dial_path) -> None:
        self._address, self._hello, self._dial = address, hello, dial
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._closed = False
        self.credits = Credits(hello.relay.credits)

    def send(self, header: Header, packed: Packed | None, cancelled: threading.Event) -> None:
        # Retry once, as the receiver's exit may show only now. After that, the coordinator fails the request.
        for _ in range(2):
            with suppress(ConnectionError, FileNotFoundError):
                return self._connect().send(header, packed, cancelled)

    def _connect(self) -> "_Connection":
        with self._lock:
            if self._closed:
                raise BrokenPipeError
            if self._connection is None or self._connection.credits.closed:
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
        make_sender, _ = import_backend(hello.relay.backend)
        self._relay = make_sender(hello.relay)
        self._write_lock = threading.Lock()
        self.sock = sock
        try:
            ipc.write(self.sock, hello)
        except OSError:
            self.sock.close()
            raise
        self.reader = ipc.spawn("credits", self._read_replies)

    def send(self, header: Header, packed: Packed | None, cancelled: threading.Event) -> None:
        if header.flow is not None and not self.credits.take(header.flow, cancelled):
            return
        try:
            with self._write_lock:
                if self.credits.closed:
                    raise BrokenPipeError
                if packed is not None and packed.tensors:
                    for control, fds in self._relay.send(packed.tensors):
                        ipc.write(self.sock, Frame(header, None, control), fds)
                ipc.write(self.sock, Frame(header, packed.body if packed else None))
        except BaseException as error:
            self.credits.give(header.flow)
            if isinstance(error, ConnectionError):
                self.credits.closed = True
            raise

    def _read_replies(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                is_credit, number = REPLY.unpack(ipc.exactly(self.sock, REPLY.size))
                (self.credits.give if is_credit else self._relay.release)(number)
        self.credits.closed = True
        self.credits.wake()
        self._relay.close()
        with self._write_lock:
            self.sock.close()


class EdgeListener:
    """Accepts a process's incoming edges, and reads each on its own thread.

    With no `listener`, connections come through the Ray tunnel for as long as the process lives.
    """

    def __init__(self, listener: socket.socket | None, handlers: Mapping[str, MessageHandler]) -> None:
        self._listener, self._handlers = listener, handlers
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._closed = False
        self._acceptor = ipc.spawn("edges", self._accept)

    def close(self) -> None:
        assert self._listener
        self._closed = True
        with socket.socket(socket.AF_UNIX) as wakeup, suppress(OSError):
            wakeup.connect(self._listener.getsockname())  # not every system wakes `accept` at a shutdown
        ipc.hang_up(self._listener)
        self._acceptor.join()
        for sock, reader in list(self._readers.items()):
            ipc.hang_up(sock)
            if reader is not threading.current_thread():
                reader.join(5)  # it may be inside a client's listener

    def _accept(self) -> None:
        while not self._closed:
            try:
                sock = ipc.blocking(self._listener.accept()[0] if self._listener else peers.accept())
            except EOFError:
                return
            except OSError:
                time.sleep(0 if self._closed else 0.1)  # out of file descriptors; try again
                continue
            self._readers[sock] = threading.Thread(None, self._read, "impasto-graph-edge", (sock,), daemon=True)
            self._readers[sock].start()

    def _read(self, sock: socket.socket) -> None:
        try:
            hello: Hello = ipc.read(sock, Hello)[0]
            handler = self._handlers[hello.target]
            sender = Peer(hello.relay, functools.partial(_reply, sock, False), functools.partial(_disconnected, sock))
            _, make_receiver = import_backend(hello.relay.backend)
            with closing(make_receiver(handler.relay, sender)) as relay:
                while True:
                    _receive(sock, hello.source, relay, handler)
        except (EOFError, KeyError, ValueError, MemoryError):  # the sender is gone, or is not part of this graph
            pass
        finally:
            sock.close()
            del self._readers[sock]


def _receive(sock: socket.socket, source: str, relay: RelayReceiver, handler: MessageHandler) -> None:
    """Receive one message. As a separate function, it leaves no local that pins shared memory on an idle edge."""
    tensors: list[Tensor] = []
    failure: Exception | None = None
    frame, fds = ipc.read(sock, Frame)
    while frame.control is not None:
        try:
            tensors = relay.receive(frame.control, fds) or []
        except Exception as error:  # such as out of memory: only this request fails
            failure = failure or error
        frame, fds = ipc.read(sock, Frame)
    ack = functools.partial(_reply, sock, True, frame.header.flow)
    try:
        if failure:
            raise failure
        value = None if frame.body is None else unpack(frame.body, tensors)
    except Exception as error:
        ack()
        handler.fail(frame.header.number, error)
    else:
        handler.deliver(source, frame.header, value, ack)


def _disconnected(sock: socket.socket) -> bool:
    """Whether the peer has closed the socket, even if unread data remains."""
    poller = select.poll()
    poller.register(sock, getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poller.poll(0))


def _reply(sock: socket.socket, is_credit: bool, number: int | None) -> None:
    # One small write is atomic. A lock could deadlock, as the garbage collector may call this at any point.
    if number is not None:
        with suppress(OSError):
            sock.send(REPLY.pack(is_credit, number))
