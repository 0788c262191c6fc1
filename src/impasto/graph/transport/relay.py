"""The interface by which tensors cross between processes. A back end is an outlet, an inlet and a row in `BACKENDS`."""

import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, cast

import msgspec

from impasto.errors import RequestError, one_line
from impasto.graph.spec import CLIENT, RelaySpec
from impasto.utils.extras import cure_for


class Backend(NamedTuple):
    outlet: str  # in impasto.graph.transport.relays
    inlet: str
    extra: str | None = None
    for_client: str | None = None  # what serves the client's edges in its place


# The transfer libraries open ports and take over signals, so they stay out of the program that loads the graph.
BACKENDS = {
    "shm": Backend("shm:SlotOutlet", "shm:SlotInlet"),
    "inline": Backend("inline:InlineOutlet", "inline:InlineInlet"),
    "ray": Backend("ray:StoreOutlet", "ray:StoreInlet"),
    "nccl": Backend("nccl:outlet", "nccl:inlet", for_client="inline"),
    "nixl": Backend("nixl:outlet", "nixl:inlet", "nixl", "inline"),
    "mooncake": Backend("mooncake:outlet", "mooncake:inlet", "mooncake", "inline"),
}


class RelaySender(Protocol):
    """The sending end of one edge, built from the sender's RelaySpec. One `put` runs at a time."""

    def put(self, tensors: list[Any]) -> Iterator[tuple[Any, list[int]]]:
        """Yield tickets (plain data), each with any file descriptors. Each reaches `take` before the next is made."""

    def release(self, token: int) -> None:
        """The inlet has finished with something."""

    def close(self) -> None:
        """The receiver is gone: free everything, and make a waiting `put` raise BrokenPipeError."""


class RelayReceiver(Protocol):
    """The receiving end, built from the sender's RelaySpec, the receiver's, and a way to the outlet's `release`.

    That way raises nothing. `gone()` says whether the sender has hung up, for a `take` that waits on something else.
    """

    def take(self, ticket: Any, fds: list[int]) -> list[Any] | None:
        """The tensors, at the last ticket of a `put`."""

    def close(self) -> None:
        """The sender is gone: free all but the tensors that were taken."""


def for_client(backend: str) -> str:
    return BACKENDS[backend].for_client or backend


def of_edge(sender: RelaySpec, source: str, target: str) -> RelaySpec:
    return msgspec.structs.replace(sender, backend=for_client(sender.backend)) if CLIENT in (source, target) else sender


def refusal(backend: str) -> RequestError | None:
    """Why it cannot run here, as far as that is known without importing it."""
    if (extra := BACKENDS[backend].extra) and (cure := cure_for(extra)):
        return RequestError(f"{backend} is not installed; {cure}, or use shm", "relay_backend")
    return None


def prepare(backend: str) -> None:
    """Import it, so that a library that does not load fails the graph's start and not a request."""
    if missing := refusal(backend):
        raise missing
    try:
        _resolve(BACKENDS[backend].outlet)
    except (ImportError, OSError) as error:
        cure = "install what it lacks, or use shm"
        raise RequestError(f"{backend} does not load ({one_line(error)}); {cure}", "relay_backend") from error


def open_outlet(sender: RelaySpec) -> RelaySender:
    return cast(RelaySender, _resolve(BACKENDS[sender.backend].outlet)(sender))


def open_inlet(
    sender: RelaySpec, receiver: RelaySpec, release: Callable[[int], None], gone: Callable[[], bool]
) -> RelayReceiver:
    return cast(RelayReceiver, _resolve(BACKENDS[sender.backend].inlet)(sender, receiver, release, gone))


def _resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"impasto.graph.transport.relays.{name}")
