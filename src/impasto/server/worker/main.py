"""The entry point of a server's worker process. Its argument is CHANNEL_FD, and it exits when that socket closes."""

import gc
import pkgutil
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from impasto.errors import ImpastoError, RequestError, one_line
from impasto.runtime import child, ipc
from impasto.server import protocol
from impasto.server.errors import explain
from impasto.server.file_sync import receive_files
from impasto.server.logs import log, start_log
from impasto.server.protocol import Data, EventMsg, FromWorker, JobSpec, ProgressEvent, ReplyMsg, StartMsg, ToWorker
from impasto.server.worker.activity import Activity, Tracked

_PROGRESS_INTERVAL = 1.0  # seconds, for progress that only the load balancer needs
_FLUSH_TIMEOUT = 0.5  # seconds


class Outbox:
    """Sends from a thread of its own, so that the device need not wait for the socket. Stale progress is dropped."""

    def __init__(self, channel: ipc.Channel[ToWorker, FromWorker]) -> None:
        self._channel = channel
        self._queue: queue.SimpleQueue[FromWorker | threading.Event] = queue.SimpleQueue()
        self.put = self._queue.put

    def run(self) -> None:
        while True:
            self._send([self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))])

    def flush(self) -> None:
        """Wait, though not for long, until all that was put has been sent."""
        self._queue.put(sent := threading.Event())
        sent.wait(_FLUSH_TIMEOUT)

    def _send(self, messages: list[FromWorker | threading.Event]) -> None:
        latest = {id: message for message in messages if (id := _progress_of(message))}
        for message in messages:
            if isinstance(message, threading.Event):
                message.set()
            elif not (id := _progress_of(message)) or latest[id] is message:
                self._channel.send(message)


class Worker:
    """Loads a `Service`, and calls it for each message from the HTTP process."""

    _service: protocol.Service

    def __init__(self, channel: ipc.Channel[ToWorker, FromWorker], start: StartMsg) -> None:
        self._channel, self._start = channel, start
        self._outbox = Outbox(channel)
        self._activity = Activity(self._outbox.put, self._outbox.flush)
        self._is_tracked = False
        self._admission = ThreadPoolExecutor(1, "impasto-admit")  # one thread, so that jobs keep their order
        # Videos and audio take long to decode, and may wait for memory, so they hold up only each other.
        self._clip_admission = ThreadPoolExecutor(1, "impasto-decode")
        self._clip_validation = ThreadPoolExecutor(1, "impasto-validate")
        self._control = ThreadPoolExecutor(2, "impasto-control")  # stats are answered during a long sleep
        self._admitting: set[str] = set()  # the jobs that are in admission and not cancelled

    def run(self) -> None:
        start_log(self._start.log_level)
        child.exit_after("send", self._outbox.run)  # a worker that can no longer send must not look alive
        receiver = child.exit_after("receive", lambda: self._channel.dispatch(self._on_message))
        try:
            self._service = pkgutil.resolve_name(self._start.service)(self._start.settings)
            if isinstance(self._service, Tracked):
                self._service.track(self._activity)
                self._is_tracked = True
            gc.collect()
            gc.freeze()  # or each full collection stalls every job while it walks the libraries' objects
            self._outbox.put(protocol.ReadyMsg(self._service.describe()))
            if isinstance(self._service, protocol.Staged):
                self._service.watch(self._outbox.put)
        except Exception as error:
            log.debug("Loading failed", exc_info=error)
            field, text = (error.field, error.reason) if isinstance(error, RequestError) else (None, str(error))
            if not isinstance(error, ImpastoError):
                text = f"cannot load the model ({type(error).__name__}: {one_line(error)}); try --log-level debug"
            self._outbox.put(protocol.LoadFailedMsg(text, field))
        receiver.join()

    def _on_message(self, message: ToWorker) -> None:
        match message:
            case protocol.SubmitMsg(id, spec, suspect):
                self._activity.add(id, suspect)
                self._admitting.add(id)
                (self._clip_admission if spec.has_clips else self._admission).submit(self._submit, id, spec)
            case protocol.CancelMsg(id):
                self._admitting.discard(id)
                self._service.cancel(id)
                self._activity.remove(id)
            case protocol.ClearMsg(id):
                self._activity.clear(id)
            case protocol.ProbeMsg(id):
                self._reply(id, lambda: msgspec.structs.asdict(self._activity.status()))
            case protocol.AdmitMsg(id, spec):
                thread = self._clip_validation if spec.has_clips else self._admission
                thread.submit(self._reply, id, lambda: self._admit(id, spec))
            case protocol.StatsMsg(id):
                self._control.submit(self._reply, id, self._service.stats)
            case protocol.SleepMsg(id):
                self._control.submit(self._reply, id, self._service.sleep)
            case protocol.WakeMsg(id):
                self._control.submit(self._reply, id, self._service.wake)

    def _admit(self, id: str, spec: JobSpec) -> Data:
        with self._activity.working(id):
            return self._service.admit(spec)

    def _submit(self, id: str, spec: JobSpec) -> None:
        send: Callable[[EventMsg], None] = self._outbox.put
        if self._start.metered and not spec.progress:
            spec, send = msgspec.structs.replace(spec, progress=True), _throttled(send)

        def emit(event: protocol.JobEvent) -> None:
            send(EventMsg(id, event))
            if isinstance(event, protocol.Completed | protocol.Failed):
                self._activity.remove(id)

        try:
            if id in self._admitting:
                if not self._is_tracked:
                    self._activity.start(id)
                with self._activity.working(id):
                    self._service.submit(id, spec, emit)
        except Exception as error:
            emit(explain(error).to_event())
        try:
            self._admitting.remove(id)
        except KeyError:  # cancelled during its admission
            self._service.cancel(id)

    def _reply(self, id: str, method: Callable[[], Data | None]) -> None:
        try:
            self._outbox.put(ReplyMsg(id, method() or {}))
        except Exception as error:
            self._outbox.put(ReplyMsg(id, error=explain(error).to_event()))


def _progress_of(message: object) -> str | None:
    """Return the id of the job whose progress a message reports, if it does."""
    return message.id if isinstance(message, EventMsg) and isinstance(message.event, ProgressEvent) else None


def _throttled(send: Callable[[EventMsg], None]) -> Callable[[EventMsg], None]:
    """Wrap `send` to drop most progress events. Load balancing needs a job's first step, its last, and a few more."""
    due = 0.0

    def throttled(message: EventMsg) -> None:
        nonlocal due
        if isinstance(message.event, ProgressEvent) and message.event.fraction < 1:
            if (now := time.monotonic()) < due:
                return
            due = now + _PROGRESS_INTERVAL
        send(message)

    return throttled


def main() -> None:
    (sock,) = child.attach()
    channel: ipc.Channel[ToWorker, FromWorker] = ipc.Channel(sock, ToWorker)
    try:
        start = receive_files(iter(channel.receive, None))
    except EOFError:
        return
    Worker(channel, start).run()


if __name__ == "__main__":
    main()
