"""The bytes of a message's tensors, end to end, in pieces that both ends of an edge cut alike."""

from collections import deque
from typing import Any

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.tensors import Layout, from_bytes, to_bytes

Piece = list[Any]  # views of flat arrays


def split(tensors: list[Any], size: int) -> tuple[list[Layout], list[Piece]]:
    """At least one piece, even of no bytes."""
    layouts, flats = zip(*map(to_bytes, tensors), strict=True)
    return list(layouts), _cut(list(flats), size)


def _cut(flats: list[Any], size: int) -> list[Piece]:
    pieces: list[Piece] = [[]]
    room = size
    for rest in flats:
        while rest.size:
            if not room:
                pieces.append([])
                room = size
            part, rest = rest[:room], rest[room:]
            pieces[-1].append(part)
            room -= part.size
    return pieces


class Assembly:
    """The inverse of `split`, for one message after another."""

    def __init__(self, size: int, receiver: RelaySpec) -> None:
        self._size, self._receiver = size, receiver
        self._layouts: list[Layout] = []
        self._flats: list[Any] = []
        self._missing: deque[Piece] = deque()

    def add(self, layouts: list[Layout] | None, data: Any) -> list[Any] | None:
        """`layouts` come with a message's first piece, and its last gives the tensors. `data` is copied."""
        import numpy as np

        if layouts is not None:
            self._missing.clear()
            self._layouts, self._flats = layouts, [np.empty(layout.size, np.uint8) for layout in layouts]
            self._missing.extend(_cut(self._flats, self._size))
        rest = np.frombuffer(data, np.uint8)
        for part in self._missing.popleft():
            part[:], rest = rest[: part.size], rest[part.size :]
        if self._missing:
            return None
        flats, self._flats = self._flats, []
        return [from_bytes(layout, flat, self._receiver) for layout, flat in zip(self._layouts, flats, strict=True)]
