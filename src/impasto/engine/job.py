"""The handle on submitted work."""

import functools
import traceback
import uuid
import warnings
from collections.abc import Callable, Generator
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from impasto.engine.calls import DenoiserCall
from impasto.errors import CancelledError, ImpastoWarning

T = TypeVar("T")
Work = Generator[DenoiserCall, Any, T]


@dataclass(frozen=True)
class Progress:
    output: int = 0  # outputs finished
    outputs: int = 1
    step: int = 0  # steps finished of the next one
    steps: int | None = None  # known after the first step

    @property
    def fraction(self) -> float:
        return min(1.0, (self.output + (min(1.0, self.step / self.steps) if self.steps else 0)) / self.outputs)


class Job(Generic[T]):
    """Safe to use from any thread."""

    def __init__(self, work: Callable[["Job[T]"], Work[T]], owner: object = None) -> None:
        """`owner` is kept alive until the job ends."""
        self.id = uuid.uuid4().hex
        self.progress = Progress()
        self.warnings: list[str] = []
        self._work: Work[T] | None = work(self)
        self._owner = owner
        self._started = False
        self._pending: DenoiserCall | None = None
        # Never marked as running, so that a cancel takes effect at once, even during a long decode.
        self._future: futures.Future[T] = futures.Future()

    @property
    def state(self) -> Literal["queued", "running", "done", "failed", "cancelled"]:
        if not self._future.done():
            return "running" if self._started else "queued"
        return "cancelled" if self._future.cancelled() else "failed" if self._future.exception() else "done"

    def done(self) -> bool:
        return self._future.done()

    def cancel(self) -> bool:
        """Stop the job; the device is free within one denoiser call. False if it had already ended otherwise."""
        return self._future.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the job ended, in any way, within `timeout` seconds."""
        with suppress(TimeoutError, futures.CancelledError):
            self._future.exception(timeout)
        return self.done()

    def result(self, timeout: float | None = None) -> T:
        """Wait for the result. After a TimeoutError the job goes on."""
        try:
            result = self._future.result(timeout)
        except futures.CancelledError:
            raise CancelledError(f"job {self.id} was cancelled") from None
        for message in self.warnings:
            warnings.warn(message, ImpastoWarning, stacklevel=2)
        return result

    def _advance(self) -> bool:
        """For the device loop: take one turn, and say whether the job wants another."""
        work = self._work
        assert work is not None
        settle: Callable[[], object] = self._future.cancel
        try:
            if self._future.cancelled():
                work.close()
            else:
                self._started = True
                self._pending = self._answer(work)
                return True
        except StopIteration as stop:
            settle = functools.partial(self._future.set_result, stop.value)
        except BaseException as error:  # even SystemExit from a model's own code must not end the loop
            _drop_tensors(error)
            settle = functools.partial(self._future.set_exception, error)
        self._work = self._pending = None  # first, so that whoever wakes finds the job's tensors gone
        with suppress(futures.InvalidStateError):  # cancelled in its last turn
            settle()
        self._owner = None
        return False

    def _answer(self, work: Work[T]) -> DenoiserCall:
        try:
            answer = self._pending.run() if self._pending else None
        except Exception as error:
            return work.throw(error)
        return work.send(answer)


def _drop_tensors(error: BaseException | None) -> None:
    """A traceback would keep every activation of the failed call alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
