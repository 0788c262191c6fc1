"""The engine's own state for a job, and the tasks that it schedules. Users see only the Job handle."""

import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic

from impasto.engine.job import Job, Listener, Preview, Progress, T
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import RequestError, one_line

Work = Generator[DenoiserCall, object, T]  # yields denoiser calls, is sent their outputs, and returns a value


@dataclass(frozen=True)
class ParallelWork(Generic[T]):
    """The work of a job that has several tasks, which may run side by side."""

    tasks: Sequence[Callable[[], Work[object]]]
    gather: Callable[[list[Any]], T]  # makes the job's result from the tasks' values
    can_restart: bool = False  # whether a task that ran out of memory may start again


class JobState(Generic[T]):
    """A job's unfinished tasks and partial results. Once it is submitted, only the engine thread changes them."""

    def __init__(
        self,
        make_work: Callable[["JobState[T]"], Work[T] | ParallelWork[T]],
        owner: object = None,
        listener: Listener | None = None,
    ) -> None:
        # Never marked as running, so that a cancel takes effect at once, even during a long decode.
        self._future: futures.Future[T] = futures.Future()
        self.started = threading.Event()
        self.handle = Job(self._future, self.started)
        self.owner = owner  # the engine, which must not be collected while it has a job
        self._listener = listener
        work = make_work(self)
        parallel = work if isinstance(work, ParallelWork) else ParallelWork([lambda: work], lambda values: values[0])
        self._gather: Callable[[list[Any]], T] | None = parallel.gather
        # Each unfinished task, with the position of its value.
        self.tasks = {Task(self, start, parallel.can_restart): i for i, start in enumerate(parallel.tasks)}
        self._values: list[object] = [None] * len(self.tasks)

    def report(self, event: Progress | Preview) -> None:
        """Update the handle's progress, and pass the event to the listener."""
        if event == self.handle.progress:
            return
        if isinstance(event, Progress):
            self.handle.progress = event
        try:
            if self._listener:
                self._listener(event)
        except Exception as error:
            raise RequestError(f"raised {type(error).__name__}: {one_line(error)}; correct it", "listener") from error

    def finish_task(self, task: "Task") -> None:
        """Keep a task's value. After the last task, complete the job."""
        self._values[self.tasks.pop(task)] = task.value
        if self.tasks:
            return
        assert self._gather is not None
        try:
            result = self._gather(self._values)
        except BaseException as error:
            self.fail(error)
            return
        self.release()
        with suppress(futures.InvalidStateError):  # it was cancelled during its last step
            self._future.set_result(result)

    def fail(self, error: BaseException) -> None:
        """End the job with an error. Any thread may call this."""
        clear_frames(error)
        with suppress(futures.InvalidStateError):
            self._future.set_exception(error)

    def release(self) -> list["Task"]:
        """Close and return the unfinished tasks, and drop everything that the job holds."""
        tasks = list(self.tasks)
        self.tasks, self._values, self._gather, self._listener = {}, [], None, None
        for task in tasks:
            task.close()
        return tasks


class Task:
    """The unit of scheduling: one part of a job, usually one pipeline run, paused at its next denoiser call."""

    def __init__(self, job: JobState[Any], start: Callable[[], Work[object]], can_restart: bool) -> None:
        self.job = job
        self.can_restart = can_restart
        self.call: DenoiserCall | None = None  # None before it has first been resumed
        self.value: object = None
        self._start, self._work = start, start()

    def restart(self) -> None:
        self.close()
        self._work = self._start()

    def resume(self, output: object, error: Exception | None) -> bool:
        """Give the task its call's output or error, and run it to its next call. Return whether it has finished."""
        if self.call is None:
            self.job.started.set()
        self.call = None
        try:
            self.call = self._work.throw(error) if error else self._work.send(output)
        except StopIteration as stop:
            self.value = stop.value
        return self.call is None

    def close(self) -> None:
        self.call = None
        with suppress(BaseException):  # the job has its outcome already, whatever a pipeline raises as it unwinds
            self._work.close()


def clear_frames(error: BaseException | None) -> None:
    """Clear the locals in an error's tracebacks, which would keep every activation of the failed call alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
