"""The interface by which tensors cross between processes. A back end is an outlet, an inlet and a row in `BACKENDS`."""

import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

from impasto.graph.spec import RelaySpec

BACKENDS = {"shm": ("impasto.graph.shm:SlotOutlet", "impasto.graph.shm:SlotInlet")}


class Outlet(Protocol):
    """The sending end of one edge, built from the sender's RelaySpec. One `put` runs at a time."""

    def put(self, tensors: list[Any]) -> Iterator[tuple[Any, list[int]]]:
        """Yield tickets (plain data), each with any file descriptors. Each reaches `take` before the next is made."""

    def release(self, token: int) -> None:
        """The inlet has finished with something."""

    def close(self) -> None:
        """The receiver is gone: free everything, and make a waiting `put` raise BrokenPipeError."""


class Inlet(Protocol):
    """The receiving end, built from the sender's RelaySpec, the receiver's, and a way to the outlet's `release`."""

    def take(self, ticket: Any, fds: list[int]) -> list[Any] | None:
        """The tensors, at the last ticket of a `put`."""


def open_outlet(sender: RelaySpec) -> Outlet:
    return cast(Outlet, pkgutil.resolve_name(BACKENDS[sender.backend][0])(sender))


def open_inlet(sender: RelaySpec, receiver: RelaySpec, release: Callable[[int], None]) -> Inlet:
    return cast(Inlet, pkgutil.resolve_name(BACKENDS[sender.backend][1])(sender, receiver, release))
