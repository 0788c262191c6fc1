"""The relay on a Ray cluster, through its object store.

Each piece is a file in memory that goes with its ticket. The actor that keeps this process puts it in the store, and
the receiver's actor takes it out (`runtime/ray/tunnel.py`). So a stage's own environment needs no Ray.
"""

import mmap
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relays.pieces import Assembly, split
from impasto.graph.transport.tensors import Layout
from impasto.runtime import ipc

_PIECE = 8 * 2**20
_UNDER_WAY = 3 * _PIECE  # an edge's share of the store


class StoreOutlet:
    def __init__(self, sender: RelaySpec) -> None:
        self._size = min(sender.slot_bytes, _PIECE)
        self._room = threading.Semaphore(_UNDER_WAY // self._size)
        self._closed = False

    def put(self, tensors: list[Any]) -> Iterator[tuple[Any, list[int]]]:
        layouts, pieces = split(tensors, self._size)
        for number, piece in enumerate(pieces):
            with ipc.memory_files([piece] if piece else []) as fds:
                self._room.acquire()
                if self._closed:
                    self._room.release()
                    raise BrokenPipeError
                yield [None if number else layouts], fds

    def release(self, token: int) -> None:
        self._room.release()

    def close(self) -> None:
        self._closed = True
        self._room.release()


class StoreInlet:
    def __init__(
        self, sender: RelaySpec, receiver: RelaySpec, release: Callable[[int], None], gone: Callable[[], bool]
    ) -> None:
        self._assembly, self._release = Assembly(min(sender.slot_bytes, _PIECE), receiver), release

    def take(self, ticket: Any, fds: list[int]) -> list[Any] | None:
        try:
            (layouts,) = msgspec.convert(ticket, tuple[list[Layout] | None])
            return self._assembly.add(layouts, mmap.mmap(fds[0], 0, prot=mmap.PROT_READ) if fds else b"")
        finally:
            for fd in fds:
                os.close(fd)
            self._release(0)

    def close(self) -> None:
        pass
