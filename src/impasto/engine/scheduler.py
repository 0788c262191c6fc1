"""Whose turn it is. Plain bookkeeping: no tensor and no thread is known here.

Tasks of one priority and about one cost form a lane, and enter the device in order, a few at a time. Those on the
device share its time, twice as much for each level of priority. So a short job passes a long one, and none starves.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

_FEWEST_IN_A_LANE = 2
_REGROWTH = 1 / 16  # of room, for each task that finishes, after memory ran out
_HEAD_START = 10.0  # seconds of waiting that a level of priority is worth, when the device is full
_MOST_DEFERRED = 10.0  # seconds that a task whose weights are offloaded waits for those whose weights are resident


@dataclass
class _Lane(Generic[T]):
    priority: int
    waiting: OrderedDict[T, float] = field(default_factory=OrderedDict)  # with the time that each came
    active: int = 0
    room: int = _FEWEST_IN_A_LANE

    @property
    def due(self) -> float:
        return next(iter(self.waiting.values())) - self.priority * _HEAD_START


class RequestScheduler(Generic[T]):
    def __init__(self, largest_batch: int) -> None:
        self._widest = max(_FEWEST_IN_A_LANE, largest_batch)
        # Each active task holds its embeddings and latents on the device.
        self._room = self._most_room = float(max(16, 2 * largest_batch))
        self._crowded: dict[T, int] = {}  # tasks that ran out of memory, each with the room for its next try
        self._lanes: dict[Hashable, _Lane[T]] = {}
        self._homes: dict[T, Hashable] = {}
        self._used: dict[T, float] = {}  # the weighted device time of each active task
        self._clock = 0.0
        self._settled = True  # no lane has room, and need not be asked at every turn
        self._deferred: float | None = None  # how long the most deserving task has been waiting for resident ones

    @property
    def active(self) -> int:
        return len(self._used)

    @property
    def waiting(self) -> int:
        return len(self._homes) - len(self._used)

    def add(self, task: T, priority: int, kind: Hashable) -> None:
        self._settled = False
        self._homes[task] = home = priority, kind
        self._lanes.setdefault(home, _Lane(priority)).waiting[task] = time.monotonic()

    def remove(self, task: T) -> None:
        self._settled = False
        home = self._homes.pop(task)
        lane = self._lanes[home]
        self._crowded.pop(task, None)
        if self._used.pop(task, None) is None:
            del lane.waiting[task]
        else:
            lane.active -= 1
        if not (lane.active or lane.waiting):
            del self._lanes[home]

    def finish(self, task: T) -> None:
        if task in self._crowded:  # it fits now, so the others were too many
            self._room = min(self._room, self._crowded[task])
        else:
            self._room = min(self._most_room, self._room + _REGROWTH)
        self.remove(task)

    def retry_with_fewer(self, task: T) -> bool:
        """For an active task that ran out of memory. False if too few others were there to be the cause."""
        if (crowd := min(self.active, self._crowded.get(task, self.active))) <= _FEWEST_IN_A_LANE:
            return False
        self._settled = False
        self._crowded[task] = crowd // 2
        del self._used[task]
        lane = self._lane(task)
        lane.active -= 1
        lane.waiting[task] = time.monotonic()
        lane.waiting.move_to_end(task, last=False)
        return True

    def order(self) -> list[T]:
        """The active tasks, the most deserving first."""
        while not self._settled and (lane := self._next_lane()):
            self._admit(next(iter(lane.waiting)))
        self._settled = True
        order = sorted(self._used, key=lambda task: (self._used[task], -self._lane(task).priority))
        self._clock = self._used[order[0]] if order else 0.0
        return order

    def choose(self, order: list[T], needs_upload: Callable[[T], bool]) -> T:
        """The task to run next. For a while, those whose weights are resident go before one that would evict them."""
        first = order[0]
        if needs_upload(first) and (self._deferred or 0) < _MOST_DEFERRED:
            for task in order:
                if self._lane(task).priority >= self._lane(first).priority and not needs_upload(task):
                    self._deferred = self._deferred or 0.0
                    return task
        self._deferred = None
        return first

    def charge(self, tasks: list[T], seconds: float) -> None:
        """Each of a batch pays for all of it, or a crowd would take the device from a lone task."""
        if self._deferred is not None:
            self._deferred += seconds
        weight = 2.0 ** max(self._lane(task).priority for task in tasks)
        for task in tasks:
            self._used[task] += seconds / weight

    def batches_hold(self, task: T, calls: int) -> None:
        """Let enough of this task's lane in to fill batches, even if not all of them can share one."""
        lane, room = self._lane(task), min(self._widest, 4 * calls) if calls > 1 else _FEWEST_IN_A_LANE
        self._settled &= room <= lane.room
        lane.room = room

    def _lane(self, task: T) -> _Lane[T]:
        return self._lanes[self._homes[task]]

    def _next_lane(self) -> _Lane[T] | None:
        lanes = [lane for lane in self._lanes.values() if lane.waiting and self._has_room(lane)]
        return min(lanes, key=lambda lane: lane.due, default=None)

    def _has_room(self, lane: _Lane[T]) -> bool:
        """Half as much again is kept for lanes with nothing on the device, and there is always a place for urgency."""
        room = min([self._room, *self._crowded.values()])
        if lane.active:
            return lane.active < lane.room and self.active + 1 <= room
        return self.active < 1.5 * room or all(lane.priority > self._lane(task).priority for task in self._used)

    def _admit(self, task: T) -> None:
        del self._lane(task).waiting[task]
        self._lane(task).active += 1
        self._used[task] = self._clock
