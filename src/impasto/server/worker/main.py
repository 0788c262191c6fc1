"""The worker process: it joins one inherited socket to one service, and ends when the socket does."""

import contextlib
import gc
import os
import pkgutil
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from impasto.errors import ImpastoError, RequestError, one_line
from impasto.runtime import ipc
from impasto.runtime.ipc import LENGTH, frame
from impasto.server.errors import explain
from impasto.server.file_sync import receive_files
from impasto.server.logs import log, start_log
from impasto.server.protocol import (
    AdmitMsg,
    CancelMsg,
    Data,
    EventMsg,
    FromWorker,
    JobSpec,
    LoadFailedMsg,
    ProgressEvent,
    ReadyMsg,
    ReplyMsg,
    Service,
    SleepMsg,
    Staged,
    StatsMsg,
    SubmitMsg,
    ToWorker,
    WakeMsg,
    decode_to_worker,
    emitter,
)

_ROUTERS_PACE = 1.0  # seconds


class Outbox:
    """Sends from a thread of its own, so that the device never waits for the socket."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._queue: queue.SimpleQueue[FromWorker] = queue.SimpleQueue()

    def put(self, message: FromWorker) -> None:
        self._queue.put(message)

    def run(self) -> None:
        while True:
            self._send([self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))])

    def _send(self, messages: list[FromWorker]) -> None:
        latest = {id: message for message in messages if (id := _progress_of(message))}
        for message in messages:
            if not (id := _progress_of(message)) or latest[id] is message:
                self._channel.sendall(frame(message))


class Worker:
    _service: Service
    _metered: bool  # the front routes by progress, whether or not a client asks for it

    def __init__(self, channel: socket.socket) -> None:
        self._input = channel.makefile("rb")
        self._outbox = Outbox(channel)
        self._admission = ThreadPoolExecutor(1, "impasto-admit")  # one, so that jobs keep their order
        self._control = ThreadPoolExecutor(2, "impasto-control")  # stats are answered during a long sleep
        self._wanted: set[str] = set()  # jobs on their way through admission

    def run(self) -> None:
        start = receive_files(iter(self._receive, None))
        self._metered = start.metered
        start_log(start.log_level)
        # The socket is watched from the first, so that a worker that is still loading also ends with its parent.
        ipc.spawn("send", _or_exit, self._outbox.run)
        ipc.spawn("listen", _or_exit, self._listen)
        try:
            self._service = pkgutil.resolve_name(start.service)(start.settings)
            gc.collect()
            gc.freeze()  # or each full collection stalls every job while it walks the libraries' objects
            self._outbox.put(ReadyMsg(self._service.describe()))
            if isinstance(self._service, Staged):
                self._service.watch(self._outbox.put)
        except Exception as error:
            log.debug("Loading failed", exc_info=error)
            field, text = (error.field, error.reason) if isinstance(error, RequestError) else (None, str(error))
            if not isinstance(error, ImpastoError):
                text = f"cannot load the model ({type(error).__name__}: {one_line(error)}); try --log-level debug"
            self._outbox.put(LoadFailedMsg(text, field))
        threading.Event().wait()

    def _receive(self) -> ToWorker:
        header = self._input.read(LENGTH.size)
        if len(header) == LENGTH.size and len(body := self._input.read(size := LENGTH.unpack(header)[0])) == size:
            return decode_to_worker(body)
        os._exit(0)

    def _listen(self) -> None:
        while True:
            self._take(self._receive())

    def _take(self, message: ToWorker) -> None:
        match message:
            case SubmitMsg(id, spec):
                self._wanted.add(id)
                self._admission.submit(self._submit, id, spec)
            case CancelMsg(id):
                self._wanted.discard(id)
                self._service.cancel(id)
            case AdmitMsg(id, spec):
                self._admission.submit(self._answer, id, lambda: self._service.admit(spec))
            case StatsMsg(id):
                self._control.submit(self._answer, id, self._service.stats)
            case SleepMsg(id):
                self._control.submit(self._answer, id, self._service.sleep)
            case WakeMsg(id):
                self._control.submit(self._answer, id, self._service.wake)

    def _submit(self, id: str, spec: JobSpec) -> None:
        try:
            send: Callable[[EventMsg], None] = self._outbox.put
            if self._metered and not spec.progress:
                spec, send = msgspec.structs.replace(spec, progress=True), _thinned(send)
            if id in self._wanted:
                self._service.submit(id, spec, emitter(id, send))
        except Exception as error:
            self._outbox.put(EventMsg(id, explain(error).to_event()))
        try:
            self._wanted.remove(id)
        except KeyError:  # cancelled during its admission
            self._service.cancel(id)

    def _answer(self, id: str, method: Callable[[], Data | None]) -> None:
        try:
            self._outbox.put(ReplyMsg(id, method() or {}))
        except Exception as error:
            self._outbox.put(ReplyMsg(id, error=explain(error).to_event()))


def _progress_of(message: FromWorker) -> str | None:
    """Return the id of the job whose progress a message reports, if it does."""
    return message.id if isinstance(message, EventMsg) and isinstance(message.event, ProgressEvent) else None


def _thinned(send: Callable[[EventMsg], None]) -> Callable[[EventMsg], None]:
    """Routing needs a job's first step, its last, and a few between."""
    due = 0.0

    def thinned(message: EventMsg) -> None:
        nonlocal due
        if isinstance(message.event, ProgressEvent) and message.event.fraction < 1:
            if (now := time.monotonic()) < due:
                return
            due = now + _ROUTERS_PACE
        send(message)

    return thinned


def _or_exit(loop: Callable[[], None]) -> None:
    """A worker that can no longer hear or speak must not look alive."""
    try:
        with contextlib.suppress(ConnectionError):
            loop()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    # Ctrl-C and service managers signal the whole group. The parent drains, and then closes the socket.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    inherited = socket.socket(fileno=int(sys.argv[1]))
    inherited.set_inheritable(False)
    Worker(inherited).run()
