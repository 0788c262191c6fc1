"""The client's handle to one request in a graph."""

import logging
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import Any, NamedTuple

from impasto.errors import CancelledError, GenerationError
from impasto.graph.transport.edge import Ack
from impasto.utils.awaiting import until_done

_log = logging.getLogger("impasto.graph")
_reader = threading.local()  # `.handle` weakly refers to the handle that this thread last iterated


class DeadlineError(GenerationError, TimeoutError):
    """The request ran past its `timeout`, and was stopped."""


class Chunk(NamedTuple):
    """One item that a stage streamed to the client, with that stage's name."""

    stage: str
    data: Any


class Handle:
    """A submitted request: a future for its result and an iterator over its chunks. Thread-safe.

    Iteration ends by raising the request's error, if there is one.
    """

    def __init__(self, end: Callable[[BaseException], bool], listener: Callable[[Chunk], object] | None) -> None:
        self.id = uuid.uuid4().hex
        self._end, self._listener = end, listener
        self._future: futures.Future[object] = futures.Future()
        self._changed = threading.Condition()
        self._listener_lock = threading.Lock()
        self._chunks: deque[Chunk] = deque()
        self._acks: deque[Ack] = deque()  # credits withheld for the newest unread chunks
        self._backpressure = False  # true while a reader iterates: the stage then waits for unread chunks
        self._finished = False

    def done(self) -> bool:
        return self._future.done()

    def cancel(self) -> bool:
        """Stop the request in every stage. Return False if it had already succeeded or failed."""
        self._end(CancelledError(f"request {self.id} was cancelled"))
        return isinstance(self._future.exception(), CancelledError)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result. If `timeout` passes, raise TimeoutError and leave the request running."""
        _switch_reader(None)
        self._release_backpressure()
        return self._future.result(timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        """Wait for the result in asyncio. Cancelling the task that waits cancels the request."""
        self._release_backpressure()
        yield from until_done(self).__await__()
        return self._future.result()

    def add_done_callback(self, callback: Callable[["Handle"], object]) -> None:
        """Call `callback` once when the request ends. It runs on a graph thread, so it must not wait for the graph."""
        self._future.add_done_callback(lambda _: run_callback(callback, self))

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while True:
                _switch_reader(self)
                with self._changed:
                    self._backpressure = True
                    self._changed.wait_for(lambda: self._chunks or self._finished)
                    if not self._chunks:
                        break
                    if len(self._acks) == len(self._chunks):
                        self._acks.popleft()()
                    chunk = self._chunks.popleft()
                yield chunk
        finally:
            self._release_backpressure()
        self._future.result()

    def _release_backpressure(self) -> None:
        with self._changed:
            self._backpressure = False
            while self._acks:
                self._acks.popleft()()

    def _add(self, chunk: Chunk, ack: Ack) -> None:
        if self._listener is None:
            with self._changed:
                if not self._finished:
                    self._chunks.append(chunk)
                    self._changed.notify_all()
                if self._backpressure and not self._finished:
                    self._acks.append(ack)
                    return
        else:
            try:
                with self._listener_lock:
                    if not self._finished:
                        self._listener(chunk)
            except BaseException as error:  # even asyncio's CancelledError must not end the edge's reader thread
                self._end(error)
        ack()

    def _settle(self, value: object, error: BaseException | None) -> None:
        with self._changed:
            self._finished = True
            self._changed.notify_all()
        self._release_backpressure()
        if error is None:
            self._future.set_result(value)
        else:
            self._future.set_exception(error)


def run_callback(function: Callable[..., object], *arguments: object) -> None:
    """Call a user's callback, and log what it raises."""
    try:
        function(*arguments)
    except BaseException:  # not even SystemExit may end one of the graph's threads
        _log.exception("A graph's callback failed")


def _switch_reader(handle: Handle | None) -> None:
    """Lift backpressure from the last handle that this thread read, whose request may block `handle`'s in a stage."""
    last = getattr(_reader, "handle", lambda: None)()
    if last is not None and last is not handle:
        last._release_backpressure()
    _reader.handle = weakref.ref(handle) if handle else lambda: None
