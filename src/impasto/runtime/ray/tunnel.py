"""Carrying a line between two sockets in different processes of a cluster.

Frames go forward and bytes come back. A frame's descriptors are files in memory, whose contents cross through Ray's
object store and become such files again.
"""

import mmap
import os
import select
import socket
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import ray
from ray.exceptions import RayError

from impasto.runtime import ipc

CHUNK = 8 << 20  # the most that is gathered for one call
_SMALL = 100 << 10  # below this, as with Ray's own arguments, a file goes in the call itself


class StoredFrame(NamedTuple):
    body: bytes
    files: list[Any]  # references into the object store, or the bytes of small ones


class End:
    """Whatever gives something false has found the line hung up."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = ipc.blocking(sock)

    def take(self) -> list[StoredFrame]:
        frames: list[StoredFrame] = []
        size = 0
        more = select.poll()
        more.register(self._sock, select.POLLIN)
        with suppress(EOFError):
            while not frames or (size < CHUNK and more.poll(0)):
                body, fds = ipc.read(self._sock, msgspec.Raw)
                size += len(body) + sum(os.fstat(fd).st_size for fd in fds)
                frames.append(StoredFrame(bytes(body), [_stored(fd) for fd in fds]))
        return frames

    def give(self, frames: list[StoredFrame]) -> bool:
        fetched = iter(ray.get([file for frame in frames for file in frame.files if not isinstance(file, bytes)]))
        for frame in frames:
            contents = [[file if isinstance(file, bytes) else next(fetched)] for file in frame.files]
            try:
                with ipc.memory_files(contents) as fds:
                    ipc.write(self._sock, msgspec.Raw(frame.body), fds)
            except ConnectionError:
                return False
        return True

    def take_replies(self) -> bytes:
        try:
            return self._sock.recv(1 << 16)
        except OSError:
            return b""

    def give_replies(self, data: bytes) -> bool:
        try:
            self._sock.sendall(data)
        except OSError:
            return False
        return True

    def cut(self) -> None:
        ipc.hang_up(self._sock)


class FarEnd:
    """An `End` that an actor holds."""

    def __init__(self, actor: Any, line: str) -> None:
        self._actor, self._line = actor, line

    def take(self) -> list[StoredFrame]:
        return self._call("take") or []

    def give(self, frames: list[StoredFrame]) -> bool:
        return bool(self._call("give", frames))

    def take_replies(self) -> bytes:
        return self._call("take_replies") or b""

    def give_replies(self, data: bytes) -> bool:
        return bool(self._call("give_replies", data))

    def cut(self) -> None:
        with suppress(RayError):  # it has gone with its actor
            self._call("cut")

    def _call(self, method: str, *arguments: Any) -> Any:
        return ray.get(self._actor.on_line.remote(self._line, method, *arguments))


def carry(source: End | FarEnd, sink: End | FarEnd) -> None:
    """Until either hangs up. If it raises, something that was sent may not have arrived."""
    errors: list[Exception] = []

    def carry_back() -> None:
        try:
            while (replies := sink.take_replies()) and source.give_replies(replies):
                pass
        except Exception as error:
            errors.append(error)
        source.cut()

    back = ipc.spawn("line-back", carry_back)
    try:
        while (frames := source.take()) and sink.give(frames):
            del frames  # an idle line would keep them in the store
    finally:
        sink.cut()
        back.join()
    if errors:
        raise errors[0]


def _stored(fd: int) -> Any:
    import numpy as np  # Ray copies an array straight into its store, and out of it not at all

    try:
        if (size := os.fstat(fd).st_size) < _SMALL:
            return os.pread(fd, size, 0)
        return ray.put(np.frombuffer(mmap.mmap(fd, 0, prot=mmap.PROT_READ), np.uint8))
    finally:
        os.close(fd)
