"""The interface by which tensors cross between processes. A back end is an outlet, an inlet and a row in `BACKENDS`."""

import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

from impasto.errors import RequestError, one_line
from impasto.graph.spec import RelaySpec

BACKENDS = {"shm": ("impasto.graph.relays.shm:SlotOutlet", "impasto.graph.relays.shm:SlotInlet")}


class Outlet(Protocol):
    """The sending end of one edge, built from the sender's RelaySpec. One `put` runs at a time."""

    def put(self, tensors: list[Any]) -> Iterator[tuple[Any, list[int]]]:
        """Yield tickets (plain data), each with any file descriptors. Each reaches `take` before the next is made."""

    def release(self, token: int) -> None:
        """The inlet has finished with something."""

    def close(self) -> None:
        """The receiver is gone: free everything, and make a waiting `put` raise BrokenPipeError."""


class Inlet(Protocol):
    """The receiving end, built from the sender's RelaySpec, the receiver's, and a way to the outlet's `release`.

    That way raises nothing. `gone()` says whether the sender has hung up, for a `take` that waits on something else.
    """

    def take(self, ticket: Any, fds: list[int]) -> list[Any] | None:
        """The tensors, at the last ticket of a `put`."""

    def close(self) -> None:
        """The sender is gone: free all but the tensors that were taken."""


def refusal(backend: str) -> RequestError | None:
    """Why it cannot run here, as far as that is known without importing it."""
    return None if backend in BACKENDS else RequestError(f"{backend} cannot run yet; use shm", "relay_backend")


def prepare(backend: str) -> None:
    """Import it, so that a library that does not load fails the graph's start and not a request."""
    try:
        pkgutil.resolve_name(BACKENDS[backend][0])
    except (ImportError, OSError) as error:
        raise RequestError(f"{backend} does not load ({one_line(error)}); install it again", "relay_backend") from error


def open_outlet(sender: RelaySpec) -> Outlet:
    return cast(Outlet, pkgutil.resolve_name(BACKENDS[sender.backend][0])(sender))


def open_inlet(
    sender: RelaySpec, receiver: RelaySpec, release: Callable[[int], None], gone: Callable[[], bool]
) -> Inlet:
    return cast(Inlet, pkgutil.resolve_name(BACKENDS[sender.backend][1])(sender, receiver, release, gone))
