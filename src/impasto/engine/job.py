"""The public handle on a submitted request, and the events that its listener receives."""

import logging
import threading
import uuid
from collections.abc import Callable, Generator
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

from PIL import Image

from impasto.errors import CancelledError, ImpastoError, warn_caller
from impasto.utils.awaiting import until_done

ENGINE_THREAD = "impasto-device"  # the name of the thread that runs EngineCore
_log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """How far a job has come."""

    output: int = 0  # the number of finished outputs
    outputs: int = 1
    step: int = 0  # the finished steps of the next output
    steps: int | None = None  # known after the first step
    beside: float = 0.0  # the finished fractions of the other outputs that are running, summed

    @property
    def fraction(self) -> float:
        share = min(1.0, self.step / self.steps) if self.steps else 0
        return min(1.0, (self.output + share + self.beside) / self.outputs)


@dataclass(frozen=True)
class Preview:
    """An estimate of an unfinished output. For a video it is the middle frame."""

    output: int  # which of the job's outputs
    index: int  # which of that output's previews
    image: Image.Image


Listener = Callable[[Progress | Preview], None]


class Job(Generic[T]):
    """The handle on submitted work, with which any thread can wait for it or cancel it."""

    def __init__(self, future: futures.Future[T], started: threading.Event) -> None:
        self.id = uuid.uuid4().hex
        self.progress = Progress()
        self.warnings: list[str] = []
        self._future = future
        self._started = started

    @property
    def state(self) -> Literal["queued", "running", "done", "failed", "cancelled"]:
        if not self._future.done():
            return "running" if self._started.is_set() else "queued"
        return "cancelled" if self._future.cancelled() else "failed" if self._future.exception() else "done"

    def done(self) -> bool:
        return self._future.done()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback` with this job once it has ended in any way. It may run on the engine thread, so be quick."""
        pending = [self]  # a future keeps its callbacks, and the cycle would keep the result until a collection

        def call(_: object) -> None:
            try:
                callback(pending.pop())
            except BaseException:  # not even SystemExit may end the engine thread
                _log.exception("a job's callback failed")

        self._future.add_done_callback(call)

    def cancel(self) -> bool:
        """Stop the job at the model's next block. Return False if it had already ended otherwise."""
        return self._future.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the job has ended, in any way, within `timeout` seconds."""
        if not self.done():
            forbid_engine_thread()
        with suppress(TimeoutError, futures.CancelledError):
            self._future.exception(timeout)
        return self.done()

    def result(self, timeout: float | None = None) -> T:
        """Wait for the result. After a TimeoutError the job goes on."""
        if not self.done():
            forbid_engine_thread()
        return self._result(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        """Wait for the result in asyncio. Cancelling the task that waits cancels the job."""
        yield from until_done(self).__await__()
        return self._result(0)

    def _result(self, timeout: float | None) -> T:
        try:
            result = self._future.result(timeout)
        except futures.CancelledError:
            raise CancelledError(f"job {self.id} was cancelled") from None
        for message in self.warnings:
            warn_caller(message)
        return result


def is_engine_thread() -> bool:
    return threading.current_thread().name == ENGINE_THREAD


def forbid_engine_thread() -> None:
    """Raise on the engine thread, where waiting for the engine would be a deadlock."""
    if is_engine_thread():
        raise ImpastoError("a listener or callback cannot wait for the engine, which waits for it; use another thread")
