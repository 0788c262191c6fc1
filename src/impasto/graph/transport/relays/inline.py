"""Tensors in the tickets themselves, on the edge's own socket: it needs no library, and no memory in common."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relays.pieces import Assembly, split
from impasto.graph.transport.tensors import Layout

_PIECE = 2**18  # it is copied several times, so it should stay in the cache


class InlineOutlet:
    def __init__(self, sender: RelaySpec) -> None:
        pass

    def put(self, tensors: list[Any]) -> Iterator[tuple[Any, list[int]]]:
        layouts, pieces = split(tensors, _PIECE)
        for number, piece in enumerate(pieces):
            yield (None if number else layouts, b"".join(piece)), []

    def release(self, token: int) -> None:
        pass

    def close(self) -> None:
        pass


class InlineInlet:
    def __init__(
        self, sender: RelaySpec, receiver: RelaySpec, release: Callable[[int], None], gone: Callable[[], bool]
    ) -> None:
        self._assembly = Assembly(_PIECE, receiver)

    def take(self, ticket: Any, fds: list[int]) -> list[Any] | None:
        return self._assembly.add(*msgspec.convert(ticket, tuple[list[Layout] | None, bytes]))

    def close(self) -> None:
        pass
