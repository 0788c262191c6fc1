"""Which jobs a worker is working on. From that, the HTTP process tells who caused a death or a delay."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from impasto.server.protocol import DeviceStatus, RunningMsg
from impasto.utils.stacks import other_stacks

# A thread that is inside one of these modules or functions is doing what is done only once for a shape.
_COMPILERS = (
    "torch._dynamo.convert_frame.",
    "torch._inductor.compile_fx.",
    "triton.compiler.",
    "triton.runtime.autotuner.",
    "impasto.compilation.autotune.autotune",
)


@dataclass
class _Job:
    expected: float | None = None  # the seconds of its longest call
    device_seconds: float = 0.0  # since its last checkpoint


@dataclass
class _Call:
    """One stretch of the device's work: a batch of denoiser calls, or a pipeline's code between two of them."""

    ids: Collection[str] = ()
    started: float = 0.0
    count_blocks: Callable[[], int] = lambda: 0  # rises as the device gets through a model
    blocks: int = 0
    expected: float | None = None
    thread: int = field(default_factory=threading.get_ident)
    last_advanced: float = 0.0  # when it was last seen to have reached another block
    last_needed: float = 0.0  # when one of its jobs last ended


class Activity:
    """Tracks the jobs of a worker, and reports those that are running at each change. Any thread may call it.

    A job is running while a thread decodes or encodes it, and from its first call on the device until its end. To
    report each switch among jobs would slow the device, so only the calls of a suspect are told apart from the rest.
    """

    def __init__(self, send: Callable[[RunningMsg], None], flush: Callable[[], None]) -> None:
        self._send, self._flush = send, flush
        self._lock = threading.Lock()
        self._jobs: dict[str, _Job] = {}
        self._started: set[str] = set()
        self._suspects: set[str] = set()
        self._threads: Counter[str] = Counter()  # by job or query, even if it has been cancelled
        self._call = _Call()
        self._reported: set[str] = set()

    @property
    def is_idle(self) -> bool:
        return not (self._jobs or self._threads or self._call.ids)

    def add(self, id: str, suspect: bool) -> None:
        with self._lock:
            self._jobs[id] = _Job()
            if suspect:
                self._suspects.add(id)

    def remove(self, id: str) -> None:
        """Forget a job that has ended or was cancelled. This never blocks."""
        with self._changing(flush=False):
            if self._jobs.pop(id, None) and id in self._call.ids:
                self._call.last_needed = time.monotonic()
            self._started.discard(id)
            self._suspects.discard(id)

    def clear(self, id: str) -> None:
        """Stop treating a job as a suspect. This never blocks."""
        with self._changing(flush=False):
            self._suspects.discard(id)

    def is_suspect(self, id: str) -> bool:
        return id in self._suspects

    def expect(self, id: str, seconds: float | None) -> None:
        """Say how long a job's longest call should take, if that is known."""
        if job := self._jobs.get(id):
            job.expected = seconds

    def on_checkpoint(self, id: str) -> None:
        """Note that a job's work so far would outlive this worker."""
        if job := self._jobs.get(id):
            job.device_seconds = 0

    def start(self, id: str) -> None:
        """Count a job as running from now until its end, for a service that cannot tell more."""
        with self._changing():
            self._started |= self._jobs.keys() & {id}
            self._suspects.discard(id)

    @contextmanager
    def working(self, id: str) -> Iterator[None]:
        """Count a job or a query as running while this thread works on it."""
        with self._changing():
            self._threads[id] += 1
        try:
            yield
        finally:
            with self._changing():
                self._threads -= Counter([id])

    def on_device(self, ids: Collection[str], count_blocks: Callable[[], int] = lambda: 0) -> None:
        """Note that the device's last call has ended, and that this thread starts one for these jobs, if any."""
        with self._changing():
            last, call = self._call, _Call(ids, time.monotonic(), count_blocks, count_blocks())
            for id in self._jobs.keys() & last.ids:
                self._jobs[id].device_seconds += (call.started - last.started) / len(last.ids)
            estimates = [job.expected for id in ids if (job := self._jobs.get(id)) and job.expected is not None]
            call.expected = sum(estimates) if len(estimates) == len(ids) else None
            self._call = call
            self._started |= self._jobs.keys() & ids

    def status(self) -> DeviceStatus:
        with self._lock:
            if not (call := self._call).ids:
                return DeviceStatus()
            now = time.monotonic()
            if (blocks := call.count_blocks()) != call.blocks:
                call.blocks, call.last_advanced = blocks, now
            if _is_compiling(call.thread):  # that may take minutes, and a new worker would only do it again
                call.last_advanced = call.last_needed = now
            abandoned = 0 if self._jobs.keys() & call.ids else now - max(call.started, call.last_needed)
            invested = sum(self._jobs[id].device_seconds for id in self._started)
            return DeviceStatus(now - max(call.started, call.last_advanced), call.expected, abandoned, invested)

    @contextmanager
    def _changing(self, flush: bool = True) -> Iterator[None]:
        """Report a change. If a job has begun to run, wait until that is sent, as it may crash at once."""
        with self._lock:
            yield
            running = {*self._threads, *self._call.ids}
            if self._suspects.isdisjoint(self._call.ids):
                running |= self._started - self._suspects
            before, self._reported = self._reported, running
            if running != before:
                self._send(RunningMsg(list(running)))
        if flush and not running <= before:
            self._flush()


@runtime_checkable
class Tracked(Protocol):
    """A service that says when it works on a job. In any other, a job counts as running once it is submitted."""

    def track(self, activity: Activity) -> None: ...


def _is_compiling(thread: int) -> bool:
    frames = other_stacks().get(thread, ())
    return any(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(_COMPILERS) for frame in frames)
