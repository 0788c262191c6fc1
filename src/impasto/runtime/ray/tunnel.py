"""A tunnel joins two Unix sockets in different processes of a cluster, by way of Ray calls.

Frames go forward and bytes come back. A frame's descriptors are files in memory, whose contents cross through Ray's
object store and become such files again.
"""

import mmap
import os
import select
import socket
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import msgspec
import ray
from ray.exceptions import RayError

from impasto.runtime import ipc

StoredFile: TypeAlias = "bytes | ray.ObjectRef[Any]"

MAX_BATCH_BYTES = 8 << 20  # reading for one Ray call stops here
_INLINE_BYTES = 100 << 10  # below this, as with Ray's own arguments, a file goes in the call itself


class StoredFrame(NamedTuple):
    """A frame on its way through Ray, with the contents of its files in place of their descriptors."""

    body: bytes
    files: list[StoredFile]


class LocalEnd:
    """The end of a tunnel whose socket is in this process. An empty or false result means that it is shut down."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = ipc.blocking(sock)

    def read_frames(self) -> list[StoredFrame]:
        """Wait for one frame, and add those that are ready behind it."""
        frames: list[StoredFrame] = []
        size = 0
        readable = select.poll()
        readable.register(self._sock, select.POLLIN)
        with suppress(EOFError):
            while not frames or (size < MAX_BATCH_BYTES and readable.poll(0)):
                body, fds = ipc.read(self._sock, msgspec.Raw)
                size += len(body) + sum(os.fstat(fd).st_size for fd in fds)
                frames.append(StoredFrame(bytes(body), [_store(fd) for fd in fds]))
        return frames

    def write_frames(self, frames: list[StoredFrame]) -> bool:
        fetched = iter(ray.get([file for frame in frames for file in frame.files if not isinstance(file, bytes)]))
        for frame in frames:
            contents = [[file if isinstance(file, bytes) else next(fetched)] for file in frame.files]
            try:
                with ipc.memory_files(contents) as fds:
                    ipc.write(self._sock, msgspec.Raw(frame.body), fds)
            except ConnectionError:
                return False
        return True

    def read_replies(self) -> bytes:
        try:
            return self._sock.recv(1 << 16)
        except OSError:
            return b""

    def write_replies(self, data: bytes) -> bool:
        try:
            self._sock.sendall(data)
        except OSError:
            return False
        return True

    def shut_down(self) -> None:
        ipc.hang_up(self._sock)


class RemoteEnd:
    """A proxy for a `LocalEnd` that a launcher actor holds."""

    def __init__(self, actor: Any, tunnel_id: str) -> None:
        self._actor, self._tunnel_id = actor, tunnel_id

    def read_frames(self) -> list[StoredFrame]:
        return self._call("read_frames") or []

    def write_frames(self, frames: list[StoredFrame]) -> bool:
        return bool(self._call("write_frames", frames))

    def read_replies(self) -> bytes:
        return self._call("read_replies") or b""

    def write_replies(self, data: bytes) -> bool:
        return bool(self._call("write_replies", data))

    def shut_down(self) -> None:
        with suppress(RayError):  # the socket has gone with its actor
            self._call("shut_down")

    def _call(self, method: str, *arguments: object) -> Any:
        return ray.get(self._actor.call_tunnel.remote(self._tunnel_id, method, *arguments))


def pump(source: LocalEnd | RemoteEnd, sink: LocalEnd | RemoteEnd) -> None:
    """Copy frames to `sink` and replies to `source` until either is shut down. If this raises, data may be lost."""
    errors: list[Exception] = []

    def pump_replies() -> None:
        try:
            while (replies := sink.read_replies()) and source.write_replies(replies):
                pass
        except Exception as error:
            errors.append(error)
        source.shut_down()

    replier = ipc.spawn("tunnel-replies", pump_replies)
    try:
        while (frames := source.read_frames()) and sink.write_frames(frames):
            del frames  # an idle tunnel would keep their files in the object store
    finally:
        sink.shut_down()
        replier.join()
    if errors:
        raise errors[0]


def _store(fd: int) -> StoredFile:
    import numpy as np  # Ray copies an array straight into its store, and reads it there without a copy

    try:
        if (size := os.fstat(fd).st_size) < _INLINE_BYTES:
            return os.pread(fd, size, 0)
        return ray.put(np.frombuffer(mmap.mmap(fd, 0, prot=mmap.PROT_READ), np.uint8))
    finally:
        os.close(fd)
