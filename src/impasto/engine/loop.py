"""The one thread that owns the device."""

import threading
from collections import deque
from typing import Any

import torch

from impasto.engine.job import Job
from impasto.errors import ImpastoError

MAX_ACTIVE = 8  # each holds its embeddings and latents on the device


class DeviceLoop:
    """Active jobs take turns, a denoiser call each, so a short job passes a long one. The rest wait in order."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queued: deque[Job[Any]] = deque()
        self._active: deque[Job[Any]] = deque()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="impasto-device", daemon=True)
        self._thread.start()

    def add(self, job: Job[Any]) -> None:
        with self._changed:
            if self._closed:
                raise ImpastoError("the engine is closed; make a new one")
            self._queued.append(job)
            self._changed.notify()

    def close(self, wait: bool = True) -> None:
        """Cancel every job and end the thread."""
        with self._changed:
            self._closed = True
            for job in (*self._active, *self._queued):
                job.cancel()
            self._changed.notify()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        torch.set_grad_enabled(False)
        while self._turn():
            pass

    def _turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._active or self._queued or self._closed)
            while self._queued and len(self._active) < MAX_ACTIVE:
                self._active.append(self._queued.popleft())
            if not self._active:
                return False
            job = self._active[0]
        more = job._advance()
        with self._changed:
            self._active.popleft()
            if more:
                self._active.append(job)
        return True
