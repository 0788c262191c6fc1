"""The client's hold on one request."""

import logging
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

from impasto.errors import CancelledError, GenerationError
from impasto.graph.transport.link import Ack

_log = logging.getLogger("impasto.graph")
_reading = threading.local()  # the handle that this thread last took a chunk from


class DeadlineError(GenerationError, TimeoutError):
    """The request ran past its `timeout`, and was stopped."""


class Chunk(NamedTuple):
    stage: str
    data: Any


class Handle:
    """Safe to use from any thread. Iterating gives the chunks, and then raises the request's error if it has one."""

    def __init__(self, end: Callable[[BaseException], bool], listener: Callable[[Chunk], object] | None) -> None:
        self.id = uuid.uuid4().hex
        self._end, self._listener = end, listener
        self._future: futures.Future[Any] = futures.Future()
        self._changed = threading.Condition()
        self._listening = threading.Lock()
        self._chunks: deque[Chunk] = deque()
        self._acks: deque[Ack] = deque()  # of the newest chunks
        self._paced = False  # someone is iterating, so the stage waits for them
        self._over = False

    def done(self) -> bool:
        return self._future.done()

    def cancel(self) -> bool:
        """Stop the request in every stage. False if it had already ended otherwise."""
        self._end(CancelledError(f"request {self.id} was cancelled"))
        return isinstance(self._future.exception(), CancelledError)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result. After this call's own TimeoutError the request goes on."""
        _turn_to(None)
        self._unpace()
        return self._future.result(timeout)

    def add_done_callback(self, callback: Callable[["Handle"], object]) -> None:
        """Called once, at the end, on one of the graph's threads: it must not wait for the graph."""
        self._future.add_done_callback(lambda _: call_back(callback, self))

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while True:
                _turn_to(self)
                with self._changed:
                    self._paced = True
                    self._changed.wait_for(lambda: self._chunks or self._over)
                    if not self._chunks:
                        break
                    if len(self._acks) == len(self._chunks):
                        self._acks.popleft()()
                    chunk = self._chunks.popleft()
                yield chunk
        finally:
            self._unpace()
        self._future.result()

    def _unpace(self) -> None:
        with self._changed:
            self._paced = False
            while self._acks:
                self._acks.popleft()()

    def _add(self, chunk: Chunk, ack: Ack) -> None:
        if self._listener is None:
            with self._changed:
                if not self._over:
                    self._chunks.append(chunk)
                    self._changed.notify_all()
                if self._paced and not self._over:
                    self._acks.append(ack)
                    return
        else:
            try:
                with self._listening:
                    if not self._over:
                        self._listener(chunk)
            except BaseException as error:  # even asyncio's CancelledError must not take the edge's thread down
                self._end(error)
        ack()

    def _settle(self, value: Any, error: BaseException | None) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()
        self._unpace()
        if error is None:
            self._future.set_result(value)
        else:
            self._future.set_exception(error)


def call_back(function: Callable[..., object], *arguments: Any) -> None:
    try:
        function(*arguments)
    except BaseException:  # not even SystemExit may end one of the graph's threads
        _log.exception("A graph's callback failed")


def _turn_to(handle: Handle | None) -> None:
    """A thread that waits for one request must not hold up another, which may be ahead of it in a stage."""
    last = getattr(_reading, "handle", lambda: None)()
    if last is not None and last is not handle:
        last._unpace()
    _reading.handle = weakref.ref(handle) if handle else lambda: None
