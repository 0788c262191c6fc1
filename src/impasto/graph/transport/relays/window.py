"""A relay over a library that reads another process's memory.

Each end registers one small window, once: registering every tensor would cost about as much as copying it, and would
open the stage's own memory to the network. The sender fills one half of its window while the other is being read.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import msgspec
import numpy as np

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relays.pieces import Assembly, split
from impasto.graph.transport.relays.pull import Receipts
from impasto.graph.transport.tensors import Layout

_PIECE = 4 * 2**20


class Endpoint(Protocol):
    """A library, started on a host's address with a window registered."""

    address: Any

    def read(self, peer: Any, start: int, size: int, gone: Callable[[], bool]) -> None:
        """From `start` in the memory of the endpoint whose address is `peer`, to the start of this one's window."""

    def close(self) -> None:
        """Nothing touches the window after this."""


Start = Callable[[str, Any], Endpoint]


class WindowSource:
    def __init__(self, start: Start, sender: RelaySpec) -> None:
        self._size = min(sender.slot_bytes, _PIECE)
        self._window = np.zeros((2, self._size), np.uint8)
        endpoint = start(sender.host, self._window)
        self.address, self.close = endpoint.address, endpoint.close

    def offer(self, tensors: list[Any], receipts: Receipts) -> Iterator[Any]:
        layouts, pieces = split(tensors, self._size)
        for number, piece in enumerate(pieces):
            half = self._window[number % 2, : sum(part.size for part in piece)]
            receipts.wait(1)
            if piece:
                np.concatenate(piece, out=half)
            yield None if number else layouts, half.ctypes.data, half.size


class WindowSink:
    def __init__(
        self, start: Start, peer: Any, sender: RelaySpec, receiver: RelaySpec, gone: Callable[[], bool]
    ) -> None:
        self._peer, self._gone = peer, gone
        self._window = np.zeros(min(sender.slot_bytes, _PIECE), np.uint8)
        self._assembly = Assembly(self._window.size, receiver)
        self._endpoint = start(receiver.host, self._window)
        self.close = self._endpoint.close

    def fetch(self, offer: Any) -> list[Any] | None:
        layouts, start, size = msgspec.convert(offer, tuple[list[Layout] | None, int, int])
        if size > self._window.size:
            raise ValueError(f"a piece of {size} bytes does not fit")
        if size:
            self._endpoint.read(self._peer, start, size, self._gone)
        return self._assembly.add(layouts, self._window[:size])
