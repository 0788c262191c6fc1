"""A stage's input queue, and the policy for returning credits to its senders.

A credit is held only while this stage is the bottleneck: for a request in its queue, or a chunk that a running request
has yet to read. While the stage itself waits for upstream, it holds none for its queue. So a sender only ever waits
for a stage that is making progress, and no cycle of waits can form.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal

from impasto.errors import GenerationError
from impasto.graph.hooks import selected_stages
from impasto.graph.spec import StageSpec
from impasto.graph.transport.edge import Ack, Header
from impasto.graph.worker.factory import BuiltStage, Function


class EndedRequests:
    """The numbers of ended requests, so that a late message starts nothing. It takes no space when idle."""

    def __init__(self, floor: int) -> None:
        self._floor = floor  # every request below this has ended
        self._above: set[int] = set()

    def add(self, number: int, floor: int) -> None:
        self._above.add(number)
        if floor > self._floor or number < self._floor:
            self._floor = max(floor, self._floor)
            self._above = {each for each in self._above if each >= self._floor}

    def __contains__(self, number: int) -> bool:
        return number in self._above or number < self._floor  # `add` raises the floor first, so this needs no lock


class StageRequest:
    """The messages that a stage has received for one request, and whether it can run. The inbox's lock guards it."""

    def __init__(self, spec: StageSpec, header: Header, lock: threading.Lock) -> None:
        self._spec = spec
        self.number, self.request_id = header.number, header.request_id
        self.state: Literal["waiting", "queued", "running", "done"] = "waiting"
        self.cancelled = threading.Event()
        self.changed = threading.Condition(lock)
        self.queued_at = 0.0
        self.client_payload: list[object] = []  # holds the client's payload once that has arrived
        self.payloads: dict[str, object] = {}  # by sender
        self.complete = False  # every payload that it waits for has arrived
        self.chunks: deque[object] = deque()
        self.streamed = False
        self.failed = False
        self._answered: set[str] = set()  # the senders whose payload or skip has arrived
        self._wanted: list[str] | None = None  # the senders that wait_for_fn chose
        self._endings: dict[str, str] = {}  # how each streamer closed its stream
        self._payload_acks: list[Ack] = []
        self._chunk_acks: deque[Ack] = deque()  # for the newest chunks, whose credits are still held

    def add(self, source: str, header: Header, value: object, ack: Ack, wait_for_fn: Function | None) -> None:
        if header.kind == "chunk" and self.state != "done":
            self.chunks.append(value)
            self._chunk_acks.append(ack)
            self.streamed = True
            return
        self._payload_acks.append(ack)
        if header.kind == "payload" and self.complete and not self._spec.joins:
            raise GenerationError(f"a second payload came, from {source}; join them with wait_for and merge_fn")
        if self.state == "done":
            return
        if header.kind == "request":
            self.client_payload = [value]
        elif header.kind not in ("payload", "skip"):
            self._endings[source] = header.kind
        elif not self.complete:
            self._answered.add(source)
            if header.kind == "payload":
                self.payloads[source] = value
                ask = wait_for_fn if self._wanted is None else None
                if ask and (answer := ask(self.request_id, source, value)) is not None:
                    self._wanted = selected_stages(answer, self._spec.senders, "wait_for_fn")
            self._join()

    def _join(self) -> None:
        wanted = (self._wanted or self._spec.senders) if self._spec.joins else list(self.payloads)
        missing = [source for source in wanted if source not in self.payloads]
        if wanted and not missing:
            self.payloads = {source: self.payloads[source] for source in wanted}
            self.complete = True
        elif self.payloads and len(self._answered) == len(self._spec.senders):
            cause = f"it waits for {', '.join(missing)}, which this request's route left out"
            raise GenerationError(f"{cause}; have a wait_for_fn name only the stages that run")

    @property
    def streams_closed(self) -> bool:
        return len(self._endings) == len(self._spec.streamers)

    @property
    def cut(self) -> bool:
        """Whether its streams have closed with stream_done_to_fn leaving this stage out."""
        return self.streams_closed and "cut" in self._endings.values() and "end" not in self._endings.values()

    @property
    def left_out(self) -> bool:
        """Whether the request's route bypasses this stage."""
        if self.cut:
            return True
        if self._spec.senders:
            return not self.complete and not self.payloads and len(self._answered) == len(self._spec.senders)
        return self.streams_closed and "end" not in self._endings.values()

    @property
    def ready(self) -> bool:
        if self._spec.starts_on_chunk and self.streamed:
            return True
        return self.complete if self._spec.senders else self.streams_closed

    def next_chunk(self) -> object:
        if len(self._chunk_acks) == len(self.chunks):
            self._chunk_acks.popleft()()
        return self.chunks.popleft()

    def return_credits(self, chunks_too: bool = True) -> None:
        while self._payload_acks:
            self._payload_acks.pop()()
        while chunks_too and self._chunk_acks:
            self._chunk_acks.popleft()()

    def clear(self) -> None:
        self.state = "done"
        self.return_credits()
        self.client_payload, self.payloads = [], {}
        self.chunks.clear()
        self.changed.notify_all()


class Inbox:
    """Collects a stage's messages by request, and queues each request once it can run. Thread-safe."""

    def __init__(self, spec: StageSpec, ended: EndedRequests, built: BuiltStage, wait_for_fn: Function | None) -> None:
        self._spec, self._ended, self._batch = spec, ended, built.settings.batch
        self._needs_request, self._wait_for_fn = built.takes_context, wait_for_fn
        self._lock = threading.Lock()
        self._queued = threading.Condition(self._lock)
        self._requests: dict[int, StageRequest] = {}
        self._queue: dict[int, StageRequest] = {}
        self._running: set[StageRequest] = set()
        self._blocked: dict[Callable[[], bool], StageRequest] = {}  # blocked on upstream, by the awaited condition

    def add(self, source: str, header: Header, value: object, ack: Ack) -> StageRequest | None:
        """Accept a message. If it shows that the request bypasses this stage, return the request, to be skipped."""
        with self._lock:
            if header.number in self._ended:
                ack()
                return None
            if (request := self._requests.get(header.number)) is None:
                request = self._requests[header.number] = StageRequest(self._spec, header, self._lock)
            try:
                request.add(source, header, value, ack, self._wait_for_fn)
            except BaseException:
                request.failed = True
                self._stop(request)
                raise
            if request.state != "done" and request.left_out:
                idle = request.state != "running"
                self._stop(request)
                return request if idle else None
            if request.state == "waiting" and request.ready and (request.client_payload or not self._needs_request):
                request.state, request.queued_at = "queued", time.perf_counter()
                self._queue[request.number] = request
                self._queued.notify()
            self._apply_credit_policy(request)
            self._fill_batch()
            request.changed.notify_all()
            return None

    def take(self) -> list[StageRequest]:
        """Wait for a request, and take as many as make a batch."""
        with self._lock:
            self._queued.wait_for(lambda: self._queue)
            requests = list(itertools.islice(self._queue.values(), self._batch or 1))
            for request in requests:
                del self._queue[request.number]
                request.state = "running"
                request.return_credits(chunks_too=False)
            self._running.update(requests)
            self._fill_batch()
            return requests

    def chunks(self, request: StageRequest) -> Iterator[object]:
        """Yield a request's chunks as they arrive, until its streams close or it is cancelled."""
        while True:
            with self._lock:
                self._await_upstream(request, lambda: bool(request.chunks) or request.streams_closed)
                if request.cancelled.is_set() or not request.chunks:
                    return
                chunk = [request.next_chunk()]
            yield chunk.pop()  # no variable keeps the chunk, which may hold a relay's slot

    def payloads(self, request: StageRequest) -> dict[str, object]:
        """Wait for a request's payloads, and return them by sender. Empty if none will come."""
        with self._lock:
            self._await_upstream(request, lambda: request.complete or not self._spec.senders)
            return request.payloads if request.complete else {}

    def finish(self, request: StageRequest) -> None:
        with self._lock:
            self._running.discard(request)
            request.clear()

    def drop(self, number: int) -> None:
        with self._lock:
            if request := self._requests.pop(number, None):
                self._stop(request)

    def gauges(self) -> dict[str, int]:
        with self._lock:
            held = len(self._running.union(self._requests.values()))
            return {"queue": len(self._queue), "running": len(self._running), "held": held}

    def _stop(self, request: StageRequest) -> None:
        request.cancelled.set()
        self._queue.pop(request.number, None)
        request.clear()
        self._fill_batch()

    def _apply_credit_policy(self, request: StageRequest) -> None:
        if request.state == "running":
            is_blocked = any(each is request and not arrived() for arrived, each in self._blocked.items())
            request.return_credits(chunks_too=is_blocked)
        elif request.state == "done" or not request.ready or not all(arrived() for arrived in self._blocked):
            request.return_credits()

    def _fill_batch(self) -> None:
        """Return the credits of the next batch's requests, so that it can fill however few credits its senders have."""
        for request in itertools.islice(self._queue.values(), self._batch or 0):
            request.return_credits()

    def _await_upstream(self, request: StageRequest, arrived: Callable[[], bool]) -> None:
        """Wait until `arrived()`. The queue's credits go back first, as upstream may be waiting for one."""
        if not arrived():
            for each in (request, *self._queue.values()):
                each.return_credits()
            self._blocked[arrived] = request
            request.changed.wait_for(lambda: arrived() or request.state == "done")
            del self._blocked[arrived]
