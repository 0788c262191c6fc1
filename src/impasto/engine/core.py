"""The engine's main loop, on the one thread that uses the device."""

import threading
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from impasto.engine.executor.base import CallResult, Executor
from impasto.engine.job import ENGINE_THREAD, Job, T
from impasto.engine.job_state import JobState, Task, clear_frames
from impasto.engine.monitor import Monitor
from impasto.engine.scheduler import RequestScheduler
from impasto.errors import ImpastoError
from impasto.models.devices import out_of_memory
from impasto.models.interruption import Interrupt, listening
from impasto.models.memory.offload import needs_upload
from impasto.utils.generators import own_generators


class EngineCore:
    """Runs jobs, one `step` after another. Other threads only add jobs, and cancel them through their handles."""

    def __init__(self, scheduler: RequestScheduler[Task], executor: Executor) -> None:
        self.scheduler = scheduler
        self.monitor = Monitor()
        self._executor = executor
        self._changed = threading.Condition()
        self._jobs: set[JobState[Any]] = set()
        self._added: list[tuple[JobState[Any], int, Hashable]] = []
        self._ended: list[JobState[Any]] = []
        self._served: list[JobState[Any]] = []  # those for which the thread is computing now
        self._interrupt = Interrupt()
        self._closed = False
        self._fatal_error: ImpastoError | None = None
        self._thread = threading.Thread(target=self._run, name=ENGINE_THREAD, daemon=True)
        self._thread.start()

    def add(self, job: JobState[T], priority: int = 0, cost_class: Hashable = None) -> Job[T]:
        """Queue a job, and return its handle. Jobs of one priority and cost class start in the order that they came."""
        pending = [job]  # a future keeps its callbacks, and the cycle would keep the result until a collection
        # First, since Ctrl-C may come at any line, and a queued job whose end goes unheard would block `close`.
        job.handle.add_done_callback(lambda _: self._on_end(pending.pop()))
        with self._changed:
            if self._closed:
                raise ImpastoError("the engine is closed; make a new one")
            if self._fatal_error:
                raise type(self._fatal_error)(str(self._fatal_error))
            self._jobs.add(job)
            self._added.append((job, priority, cost_class))
            self._changed.notify_all()
        return job.handle

    @property
    def is_idle(self) -> bool:
        with self._changed:
            return all(job.handle.done() for job in self._jobs)

    def drain(self) -> None:
        """Wait until no job is left."""
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)

    def close(self, wait: bool = True) -> None:
        """Cancel every job, end the thread, and close the executor."""
        try:
            with self._changed:
                self._closed = True
                jobs = list(self._jobs)
                self._changed.notify_all()
            for job in jobs:
                job.handle.cancel()
            if wait and threading.current_thread() is not self._thread:
                self._thread.join()
        finally:
            self._executor.close()

    def fail_all(self, error: ImpastoError) -> None:
        """Fail every job, now and in future. Any thread may call this, even while the engine thread is stuck."""
        with self._changed:
            self._fatal_error, jobs = error, list(self._jobs)
        for job in jobs:
            job.fail(type(error)(str(error)))

    def step(self) -> None:
        """Schedule a task, execute its denoiser call in a batch with those that can join it, and resume them all."""
        if not (running := self.scheduler.schedule()):
            self.monitor.on_call((), self._count_blocks)
            return
        started = time.perf_counter()
        # New tasks go first, as far as their first denoiser call, so that they can join the next batch.
        first = next((task for task in running if task.call is None), None) or self.scheduler.pick(running, _offloaded)
        try:
            results = self._execute(first, running)
        except BaseException as error:  # not even SystemExit from a model's own code may end the loop
            self._fail(first.job, error)
            return
        tasks = list(results)
        self.scheduler.charge(tasks, time.perf_counter() - started)
        for task in tasks:
            self._resume(task, results.pop(task))

    def _run(self) -> None:
        torch.set_grad_enabled(False)
        with own_generators():
            while self._update_jobs():
                self.step()

    def _update_jobs(self) -> bool:
        """Wait for work, and tell the scheduler which jobs were added or have ended. Return False once closed."""
        scheduler = self.scheduler
        with self._changed:
            self._changed.wait_for(
                lambda: self._added or self._ended or scheduler.num_running or scheduler.num_waiting or self._closed
            )
            added, ended = self._added, self._ended
            self._added, self._ended = [], []
        for job, priority, cost_class in added:
            for task in job.tasks:
                scheduler.add(task, priority, cost_class)
        for job in ended:
            self._release(job)
            job.owner = None
        with self._changed:
            if ended:
                self._jobs.difference_update(ended)
                self._changed.notify_all()
            return bool(self._jobs) or not self._closed

    def _execute(self, first: Task, running: list[Task]) -> dict[Task, CallResult]:
        """Run a batch that starts with `first`, and return the result for each task in it."""
        if first.call is None or first.job.handle.done():
            return {first: CallResult()}
        tasks = {first.call: first} | {task.call: task for task in running if task.call and not task.job.handle.done()}
        # Speculative calls come right after their own call, so that a full batch holds whole steps.
        mates = (call for call, task in tasks.items() if self._may_share(first.job, task.job))
        calls = (call for own in mates for call in (own, *own.speculative))
        candidates = (call for call in calls if call is not first.call and call.output is None)
        is_shared = len(tasks) > 1
        has_candidates = is_shared or first.call.speculative
        batch = [first.call]
        if has_candidates:
            with self._serving([first]):  # it may run trials
                batch = self._executor.batch_builder.build(first.call, candidates)
        with self._serving(tasks[call] for call in batch if call in tasks):
            results = dict(zip(batch, self._executor.execute(batch, is_shared), strict=True))
        if is_shared:
            self.scheduler.set_batch_size(first, self._executor.batch_builder.batch_size(first.call))
        for speculative in results.keys() - tasks:
            speculative.output = results.pop(speculative).output
        return {tasks[call]: result for call, result in results.items()}

    def _may_share(self, one: JobState[Any], other: JobState[Any]) -> bool:
        return one is other or self.monitor.may_share(one.handle, other.handle)

    def _resume(self, task: Task, result: CallResult) -> None:
        job, started = task.job, time.perf_counter()
        if job.handle.done():
            self._release(job)
            return
        try:
            with self._serving([task]):
                finished = task.resume(result.output, result.error)
        except BaseException as error:
            del result
            if task.can_restart and out_of_memory(error.__cause__ or error) and self.scheduler.requeue_after_oom(task):
                clear_frames(error)
                task.restart()
            else:
                self._fail(job, error)
            return
        self.scheduler.charge([task], time.perf_counter() - started)
        if finished:
            del result  # first, so that a caller who waits for the job finds its tensors freed
            self.scheduler.finish(task)
            job.finish_task(task)

    @contextmanager
    def _serving(self, tasks: Iterable[Task]) -> Iterator[None]:
        """Interrupt the model at its next block once the jobs of all of these tasks have ended."""
        with self._changed:
            self._served = [task.job for task in tasks]
            self._update_interrupt()
        self.monitor.on_call([job.handle for job in self._served], self._count_blocks)
        try:
            with listening(self._interrupt):
                yield
        finally:
            self._served = []

    def _count_blocks(self) -> int:
        return self._interrupt.blocks

    def _update_interrupt(self) -> None:
        self._interrupt.is_set = all(job.handle.done() for job in self._served)

    def _on_end(self, job: JobState[Any]) -> None:
        with self._changed:
            self._update_interrupt()
            self._ended.append(job)
            self._changed.notify_all()

    def _fail(self, job: JobState[Any], error: BaseException) -> None:
        self._release(job)
        job.fail(error)

    def _release(self, job: JobState[Any]) -> None:
        for task in job.release():
            self.scheduler.remove(task)


def _offloaded(task: Task) -> bool:
    return task.call is not None and needs_upload(task.call.denoiser)
