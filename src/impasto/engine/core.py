"""The one thread that owns the device."""

import threading
import time
from collections.abc import Hashable
from typing import Any

import torch

from impasto.engine.batching.builder import Answer, BatchBuilder
from impasto.engine.job import DEVICE_THREAD, Job, Task, drop_tensors
from impasto.engine.scheduler import RequestScheduler
from impasto.errors import ImpastoError
from impasto.models.devices import out_of_memory
from impasto.models.memory.offload import needs_upload


class EngineCore:
    """At each turn the most deserving task's call runs, in one batch with every other that can join it."""

    def __init__(self, largest_batch: int, longest_batch: float, device: torch.device) -> None:
        self.batcher = BatchBuilder(largest_batch, longest_batch, device)
        self.turns: RequestScheduler[Task] = RequestScheduler(largest_batch)
        self._changed = threading.Condition()
        self._jobs: set[Job[Any]] = set()
        self._arrived: list[tuple[Job[Any], int, Hashable]] = []
        self._ended: list[Job[Any]] = []
        self._closed = False
        self._refusal: ImpastoError | None = None
        self._thread = threading.Thread(target=self._run, name=DEVICE_THREAD, daemon=True)
        self._thread.start()

    def add(self, job: Job[Any], priority: int = 0, kind: Hashable = None) -> None:
        """Jobs of one `kind` cost about the same, and start in the order that they came."""
        with self._changed:
            if self._closed:
                raise ImpastoError("the engine is closed; make a new one")
            if self._refusal:
                raise type(self._refusal)(str(self._refusal))
            self._jobs.add(job)
            self._arrived.append((job, priority, kind))
            self._changed.notify_all()
        job.add_done_callback(self._on_end)

    def drain(self) -> None:
        """Wait until no job is left."""
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)

    def close(self, wait: bool = True) -> None:
        """Cancel every job and end the thread."""
        with self._changed:
            self._closed = True
            jobs = list(self._jobs)
            self._changed.notify_all()
        for job in jobs:
            job.cancel()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def fail(self, error: ImpastoError) -> None:
        """End every job with an error, from any thread, even while the device's is stuck."""
        with self._changed:
            self._refusal, jobs = error, list(self._jobs)
        for job in jobs:
            job._fail(type(error)(str(error)))

    def _on_end(self, job: Job[Any]) -> None:
        with self._changed:
            self._ended.append(job)
            self._changed.notify_all()

    def _run(self) -> None:
        torch.set_grad_enabled(False)
        while self._take_news():
            self._turn()

    def _take_news(self) -> bool:
        """Wait for something to do. False once there will be nothing more."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._arrived or self._ended or self.turns.active or self.turns.waiting or self._closed
            )
            arrived, ended = self._arrived, self._ended
            self._arrived, self._ended = [], []
        for job, priority, kind in arrived:
            for task in job._tasks:
                self.turns.add(task, priority, kind)
        for job in ended:
            self._stop(job)
            job._owner = None
        with self._changed:
            if ended:
                self._jobs.difference_update(ended)
                self._changed.notify_all()
            return bool(self._jobs) or not self._closed

    def _turn(self) -> None:
        if not (order := self.turns.order()):
            return
        started = time.perf_counter()
        # Newcomers go as far as their first call, so that they can join the next batch.
        tasks = [next((task for task in order if task.call is None), None) or self.turns.choose(order, _needs_upload)]
        try:
            tasks, answers = self._answer(tasks[0], order)
        except BaseException as error:  # even SystemExit from a model's own code must not end the loop
            self._fail(tasks[0].job, error)
            return
        self.turns.charge(tasks, time.perf_counter() - started)
        for task in tasks:
            self._resume(task, answers.pop(0))

    def _answer(self, first: Task, order: list[Task]) -> tuple[list[Task], list[Answer]]:
        if first.call is None or first.job.done():
            return [first], [Answer()]
        tasks = {task.call: task for task in (first, *order) if task.call and (task is first or not task.job.done())}
        # A guess comes right after its call, so that a full batch holds whole steps.
        others = (
            call for own in tasks for call in (own, *own.guesses) if call is not first.call and call.output is None
        )
        batch = self.batcher.gather(first.call, others) if len(tasks) > 1 or first.call.guesses else [first.call]
        answers = self.batcher.run(batch, contended=len(tasks) > 1 or self.batcher.weighs_guesses(first.call))
        if len(tasks) > 1:
            self.turns.batches_hold(first, self.batcher.limit(first.call))
        answered = dict(zip(batch, answers, strict=True))
        for guess in answered.keys() - tasks:
            guess.output = answered.pop(guess).output
        return [tasks[call] for call in answered], list(answered.values())

    def _resume(self, task: Task, answer: Answer) -> None:
        job, started = task.job, time.perf_counter()
        if job.done():
            self._stop(job)
            return
        try:
            finished = task.advance(answer.output, answer.error)
        except BaseException as error:
            del answer
            if task.repeatable and out_of_memory(error.__cause__ or error) and self.turns.retry_with_fewer(task):
                drop_tensors(error)
                task.restart()
            else:
                self._fail(job, error)
            return
        self.turns.charge([task], time.perf_counter() - started)
        if finished:
            del answer  # first, so that whoever wakes finds the job's tensors gone
            self.turns.finish(task)
            job._finish(task)

    def _fail(self, job: Job[Any], error: BaseException) -> None:
        self._stop(job)
        job._fail(error)

    def _stop(self, job: Job[Any]) -> None:
        for task in job._abandon():
            self.turns.remove(task)


def _needs_upload(task: Task) -> bool:
    return task.call is not None and needs_upload(task.call.denoiser)
