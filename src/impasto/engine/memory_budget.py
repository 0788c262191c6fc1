"""The memory that jobs may use, and whether several of them fit in it together."""

import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from impasto.engine.job_state import JobState, Task
from impasto.models.cost.estimator import Cost
from impasto.models.devices import free_bytes
from impasto.models.memory.planner import USABLE_SHARE
from impasto.utils.host_memory import allocatable_bytes

_PAUSED_SHARE = 1 / 8  # of a denoiser call's memory: the latents and the block cache that a paused run keeps
# The host's allocator keeps freed blocks of up to 32 MB. That adds a multiple of a small peak, and little to a large.
_KEPT_FACTOR, _MAX_KEPT = 2, 300e6
_MAX_AGE = 1.0  # seconds, of a reading of the free memory
_MAX_WAIT = 30.0  # seconds, for finished outputs to be encoded


class Memory(NamedTuple):
    """Bytes on the host, and on a device that has memory of its own."""

    host: float
    device: float

    def fits_in(self, room: "Memory") -> bool:
        return self.host <= room.host and self.device <= room.device


class MemoryBudget:
    """Keeps tasks waiting until they fit. One call runs at a time, so their peaks do not add up, except in a batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._released = threading.Condition()
        self._jobs: weakref.WeakKeyDictionary[JobState[Any], tuple[Cost, int]] = weakref.WeakKeyDictionary()
        self._held = 0  # by the results that callers have not let go of
        self._room = self._most_room = self._proven = Memory(0, 0)
        self._measured = -_MAX_AGE
        self._share = Memory(math.inf, math.inf)
        self._most: float | None = None

    def limit(self, now: float, most: float) -> None:
        """Keep to `now` bytes of a device that other models use too. They leave for a job that needs up to `most`."""
        self._share, self._most = self._on_device(self._share, now), most

    def most_for_one(self, look_again: bool = False) -> Memory:
        """Return what one job may need. It is the most that has been free, as a shortage may pass."""
        if look_again:
            self._free_now()
        most = self._most_room if self._most is None else self._on_device(self._most_room, self._most)
        return Memory(*map(max, self._proven, (USABLE_SHARE * size for size in most)))

    def need(self, running: Collection[Cost], outputs: float) -> Memory:
        """Return the peak of these runs side by side, while finished outputs take `outputs` bytes."""
        batch = max(cost.denoiser * count for cost, count in Counter(running).items())
        paused = (sum(cost.denoiser for cost in running) - min(cost.denoiser for cost in running)) * _PAUSED_SHARE
        device = paused + max(batch, *(cost.decode for cost in running))
        floats = max(cost.floats for cost in running)
        if self._device.type == "cuda":
            return Memory(outputs + floats, device)
        peak = max(device, paused + floats)
        return Memory(outputs + peak + min(_KEPT_FACTOR * peak, _MAX_KEPT), 0)

    def expect(self, job: JobState[Any], cost: Cost, outputs: int) -> None:
        """Note what each output of a job costs, before it is queued. Any other job is taken to need nothing."""
        self._jobs[job] = cost, outputs

    def fits(self, task: Task, beside: Collection[Task]) -> bool:
        """Return whether a task may start. With no others it may, after waiting for finished outputs to be released."""
        if task.job not in self._jobs:
            return True
        jobs = [each.job for each in (task, *beside) if each.job in self._jobs]
        running = [self._jobs[job][0] for job in jobs]
        outputs = sum(cost.output * count for cost, count in map(self._jobs.__getitem__, set(jobs)))

        def need() -> Memory:
            return self.need(running, outputs + self._held)

        if beside:
            return need().fits_in(Memory(*map(min, self._room, self._share)))
        with self._released:
            self._released.wait_for(lambda: not self._held or need().host <= self._room.host, _MAX_WAIT)
        if not self._held and time.monotonic() > self._measured + _MAX_AGE:
            self.measure()
        return True

    def finish(self, job: JobState[Any], result: object) -> None:
        """Count a job's outputs for as long as its result lives. It has run, so from now on its like is allowed."""
        cost, outputs = self._jobs[job]
        self._proven = Memory(*map(max, self._proven, self.need([cost], cost.output * outputs)))
        self._hold(cost.output * outputs)
        weakref.finalize(result, self._hold, -cost.output * outputs).atexit = False

    def measure(self) -> None:
        """Read the free memory, while no job holds any."""
        self._room, self._measured = self._free_now(), time.monotonic()

    def _on_device(self, memory: Memory, size: float) -> Memory:
        """Return `memory` with this size for the kind that the device computes in."""
        return memory._replace(device=size) if self._device.type == "cuda" else memory._replace(host=size)

    def _hold(self, size: int) -> None:
        with self._released:
            self._held += size
            self._released.notify_all()

    def _free_now(self) -> Memory:
        on_device = 0
        if (device := self._device).type == "cuda":
            on_device = free_bytes(device) + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = Memory(allocatable_bytes(), on_device)
        self._most_room = Memory(*map(max, self._most_room, free))
        return free
