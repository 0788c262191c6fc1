"""The request scheduler: it decides which tasks may run, and which of them gets the device next.

Tasks of one priority and one cost class share a queue, from which a few at a time are admitted, in order. Running tasks
share the device's time fairly, with twice the share for each level of priority. So a short job overtakes a long one,
and none starves. This module has no tensors and no threads, and has nothing to do with diffusers' noise schedulers.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

_MIN_RUNNING_PER_QUEUE = 2
_CAPACITY_REGROWTH = 1 / 16  # for each task that finishes, after the device ran out of memory
_PRIORITY_SECONDS = 10.0  # the waiting time that a level of priority is worth at admission
_MAX_DEFERRED_SECONDS = 10.0  # the longest that a task with offloaded weights waits for those with resident ones


@dataclass
class _Queue(Generic[T]):
    priority: int
    waiting: OrderedDict[T, float] = field(default_factory=OrderedDict)  # each with its time of arrival
    running: int = 0
    max_running: int = _MIN_RUNNING_PER_QUEUE

    @property
    def effective_arrival(self) -> float:
        return next(iter(self.waiting.values())) - self.priority * _PRIORITY_SECONDS


class RequestScheduler(Generic[T]):
    """Weighted fair scheduling of tasks, with a limit on how many run at once."""

    def __init__(
        self,
        max_batch_size: int,
        clock: Callable[[], float] = time.monotonic,
        fits: Callable[[T, Collection[T]], bool] = lambda task, beside: True,
    ) -> None:
        """`fits` says whether there is memory for a task beside others. It must be true if there are no others."""
        self._clock, self._fits = clock, fits
        self._overtakers: set[T] = set()  # the running tasks that were admitted ahead of one that did not fit
        self._max_running_per_queue = max(_MIN_RUNNING_PER_QUEUE, max_batch_size)
        # The number of running tasks is limited, as each holds its embeddings and latents on the device.
        self._capacity = self._max_capacity = float(max(16, 2 * max_batch_size))
        self._retry_capacity: dict[T, int] = {}  # for tasks that ran out of memory, the capacity at their next try
        self._queues: dict[Hashable, _Queue[T]] = {}
        self._queue_keys: dict[T, Hashable] = {}
        self._virtual_time: dict[T, float] = {}  # of each running task: its device time, divided by its weight
        self._min_virtual_time = 0.0
        self._may_admit = False  # lets most steps skip the search for a task to admit
        self._deferred_seconds: float | None = None  # how long the first task has waited for resident ones

    @property
    def num_running(self) -> int:
        return len(self._virtual_time)

    @property
    def num_waiting(self) -> int:
        return len(self._queue_keys) - len(self._virtual_time)

    def add(self, task: T, priority: int, cost_class: Hashable) -> None:
        self._may_admit = True
        self._queue_keys[task] = key = priority, cost_class
        self._queues.setdefault(key, _Queue(priority)).waiting[task] = self._clock()

    def remove(self, task: T) -> None:
        """Forget a task, whether it is waiting or running."""
        self._may_admit = True
        key = self._queue_keys.pop(task)
        queue = self._queues[key]
        self._retry_capacity.pop(task, None)
        self._overtakers.discard(task)
        if self._virtual_time.pop(task, None) is None:
            del queue.waiting[task]
        else:
            queue.running -= 1
        if not (queue.running or queue.waiting):
            del self._queues[key]

    def finish(self, task: T) -> None:
        """Remove a task that has succeeded, and adjust the capacity."""
        if task in self._retry_capacity:  # it fitted beside fewer tasks, so there had been too many
            self._capacity = min(self._capacity, self._retry_capacity[task])
        else:
            self._capacity = min(self._max_capacity, self._capacity + _CAPACITY_REGROWTH)
        self.remove(task)

    def requeue_after_oom(self, task: T) -> bool:
        """Requeue a task that ran out of memory, to run beside half as many. Return False if too few were running."""
        if (count := min(self.num_running, self._retry_capacity.get(task, self.num_running))) <= _MIN_RUNNING_PER_QUEUE:
            return False
        self._may_admit = True
        self._retry_capacity[task] = count // 2
        del self._virtual_time[task]
        self._overtakers.discard(task)
        queue = self._queue(task)
        queue.running -= 1
        queue.waiting[task] = self._clock()
        queue.waiting.move_to_end(task, last=False)
        return True

    def schedule(self) -> list[T]:
        """Admit the waiting tasks that fit, and return all running tasks, the one that is owed the most time first."""
        may_admit, self._may_admit = self._may_admit, False
        while may_admit and (queue := self._next_queue()):
            task, _ = queue.waiting.popitem(last=False)
            queue.running += 1
            self._virtual_time[task] = self._min_virtual_time
        running = sorted(self._virtual_time, key=lambda task: (self._virtual_time[task], -self._queue(task).priority))
        self._min_virtual_time = self._virtual_time[running[0]] if running else 0.0
        return running

    def pick(self, running: list[T], needs_upload: Callable[[T], bool]) -> T:
        """Return the task to run next. For a while, tasks with resident weights go before one that would evict them."""
        first = running[0]
        if needs_upload(first) and (self._deferred_seconds or 0) < _MAX_DEFERRED_SECONDS:
            for task in running:
                if self._queue(task).priority >= self._queue(first).priority and not needs_upload(task):
                    self._deferred_seconds = self._deferred_seconds or 0.0
                    return task
        self._deferred_seconds = None
        return first

    def charge(self, tasks: list[T], seconds: float) -> None:
        """Charge each task of a batch for the whole batch. Otherwise a large batch would crowd out a lone task."""
        if self._deferred_seconds is not None:
            self._deferred_seconds += seconds
        weight = 2.0 ** max(self._queue(task).priority for task in tasks)
        for task in tasks:
            self._virtual_time[task] += seconds / weight

    def set_batch_size(self, task: T, size: int) -> None:
        """Admit enough tasks from this task's queue to fill batches of `size`, even if not all can share one."""
        queue = self._queue(task)
        max_running = min(self._max_running_per_queue, 4 * size) if size > 1 else _MIN_RUNNING_PER_QUEUE
        self._may_admit |= max_running > queue.max_running
        queue.max_running = max_running

    def _queue(self, task: T) -> _Queue[T]:
        return self._queues[self._queue_keys[task]]

    def _next_queue(self) -> _Queue[T] | None:
        """Return the queue to admit from. A task that lacks memory is overtaken, until only overtakers delay it."""
        queues = [queue for queue in self._queues.values() if queue.waiting and self._can_admit(queue)]
        running = self._virtual_time.keys()
        for position, queue in enumerate(sorted(queues, key=lambda queue: queue.effective_arrival)):
            if self._fits(task := next(iter(queue.waiting)), running):
                if position:
                    self._overtakers.add(task)
                return queue
            self._may_admit = True  # a finished output may be released at any time
            if not (earlier := running - self._overtakers) or self._fits(task, earlier):
                break
        return None

    def _can_admit(self, queue: _Queue[T]) -> bool:
        """A queue with no running task may use 1.5x the capacity, or more if its priority is above all running ones."""
        capacity = min([self._capacity, *self._retry_capacity.values()])
        if queue.running:
            return queue.running < queue.max_running and self.num_running + 1 <= capacity
        is_most_urgent = all(queue.priority > self._queue(task).priority for task in self._virtual_time)
        return self.num_running < 1.5 * capacity or is_most_urgent
