"""The entry point of a server's worker process. Its argument is CHANNEL_FD, and it exits when that socket closes."""

import functools
import gc
import pkgutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from impasto.media.budget import Budget
from impasto.runtime import child, ipc
from impasto.server import protocol
from impasto.server.errors import explain, load_failure
from impasto.server.file_sync import FileReceiver, delete_received, receive_files
from impasto.server.logs import log, start_log
from impasto.server.options import Limits
from impasto.server.protocol import Data, EventMsg, FromWorker, JobSpec, ProgressEvent, ReplyMsg, StartMsg, ToWorker
from impasto.server.worker.activity import Activity, Tracked
from impasto.server.worker.decode_queue import KINDS, DecodeQueue, Prechecked, kind_of_inputs
from impasto.server.worker.outbox import Outbox
from impasto.utils import malloc

_PROGRESS_INTERVAL = 1.0  # seconds, for progress that only the load balancer needs
_PROBES_BEFORE_TRIM = 3  # they come once a second


class Worker:
    """Loads a `Service`, and calls it for each message from the HTTP process."""

    _service: protocol.Service

    def __init__(self, channel: ipc.Channel[ToWorker, FromWorker], start: StartMsg) -> None:
        self._channel, self._start = channel, start
        self._outbox = Outbox(channel)
        self._activity = Activity(self._outbox.put, self._outbox.flush)
        self._is_tracked = False
        self._resumable: protocol.Resumable | None = None
        self._sharing: protocol.Sharing | None = None
        self._admission = ThreadPoolExecutor(1, "impasto-admit")  # one thread, so that jobs keep their order
        # Files take time to decode, and may wait for memory, so a job holds up only those with files like its own.
        self._max_decoded = Limits.parse(start.settings.get("limits", {})).decoded_bytes
        self._queues = {kind: DecodeQueue(kind, self._max_decoded) for kind in KINDS}
        self._control = ThreadPoolExecutor(3, "impasto-control")  # stats are answered during a long sleep
        self._additions = ThreadPoolExecutor(1, "impasto-add")  # a download or a large file holds up nothing else
        self._files = FileReceiver()  # for the next addition
        self._admitting: set[str] = set()  # the jobs that are in admission and not cancelled
        self._idle_probes = 0  # in a row

    def run(self) -> None:
        start_log(self._start.log_level, self._start.settings.get("label"))
        child.exit_after("send", self._outbox.run)  # a worker that can no longer send must not look alive
        receiver = child.exit_after("receive", lambda: self._channel.dispatch(self._on_message))
        try:
            self._service = pkgutil.resolve_name(self._start.service)(self._start.settings)
            if isinstance(self._service, Tracked):
                self._service.track(self._activity)
                self._is_tracked = True
            if isinstance(self._service, protocol.Resumable):
                self._resumable = self._service
            gc.collect()
            gc.freeze()  # or each full collection stalls every job while it walks the libraries' objects
            if isinstance(self._service, protocol.Sharing) and "device_bytes" in self._start.settings:
                self._sharing = self._service
            memory = self._sharing.memory_use() if self._sharing else None
            self._outbox.put(protocol.ReadyMsg(self._service.describe(), memory))
            if isinstance(self._service, protocol.Staged):
                self._service.watch(self._outbox.put)
        except Exception as error:
            log.debug("Loading failed", exc_info=error)
            self._outbox.put(load_failure(error))
        receiver.join()

    def _on_message(self, message: ToWorker) -> None:
        match message:
            case protocol.CheckpointMsg(id, output, data) if self._resumable:
                self._resumable.add_checkpoint(id, output, data)
            case protocol.SubmitMsg(id, spec, suspect):
                self._idle_probes = 0
                self._activity.add(id, suspect)
                self._admitting.add(id)
                self._admission.submit(self._route_job, id, spec)
            case protocol.CancelMsg(id):
                self._admitting.discard(id)
                self._service.cancel(id)
                self._forget(id)
            case protocol.ClearMsg(id):
                self._activity.clear(id)
            case protocol.ShareMsg(working, device_bytes) if self._sharing:
                self._sharing.set_share(working, device_bytes)
            case protocol.ReleaseMsg(id):
                self._control.submit(self._reply, id, self._sharing.release_memory if self._sharing else dict)
            case protocol.ProbeMsg(id):
                self._reply(id, lambda: msgspec.structs.asdict(self._activity.status()))
                self._return_memory_if_idle()
            case protocol.AdmitMsg(id, spec):
                self._admission.submit(self._route_query, id, spec)
            case protocol.PrecheckMsg(id, spec):
                self._admission.submit(self._reply, id, functools.partial(self._precheck, id, spec))
            case protocol.StatsMsg(id):
                self._control.submit(self._reply, id, self._stats)
            case protocol.SleepMsg(id):
                self._control.submit(self._reply, id, self._service.sleep)
            case protocol.WakeMsg(id):
                self._control.submit(self._reply, id, self._service.wake)
            case protocol.FileChunkMsg() | protocol.FileEndMsg():
                self._files.receive(message)
            case protocol.AddMsg(id):
                files, self._files = self._files, FileReceiver()
                self._additions.submit(self._reply, id, functools.partial(self._add, message, files))
            case protocol.RemoveMsg(id) if isinstance(self._service, protocol.Extensible):
                self._additions.submit(self._service.remove, id)
                self._additions.submit(delete_received, id)

    def _add(self, message: protocol.AddMsg, files: FileReceiver) -> Data:
        assert isinstance(self._service, protocol.Extensible)
        addition = message.addition
        for _, path in files.finish():
            addition = msgspec.structs.replace(addition, source=str(path))
        with self._activity.working(message.id):
            return self._service.add(addition, message.is_checked)

    def _route_job(self, id: str, spec: JobSpec) -> None:
        try:
            queue = self._queue_for(id, spec)
        except Exception as error:
            self._admitting.discard(id)
            self._outbox.put(EventMsg(id, explain(error).to_event()))
            self._forget(id)
            return
        if queue is None:
            self._submit(id, spec)
            return
        # A stream that has to wait opens early, for its keep-alives. Otherwise a damaged file still gets its 400.
        accept = functools.partial(self._outbox.put, EventMsg(id, protocol.Accepted()))
        may_open = spec.stream and isinstance(self._service, Prechecked)
        queue.add(id, spec.priority, functools.partial(self._submit, id, spec), accept if may_open else None)
        if id not in self._admitting:  # it may have been cancelled before it was added
            queue.remove_waiting(id)

    def _route_query(self, id: str, spec: JobSpec) -> None:
        try:
            queue = self._queue_for(id, spec)
        except Exception as error:
            self._outbox.put(ReplyMsg(id, error=explain(error).to_event()))
            return
        answer = functools.partial(self._reply, id, lambda: self._admit(id, spec))
        if queue is None:
            answer()
        else:
            queue.validation.submit(answer)

    def _precheck(self, id: str, spec: JobSpec) -> None:
        """Check a job as its submission would, up to the decoding of its files."""
        if isinstance(self._service, Prechecked) and self._queue_for(id, spec) is None:
            self._admit(id, spec)

    def _queue_for(self, id: str, spec: JobSpec) -> DecodeQueue | None:
        """Return the queue for a job's files, if it has any. A bad job is refused first, so that it does not wait."""
        if (kind := kind_of_inputs(spec)) is None:
            return None
        if isinstance(self._service, Prechecked):
            with self._activity.working(id):
                self._service.precheck(spec)
        return self._queues[kind]

    def _forget(self, id: str) -> None:
        self._activity.remove(id)
        if self._resumable:
            self._resumable.drop_checkpoints(id)
        for queue in self._queues.values():
            queue.remove(id)

    def _return_memory_if_idle(self) -> None:
        """Return what malloc has kept of large jobs. A busy worker keeps it, as its next job is faster there."""
        self._idle_probes = self._idle_probes + 1 if self._activity.is_idle else 0
        if self._idle_probes == _PROBES_BEFORE_TRIM:
            self._control.submit(malloc.collect_and_trim)

    def _stats(self) -> Data:
        queues = self._queues.values()
        inputs = {"bytes": sum(queue.held for queue in queues), "waiting": sum(queue.waiting for queue in queues)}
        return self._service.stats() | {"decoded_inputs": inputs}

    def _admit(self, id: str, spec: JobSpec) -> Data:
        with self._activity.working(id):
            return self._service.admit(spec)

    def _submit(self, id: str, spec: JobSpec) -> int:
        """Start a job, and return the bytes that its files were decoded to."""
        budget = Budget(max_bytes=self._max_decoded)
        send: Callable[[EventMsg], None] = self._outbox.put
        if self._start.metered and not spec.progress:
            spec, send = msgspec.structs.replace(spec, progress=True), _throttled(send)

        def emit(event: protocol.JobEvent) -> None:
            send(EventMsg(id, event))
            if isinstance(event, protocol.LastEvent):
                self._forget(id)
            elif isinstance(event, protocol.CheckpointEvent):
                self._activity.on_checkpoint(id)

        try:
            if id in self._admitting:
                if not self._is_tracked:
                    self._activity.start(id)
                with self._activity.working(id), budget.applied():
                    self._service.submit(id, spec, emit)
        except Exception as error:
            emit(explain(error).to_event())
        try:
            self._admitting.remove(id)
        except KeyError:  # cancelled during its admission
            self._service.cancel(id)
            self._forget(id)
        return budget.spent

    def _reply(self, id: str, method: Callable[[], Data | None]) -> None:
        try:
            self._outbox.put(ReplyMsg(id, method() or {}))
        except Exception as error:
            self._outbox.put(ReplyMsg(id, error=explain(error).to_event()))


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
