"""The messages that a worker has yet to send to the HTTP process."""

import queue
import threading

from impasto.runtime import ipc
from impasto.server.protocol import ChunkEvent, EventMsg, FromWorker, ProgressEvent, ToWorker, payload_size

_MAX_CHUNK_BYTES = 2**23
_FLUSH_TIMEOUT = 0.5  # seconds


class Outbox:
    """Sends from a thread of its own, so that the device need not wait for the socket. Stale progress is dropped.

    Only a graph's chunks are unlimited in number, so only they wait for room. The HTTP process reads whatever its
    clients do, so that slows a stage only when it is faster than that process.
    """

    def __init__(self, channel: ipc.Channel[ToWorker, FromWorker]) -> None:
        self._channel = channel
        self._queue: queue.SimpleQueue[FromWorker | threading.Event] = queue.SimpleQueue()
        self._chunk_bytes = 0
        self._overdue: threading.Event | None = None  # of the last flush that timed out
        self._sent = threading.Condition()

    def put(self, message: FromWorker) -> None:
        if size := _chunk_size(message):
            with self._sent:
                self._sent.wait_for(lambda: self._chunk_bytes < _MAX_CHUNK_BYTES)
                self._chunk_bytes += size
        self._queue.put(message)

    def run(self) -> None:
        while True:
            self._send([self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))])

    def flush(self) -> None:
        """Wait, though not for long, until all that was put has been sent. A backlog is waited for only once."""
        if self._overdue and not self._overdue.is_set():
            return
        self._queue.put(sent := threading.Event())
        if not sent.wait(_FLUSH_TIMEOUT):
            self._overdue = sent

    def _send(self, messages: list[FromWorker | threading.Event]) -> None:
        latest = {id: message for message in messages if (id := _progress_of(message))}
        for message in messages:
            if isinstance(message, threading.Event):
                message.set()
            elif not (id := _progress_of(message)) or latest[id] is message:
                self._channel.send(message)
        with self._sent:
            self._chunk_bytes -= sum(map(_chunk_size, messages))
            self._sent.notify_all()


def _chunk_size(message: object) -> int:
    return payload_size(message.event) if isinstance(message, EventMsg) and isinstance(message.event, ChunkEvent) else 0


def _progress_of(message: object) -> str | None:
    """Return the id of the job whose progress a message reports, if it does."""
    return message.id if isinstance(message, EventMsg) and isinstance(message.event, ProgressEvent) else None
