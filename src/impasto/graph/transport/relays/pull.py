"""What the transfer libraries' relays share: the sender offers, the receiver fetches, and each ticket gets a receipt.

A `put` ends only when all has been fetched, so a message that was sent outlives its sender. The sender waits for
receipts and never inside a library, so it sees a death at once. After any failure the request fails at the receiver,
and both ends start afresh with the next message.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from impasto.errors import GenerationError, one_line
from impasto.graph.spec import RelaySpec

PATIENCE = 60  # seconds for one piece to cross
_FETCHED, _FAILED = 0, 1


class Receipts:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due = 0
        self.failed = self.closed = False

    def expect(self) -> None:
        with self._changed:
            self._due += 1

    def add(self, token: int) -> None:
        with self._changed:
            self._due -= 1
            self.failed |= token == _FAILED
            self._changed.notify_all()

    def wait(self, due: int = 0) -> None:
        """Until at most `due` tickets have no receipt."""
        with self._changed:
            self._changed.wait_for(lambda: self._due <= due or self.closed)
        if self.closed:
            raise BrokenPipeError
        if self.failed:
            raise GenerationError("the receiver could not fetch")

    def settle(self) -> None:
        """Wait out what a failure left."""
        with self._changed:
            self._changed.wait_for(lambda: not self._due or self.closed)
            self.failed = False

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()


class Source(Protocol):
    address: Any  # plain data, from which the sink is built

    def offer(self, tensors: list[Any], receipts: Receipts) -> Iterator[Any]:
        """Yield plain data for `fetch`. Memory that was offered must stay as it is until its receipt."""

    def close(self) -> None: ...


class Sink(Protocol):
    def fetch(self, offer: Any) -> list[Any] | None:
        """The tensors, at the last offer of a message."""

    def close(self) -> None: ...


class PullOutlet:
    """The library is started by the first tensor, as many edges never carry one."""

    def __init__(self, make: Callable[[RelaySpec], Source], sender: RelaySpec) -> None:
        self._make, self._sender = make, sender
        self._source: Source | None = None
        self._receipts = Receipts()
        self._using = threading.Lock()

    def put(self, tensors: list[Any]) -> Iterator[tuple[Any, list[int]]]:
        with self._using:
            for ticket in self._tickets(tensors):
                self._receipts.expect()
                yield ticket, []

    def _tickets(self, tensors: list[Any]) -> Iterator[tuple[str, Any]]:
        receipts = self._receipts
        try:
            receipts.wait()
            if self._source is None:
                self._source = self._make(self._sender)
                yield "open", self._source.address
                receipts.wait()
            for offer in self._source.offer(tensors, receipts):
                yield "fetch", offer
            receipts.wait()
            return
        except Exception as error:
            if receipts.closed:
                raise BrokenPipeError from None
            cause = one_line(error)
        self._drop()
        # Not raised here: the receiver may hold part of the message, or its death may be the cause.
        yield "fail", cause
        receipts.settle()

    def release(self, token: int) -> None:
        self._receipts.add(token)

    def close(self) -> None:
        self._receipts.close()
        with self._using:
            self._drop()

    def _drop(self) -> None:
        source, self._source = self._source, None
        if source:
            source.close()


class PullInlet:
    def __init__(
        self,
        make: Callable[[Any, RelaySpec, RelaySpec, Callable[[], bool]], Sink],
        sender: RelaySpec,
        receiver: RelaySpec,
        release: Callable[[int], None],
        gone: Callable[[], bool],
    ) -> None:
        self._make, self._sender, self._receiver, self._release, self._gone = make, sender, receiver, release, gone
        self._sink: Sink | None = None

    def take(self, ticket: Any, fds: list[int]) -> list[Any] | None:
        try:
            found = self._obey(*ticket)
        except Exception as error:
            self.close()
            self._release(_FAILED)
            raise GenerationError(f"the {self._sender.backend} relay failed: {one_line(error)}") from error
        self._release(_FETCHED)
        return found

    def _obey(self, kind: str, detail: Any) -> list[Any] | None:
        if self._gone():  # a library would go on calling at its address
            raise EOFError("the sender is gone")
        if kind == "open":
            self._sink = self._make(detail, self._sender, self._receiver, self._gone)
            return None
        if kind == "fetch" and self._sink:
            return self._sink.fetch(detail)
        raise GenerationError(detail if kind == "fail" else "an earlier piece was lost")

    def close(self) -> None:
        sink, self._sink = self._sink, None
        if sink:
            sink.close()
