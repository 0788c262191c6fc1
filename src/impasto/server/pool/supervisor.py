"""Supervising one of the server's worker processes, from the HTTP process's event loop."""

import asyncio
import functools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeVar

from impasto.errors import ImpastoError, ModelError, one_line
from impasto.runtime import ipc
from impasto.runtime.process import (
    EXIT_GRACE_SECONDS,
    Launcher,
    LocalLauncher,
    LocalProcess,
    ProcessHandle,
    cause_of,
    restart_delay,
)
from impasto.server.errors import ApiError, load_error
from impasto.server.file_sync import FileGroup
from impasto.server.logs import log
from impasto.server.protocol import (
    Data,
    FromWorker,
    LoadFailedMsg,
    MemoryUse,
    Query,
    ReadyMsg,
    ReplyMsg,
    StartMsg,
    ToWorker,
)
from impasto.utils.files import reason

if TYPE_CHECKING:
    from impasto.runtime.ray.placement import Reservation

T = TypeVar("T")
MakeQuery = Callable[[str], Query]  # from the id that its reply will carry
Ask = Callable[[Sequence[FileGroup], MakeQuery], Awaitable[Data]]  # sends files and then a query, and gives its reply
Prepare = Callable[[Ask], Awaitable[None]]

_WORKER = "impasto.server.worker.main"
_PLACEMENT_TIMEOUT = 10  # seconds without resources on the cluster, after which the worker counts as stranded


@dataclass(frozen=True)
class Placement:
    """The hardware of one replica, as settings and environment; on Ray, also its resources and files to send there."""

    settings: Data = field(default_factory=dict)  # override the service's settings
    env: Mapping[str, str] = field(default_factory=dict)
    reserve: Callable[[], "Reservation"] | None = None  # None for this machine
    files: Sequence[FileGroup] = ()
    resources: Mapping[str, int] = field(default_factory=dict)  # the totals that `reserve` asks for


@dataclass(frozen=True)
class Launch:
    """Everything needed to start a worker: what it loads, in which Python, and where."""

    start: StartMsg
    python: str | None
    placement: Placement
    prepare: Prepare | None = None  # runs once the worker has loaded, and before it counts as ready


class WorkerListener(Protocol):
    """The callbacks through which a `Supervisor` reports on its worker."""

    def on_ready(self) -> None: ...

    def on_message(self, message: FromWorker) -> None: ...

    def on_death(self, status: int) -> None: ...

    def on_change(self) -> None:
        """Note that the worker has disconnected, or is stranded."""


class Supervisor:
    """Starts a worker process, exchanges messages with it, and starts another when it dies."""

    def __init__(self, launch: Launch, name: str, listener: WorkerListener) -> None:
        self._launch, self._name, self._listener = launch, name, listener
        self._writer: asyncio.StreamWriter | None = None
        self._child: ProcessHandle | None = None
        self.description: Data | None = None  # from the last worker that became ready
        self.memory: MemoryUse | None = None  # likewise
        self.deaths = 0
        self.load_seconds = math.inf  # of the quickest start, since the first may have downloaded or compiled
        self.stranded = False  # the cluster has no resources for the worker, or it has failed to load

    @property
    def ready(self) -> bool:
        return self._writer is not None

    @property
    def local_pid(self) -> int | None:
        """The worker's process id, while it runs on this machine."""
        return self._child.pid if isinstance(self._child, LocalProcess) else None

    def send(self, message: ToWorker) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(ipc.frame(message))

    async def drain(self) -> None:
        """Wait until the worker has read most of what was sent, or has gone."""
        if self._writer:
            with suppress(ConnectionError):
                await self._writer.drain()

    async def send_files(self, groups: Sequence[FileGroup]) -> None:
        if self._writer:
            await _send_ahead(self._writer, groups)

    def kill(self) -> None:
        if self._child:
            ipc.spawn("kill", self._child.kill)

    async def run(self, must_load: Callable[[], bool]) -> None:
        """Keep a worker running. A failed load is retried, unless none has ever loaded and `must_load()` is true."""
        failures = 0
        while True:
            try:
                await self._run_once()
                failures = 0
            except (ImpastoError, OSError) as error:
                if self.description is None and must_load():
                    raise
                failures += 1
                delay = restart_delay(failures, first=1)
                log.error("%s did not start: %s. Trying again in %d s", self._name.capitalize(), error, delay)
                self._strand()
                await asyncio.sleep(delay)

    async def _run_once(self) -> None:
        async with self._launcher() as launcher:
            arguments = _WORKER, self._launch.python, self._launch.placement.env
            child = await _in_thread(lambda: launcher.start(*arguments), undo=lambda child: child.kill())
            status = await self._watch(child)
            self.deaths += 1
            log.error("%s died (%s). Starting another", self._name.capitalize(), cause_of(status))
            self._listener.on_death(status)

    @asynccontextmanager
    async def _launcher(self) -> AsyncIterator[Launcher]:
        """On Ray, hold a new placement group for each worker, so that none of the last is left and nodes may change."""
        if (reserve := self._launch.placement.reserve) is None:
            yield LocalLauncher()
            return
        async with AsyncExitStack() as stack:
            timer = asyncio.get_running_loop().call_later(_PLACEMENT_TIMEOUT, self._on_placement_timeout)
            stack.callback(timer.cancel)
            try:
                reservation = await _in_thread(reserve, undo=lambda reservation: reservation.release())
            except Exception as error:
                raise ImpastoError(f"Ray refused the placement group ({one_line(error)})") from error
            stack.push_async_callback(lambda: _in_thread(reservation.release))
            if not await _in_thread(reservation.wait):
                raise ImpastoError("Ray withdrew its placement group")
            timer.cancel()
            yield reservation.launchers[0]

    async def _watch(self, child: ProcessHandle) -> int:
        """Pass on a worker's messages until it ends, and return its exit status. Raises if it never became ready."""
        self._child, ended = child, _in_thread(child.wait)
        # A duplicate, as another thread shuts `child.sock` down, perhaps after asyncio has closed its own.
        try:
            reader, writer = await asyncio.open_connection(sock=child.sock.dup(), limit=2**22)
        except OSError:  # no descriptor is free, and the next try must not leave two workers
            self.kill()
            await ended
            child.sock.close()
            raise
        first: FromWorker | None = None
        started = time.monotonic()
        try:
            with suppress(ConnectionError):
                await _send_files(writer, self._launch.placement.files)
                writer.write(ipc.frame(self._launch.start))
            first = await ipc.read_async(reader, FromWorker)
            if isinstance(first, ReadyMsg):
                if self._launch.prepare:
                    await self._launch.prepare(functools.partial(_ask_before_ready, reader, writer))
                self.description, self._writer, self.stranded = first.description, writer, False
                self.memory = first.memory
                self.load_seconds = min(self.load_seconds, time.monotonic() - started)
                self._listener.on_ready()
                while True:  # no variable keeps a message, or an idle server would hold the last output
                    self._listener.on_message(await ipc.read_async(reader, FromWorker))
        except EOFError:
            pass
        finally:
            self._writer = None
            self._listener.on_change()
            writer.transport.abort()
            ipc.hang_up(child.sock)
            if not (await asyncio.wait([ended], timeout=EXIT_GRACE_SECONDS))[0]:
                self.kill()
            status = await ended
            self._child = None
            child.sock.close()
        if first is None and child.exit_reason:
            raise ImpastoError(f"the worker {child.exit_reason}")
        if first is None:
            raise ModelError(f"the worker died while loading ({cause_of(status)}); check that the model fits in memory")
        if isinstance(first, LoadFailedMsg):
            raise load_error(first)
        return status

    def _on_placement_timeout(self) -> None:
        log.warning("%s is waiting for room in the cluster", self._name.capitalize())
        self._strand()

    def _strand(self) -> None:
        self.stranded = True
        self._listener.on_change()


async def _send_files(writer: asyncio.StreamWriter, groups: Sequence[FileGroup]) -> None:
    for group in groups:
        messages = group.messages()
        while message := await asyncio.to_thread(next, messages, None):
            writer.write(ipc.frame(message))
            await writer.drain()


async def _send_ahead(writer: asyncio.StreamWriter, groups: Sequence[FileGroup]) -> None:
    """Send the files of a query. If that fails, the query reports it, as the worker then lacks them or has gone."""
    try:
        await _send_files(writer, groups)
    except OSError as error:
        log.warning("Cannot send %s to a worker (%s)", groups[0].path, reason(error))


async def _ask_before_ready(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, groups: Sequence[FileGroup], make: MakeQuery
) -> Data:
    """Query a worker that has been sent nothing else since it loaded. This raises EOFError if it dies."""
    await _send_ahead(writer, groups)
    writer.write(ipc.frame(make("prepare")))
    reply: FromWorker
    while not isinstance(reply := await ipc.read_async(reader, FromWorker), ReplyMsg):
        pass  # it reports what it is working on
    if reply.error:
        raise ApiError.from_event(reply.error)
    return reply.result


def _in_thread(call: Callable[[], T], undo: Callable[[T], object] | None = None) -> asyncio.Future[T]:
    """Run a call on a new daemon thread: it may block while a worker lives, which would fill a pool or delay exit.

    If the future is cancelled, `undo` is called with the result once there is one.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    def after(waited: asyncio.Future[T]) -> None:
        if undo and waited.cancelled():
            result.add_done_callback(lambda _: result.exception() or ipc.spawn("undo", undo, result.result()))

    result.set_running_or_notify_cancel()
    ipc.spawn("supervise", run)
    waited = asyncio.wrap_future(result)
    waited.add_done_callback(after)
    return waited
