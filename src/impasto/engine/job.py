"""The handle on submitted work, and the tasks that do it."""

import logging
import threading
import traceback
import uuid
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

from PIL import Image

from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import CancelledError, ImpastoError, ImpastoWarning, RequestError, one_line

DEVICE_THREAD = "impasto-device"
_log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Generator[DenoiserCall, Any, T]


@dataclass(frozen=True)
class Parts(Generic[T]):
    """Work that can run side by side, and how its values become the job's result."""

    works: Sequence[Callable[[], Work[Any]]]
    gather: Callable[[list[Any]], T]
    repeatable: bool = False  # whether a part may be started again


@dataclass(frozen=True)
class Progress:
    output: int = 0  # outputs finished
    outputs: int = 1
    step: int = 0  # steps finished of the next one
    steps: int | None = None  # known after the first step
    beside: float = 0.0  # how far the outputs that run beside it have come, summed

    @property
    def fraction(self) -> float:
        share = min(1.0, self.step / self.steps) if self.steps else 0
        return min(1.0, (self.output + share + self.beside) / self.outputs)


@dataclass(frozen=True)
class Preview:
    """What an output looks set to become. Of a video, it is the middle frame."""

    output: int
    index: int
    image: Image.Image


Listener = Callable[[Progress | Preview], None]


class Job(Generic[T]):
    """Safe to use from any thread."""

    def __init__(
        self, work: Callable[["Job[T]"], Work[T] | Parts[T]], owner: object = None, listener: Listener | None = None
    ) -> None:
        """`owner` is kept alive until the job ends."""
        self.id = uuid.uuid4().hex
        self.progress = Progress()
        self.warnings: list[str] = []
        self._owner = owner
        self._listener = listener
        self._started = False
        # Never marked as running, so that a cancel takes effect at once, even during a long decode.
        self._future: futures.Future[T] = futures.Future()
        made = work(self)
        parts = made if isinstance(made, Parts) else Parts([lambda: made], lambda values: values[0])
        self._gather: Callable[[list[Any]], T] | None = parts.gather
        # The unfinished ones, each with its place among the values.
        self._tasks = {Task(self, work, parts.repeatable): place for place, work in enumerate(parts.works)}
        self._values: list[Any] = [None] * len(self._tasks)

    @property
    def state(self) -> Literal["queued", "running", "done", "failed", "cancelled"]:
        if not self._future.done():
            return "running" if self._started else "queued"
        return "cancelled" if self._future.cancelled() else "failed" if self._future.exception() else "done"

    def done(self) -> bool:
        return self._future.done()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call it with this job once that has ended, in any way. It may run on the device's thread: be quick."""
        waiting = [self]  # a future keeps its callbacks, and the cycle would keep the result until a collection

        def call(_: object) -> None:
            try:
                callback(waiting.pop())
            except BaseException:  # not even SystemExit may end the device's thread
                _log.exception("a job's callback failed")

        self._future.add_done_callback(call)

    def cancel(self) -> bool:
        """Stop the job; the device is free within one denoiser call. False if it had already ended otherwise."""
        return self._future.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the job ended, in any way, within `timeout` seconds."""
        if not self.done():
            refuse_to_block()
        with suppress(TimeoutError, futures.CancelledError):
            self._future.exception(timeout)
        return self.done()

    def result(self, timeout: float | None = None) -> T:
        """Wait for the result. After a TimeoutError the job goes on."""
        if not self.done():
            refuse_to_block()
        try:
            result = self._future.result(timeout)
        except futures.CancelledError:
            raise CancelledError(f"job {self.id} was cancelled") from None
        for message in self.warnings:
            warnings.warn(message, ImpastoWarning, stacklevel=2)
        return result

    # The rest is for the device's thread.

    def _tell(self, event: Progress | Preview) -> None:
        if event == self.progress:
            return
        if isinstance(event, Progress):
            self.progress = event
        try:
            if self._listener:
                self._listener(event)
        except Exception as error:
            raise RequestError(f"raised {type(error).__name__}: {one_line(error)}; correct it", "listener") from error

    def _finish(self, task: "Task") -> None:
        self._values[self._tasks.pop(task)] = task.value
        if self._tasks:
            return
        assert self._gather is not None
        try:
            result = self._gather(self._values)
        except BaseException as error:
            self._fail(error)
            return
        self._abandon()
        with suppress(futures.InvalidStateError):  # cancelled in its last turn
            self._future.set_result(result)

    def _fail(self, error: BaseException) -> None:
        drop_tensors(error)
        with suppress(futures.InvalidStateError):
            self._future.set_exception(error)

    def _abandon(self) -> list["Task"]:
        """Unwind the unfinished tasks, and let go of all that they made."""
        tasks = list(self._tasks)
        self._tasks, self._values, self._gather, self._listener = {}, [], None, None
        for task in tasks:
            task.close()
        return tasks


class Task:
    """One part of a job, paused at the denoiser call that it waits for."""

    def __init__(self, job: Job[Any], start: Callable[[], Work[Any]], repeatable: bool) -> None:
        self.job = job
        self.repeatable = repeatable
        self.call: DenoiserCall | None = None  # none before its first turn
        self.value: Any = None
        self._start, self._work = start, start()

    def restart(self) -> None:
        self.close()
        self._work = self._start()

    def advance(self, output: Any, error: Exception | None) -> bool:
        """Give it the call's answer, and say whether it has finished."""
        self.job._started, self.call = True, None
        try:
            self.call = self._work.throw(error) if error else self._work.send(output)
        except StopIteration as stop:
            self.value = stop.value
        return self.call is None

    def close(self) -> None:
        self.call = None
        with suppress(BaseException):  # the job has its outcome already, whatever a pipeline raises as it unwinds
            self._work.close()


def refuse_to_block() -> None:
    if threading.current_thread().name == DEVICE_THREAD:
        raise ImpastoError("a listener or callback cannot wait for the engine, which waits for it; use another thread")


def drop_tensors(error: BaseException | None) -> None:
    """A traceback would keep every activation of the failed call alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
