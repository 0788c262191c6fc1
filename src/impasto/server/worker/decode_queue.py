"""Decides when a worker decodes each job's files, so that queued jobs hold few decoded inputs."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol, get_args, runtime_checkable

from impasto.runtime import child
from impasto.server.protocol import JobSpec

Kind = Literal["small", "large", "clips"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_SMALL = 2**24  # decoded bytes, as of one image of 2048 x 2048


@runtime_checkable
class Prechecked(Protocol):
    """A service that can refuse a job before its files are decoded."""

    def precheck(self, spec: JobSpec) -> None: ...


def kind_of_inputs(spec: JobSpec) -> Kind | None:
    """Return how costly a job's files are to decode, from their headers, or None if it has none."""
    if spec.has_clips or (size := _decoded_size(spec.values)) is None:
        return "clips"
    return None if not size else "small" if size <= _SMALL else "large"


def _decoded_size(value: object) -> int | None:
    """Return None for a video or a sound, whose header can be wrong."""
    if isinstance(value, dict | list):
        sizes = [_decoded_size(item) for item in (value.values() if isinstance(value, dict) else value)]
        return None if None in sizes else sum(filter(None, sizes))
    if not isinstance(value, bytes):
        return 0
    from impasto.media.opening import IMAGE_FORMATS, open_image  # a worker that gets no files needs no decoders
    from impasto.media.sniff import is_tensor

    if is_tensor(value):
        return len(value)
    with suppress(Exception), open_image(value, IMAGE_FORMATS) as image:
        return 4 * image.width * image.height
    return None


@dataclass
class _Waiting:
    priority: int
    number: int
    start: Callable[[], int]
    on_wait: Callable[[], None] | None


class DecodeQueue:
    """Jobs with one kind of input. A thread decodes and starts them, highest priority first, while there is room.

    There is room while the started jobs hold under an eighth of `max_bytes`. Jobs of a lower priority are not counted,
    and a second job may always follow the first, as long as all together hold under `max_bytes`.
    """

    def __init__(self, kind: Kind, max_bytes: int) -> None:
        self.validation = ThreadPoolExecutor(1, f"impasto-validate-{kind}")  # keeps nothing, so it needs no room
        self._kind, self._max_bytes = kind, max_bytes
        self._waiting: dict[str, _Waiting] = {}
        self._started: dict[str, tuple[int, int]] = {}  # the priority and the decoded bytes of each
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    @property
    def held(self) -> int:
        with self._changed:
            return sum(size for _, size in self._started.values())

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, id: str, priority: int, start: Callable[[], int], on_wait: Callable[[], None] | None) -> None:
        """Queue a job. `start` decodes and submits it, and returns the decoded bytes that it holds.

        `on_wait` is called once if the job has to wait for room. It must not block.
        """
        with self._changed:
            self._waiting[id] = _Waiting(priority, next(self._numbers), start, on_wait)
            self._thread = self._thread or child.exit_after(f"decode-{self._kind}", self._run)
            self._changed.notify()

    def remove(self, id: str) -> None:
        """Forget a job that has ended or is cancelled, if it is here."""
        with self._changed:
            if self._waiting.pop(id, None) or self._started.pop(id, None):
                self._changed.notify()

    def remove_waiting(self, id: str) -> None:
        with self._changed:
            self._waiting.pop(id, None)
            self._changed.notify()

    def _run(self) -> None:
        while True:
            self._start_next()

    def _start_next(self) -> None:
        with self._changed:
            while (id := self._next()) is None:
                self._report_waiting()
                self._changed.wait()
            job = self._waiting.pop(id)
            self._started[id] = job.priority, 0
        size = job.start()
        with self._changed:
            if id in self._started:
                self._started[id] = job.priority, size

    def _report_waiting(self) -> None:
        for job in self._waiting.values():
            if job.on_wait:
                job.on_wait()
                job.on_wait = None

    def _next(self) -> str | None:
        if not self._waiting or self.held >= self._max_bytes:
            return None
        id, job = max(self._waiting.items(), key=lambda item: (item[1].priority, -item[1].number))
        ahead = [size for priority, size in self._started.values() if priority >= job.priority]
        return id if len(ahead) < 2 or sum(ahead) < self._max_bytes / 8 else None
