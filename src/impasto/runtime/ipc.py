"""Frames on a Unix socket: a length, then MessagePack, with any file descriptors beside them."""

import array
import os
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import msgspec

LENGTH = struct.Struct("!Q")
_LONGEST = 2**40  # past this, the bytes are not a length
_ROOM = socket.CMSG_SPACE(4 * 8)


def frame(message: Any) -> bytearray:
    buffer = bytearray(LENGTH.size)
    msgspec.msgpack.Encoder().encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer


def write(sock: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    data = memoryview(frame(message))
    sent = socket.send_fds(sock, [data[:1]], fds) if fds else 0
    sock.sendall(data[sent:])


def read(sock: socket.socket, kind: Any = Any) -> tuple[Any, list[int]]:
    """The next message, as a `kind`. Raises EOFError once the other end is gone, and ValueError for nonsense."""
    fds = array.array("i")
    try:
        head, extras, _, _ = sock.recvmsg(LENGTH.size, _ROOM)
        for _, _, data in extras:
            fds.frombytes(data)
        (length,) = LENGTH.unpack(head + exactly(sock, LENGTH.size - len(head)))
        if length > _LONGEST:
            raise ValueError(f"a frame cannot be {length} bytes long")
        return msgspec.msgpack.decode(exactly(sock, length), type=kind), list(fds)
    except Exception as error:
        for fd in fds:
            os.close(fd)
        if isinstance(error, OSError | EOFError):
            raise EOFError from None
        if isinstance(error, RecursionError):
            raise ValueError("a frame is nested too deeply") from None
        raise


def exactly(sock: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := sock.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data


def nameless_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("impasto-slot")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@contextmanager
def memory_files(contents: Sequence[Sequence[Any]]) -> Iterator[list[int]]:
    """Descriptors to send with a frame: a file for each list of buffers."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(nameless_file(), "wb")) for _ in contents]
        for file, buffers in zip(files, contents, strict=True):
            for buffer in buffers:
                file.write(buffer)
            file.flush()
        yield [file.fileno() for file in files]


def blocking(sock: socket.socket) -> socket.socket:
    """Undo any default time-out of the host program."""
    sock.settimeout(None)
    return sock


def hang_up(sock: socket.socket) -> None:
    """Unlike closing, this wakes the threads that wait on the socket."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def spawn(name: str, target: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"impasto-{name}", daemon=True)
    thread.start()
    return thread
