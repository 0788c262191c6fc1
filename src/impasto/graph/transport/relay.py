"""The relay interface, by which an edge's tensors cross between processes.

A back end is a module in `relays`, named as in `relay_backend`, that defines a `Sender` and a `Receiver`. The sender
describes each transfer in control messages, which travel on the edge's socket ahead of the message's body.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from msgspec import Struct

from impasto.errors import RequestError, one_line
from impasto.graph.spec import RelaySpec
from impasto.graph.transport.tensors import Tensor
from impasto.utils.extras import install_hint

# These back ends open ports and take over signals, so they stay out of the program that loads the graph.
_TRANSFER_LIBRARIES = ("nccl", "nixl", "mooncake")


class RelaySender(Protocol):
    """The sending end of one edge's relay. Only one `send` runs at a time."""

    def send(self, tensors: list[Tensor]) -> Iterator[tuple[Struct, list[int]]]:
        """Yield control messages, each with any file descriptors. Each is on the socket before the next is made."""

    def release(self, token: int) -> None:
        """Handle a token by which the receiver acknowledged a control message."""

    def close(self) -> None:
        """Free everything once the receiver is gone, and make a waiting `send` raise BrokenPipeError."""


class Peer(NamedTuple):
    """A relay receiver's view of the sender."""

    spec: RelaySpec
    release: Callable[[int], None]  # passes a token to `RelaySender.release`, and never raises
    disconnected: Callable[[], bool]  # for a `receive` that waits on something other than the edge's socket


class RelayReceiver(Protocol):
    """The receiving end of one edge's relay."""

    def receive(self, control: object, fds: list[int]) -> list[Tensor] | None:
        """Handle one control message, decoded but not yet typed. Return the tensors at the last one of a `send`."""

    def close(self) -> None:
        """Free everything but the tensors that were returned, once the sender is gone."""


def client_backend(backend: str) -> str:
    """Return the back end for edges to and from the client, in a graph that uses `backend`."""
    return "inline" if backend in _TRANSFER_LIBRARIES else backend


def not_installed(backend: str) -> RequestError | None:
    """Return an error if the back end's package extra is missing. Nothing is imported."""
    if backend in ("nixl", "mooncake") and (remedy := install_hint(backend)):
        return RequestError(f"{backend} is not installed; {remedy}, or use shm", "relay_backend")
    return None


def prepare(backend: str) -> None:
    """Import a back end, so that a library that does not load fails the graph's start and not a request."""
    if missing := not_installed(backend):
        raise missing
    try:
        import_backend(backend)
    except (ImportError, OSError) as error:
        remedy = "install what it lacks, or use shm"
        raise RequestError(f"{backend} does not load ({one_line(error)}); {remedy}", "relay_backend") from error


def import_backend(
    backend: str,
) -> tuple[Callable[[RelaySpec], RelaySender], Callable[[RelaySpec, Peer], RelayReceiver]]:
    """Return the constructors of a back end's two ends. Each takes the relay settings of its own stage."""
    module = importlib.import_module(f"impasto.graph.transport.relays.{backend}")
    return module.Sender, module.Receiver
