"""Messages between processes, over Unix sockets.

A frame is a length followed by MessagePack, and may carry file descriptors. Nothing is pickled.
"""

import array
import functools
import os
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, TypeVarTuple, cast

import msgspec

if TYPE_CHECKING:
    from asyncio import StreamReader

    from _typeshed import ReadableBuffer

T = TypeVar("T")
Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")
Args = TypeVarTuple("Args")

_LENGTH = struct.Struct("!Q")
_MAX_LENGTH = 2**40  # past this, the bytes cannot be a length
_FD_SPACE = socket.CMSG_SPACE(4 * 8)  # for 8 descriptors
_decoder_for: Callable[[object], msgspec.msgpack.Decoder[Any]] = functools.cache(msgspec.msgpack.Decoder)


class Message(msgspec.Struct, tag=True, array_like=True):
    """The base of messages. Each is tagged with its class's name, so that a union of them can be decoded."""


class Channel(Generic[Incoming, Outgoing]):
    """One end of a socket that carries typed messages. Any thread may send, and one thread receives."""

    def __init__(self, sock: socket.socket, incoming: type[Incoming] | UnionType) -> None:
        """`incoming` is the type that received messages are decoded as, usually a union of `Message` classes."""
        self.sock, self._incoming = sock, incoming
        self._sending = threading.Lock()

    def send(self, message: Outgoing, *buffers: "ReadableBuffer") -> None:
        """Send a message, and then any raw buffers. If the peer is gone they are dropped: the receiver reports that."""
        with self._sending:
            try:
                self.sock.sendall(frame(message))
                for buffer in buffers:
                    self.sock.sendall(buffer)
            except OSError:
                hang_up(self.sock, socket.SHUT_WR)  # nothing may follow half a frame

    def receive(self) -> Incoming:
        """Wait for the next message. Raises EOFError once the peer is gone."""
        return read(self.sock, self._incoming)[0]

    def dispatch(self, handler: Callable[[Incoming], object]) -> None:
        """Call `handler` with each message until the peer is gone. No message is kept while waiting for the next."""
        with suppress(EOFError):
            while True:
                handler(self.receive())


def frame(message: object) -> bytearray:
    buffer = bytearray(_LENGTH.size)
    msgspec.msgpack.Encoder().encode_into(message, buffer, _LENGTH.size)
    _LENGTH.pack_into(buffer, 0, len(buffer) - _LENGTH.size)
    return buffer


def write(sock: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    data = memoryview(frame(message))
    sent = socket.send_fds(sock, [data[:1]], fds) if fds else 0
    sock.sendall(data[sent:])


def read(sock: socket.socket, message_type: type[T] | UnionType | None = None) -> tuple[T, list[int]]:
    """Return the next message and its descriptors. Raises EOFError once the peer is gone, ValueError if malformed."""
    fds = array.array("i")
    try:
        head, ancillary, _, _ = sock.recvmsg(_LENGTH.size, _FD_SPACE)
        for _, _, data in ancillary:
            fds.frombytes(data)
        (length,) = _LENGTH.unpack(head + exactly(sock, _LENGTH.size - len(head)))
        if length > _MAX_LENGTH:
            raise ValueError(f"a frame cannot be {length} bytes long")
        return _decoder_for(message_type or object).decode(exactly(sock, length)), list(fds)
    except Exception as error:
        for fd in fds:
            os.close(fd)
        if isinstance(error, OSError | EOFError):
            raise EOFError from None
        if isinstance(error, RecursionError):
            raise ValueError("a frame is nested too deeply") from None
        raise


async def read_async(reader: "StreamReader", message_type: type[T] | UnionType) -> T:
    """Return the next message of an asyncio stream. Raises EOFError once the peer is gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return cast(T, _decoder_for(message_type).decode(await reader.readexactly(length)))
    except ConnectionError:
        raise EOFError from None


def exactly(sock: socket.socket, size: int) -> bytearray:
    """Read exactly `size` bytes, or raise EOFError."""
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := sock.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data


def nameless_file() -> int:
    """Open a file that has no path, in memory where the system allows."""
    if sys.platform == "linux":
        return os.memfd_create("impasto-slot")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@contextmanager
def memory_files(contents: Sequence[Sequence["ReadableBuffer"]]) -> Iterator[list[int]]:
    """Write each list of buffers to a file without a path, and yield the descriptors, to send with a frame."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(nameless_file(), "wb")) for _ in contents]
        for file, buffers in zip(files, contents, strict=True):
            file.writelines(buffers)
            file.flush()
        yield [file.fileno() for file in files]


def blocking(sock: socket.socket) -> socket.socket:
    """Undo any default timeout that the host program has set."""
    sock.settimeout(None)
    return sock


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    return blocking(ours), blocking(theirs)


def hang_up(sock: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Shut a socket down, if it is still open. Unlike closing, this wakes the threads that wait on it."""
    with suppress(OSError):
        sock.shutdown(how)


def spawn(name: str, target: Callable[[*Args], object], *args: *Args) -> threading.Thread:
    """Start a daemon thread."""
    thread = threading.Thread(target=target, args=args, name=f"impasto-{name}", daemon=True)
    thread.start()
    return thread
