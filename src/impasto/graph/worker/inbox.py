"""A stage's requests, from their first message to their end, and when their senders get their credits back.

A credit is kept only while this stage is the one that is behind: for a request in its queue, or a chunk that a running
request has yet to read. While the stage itself waits for upstream it keeps none for its queue. So a sender only ever
waits for a stage that is making progress, and no ring of waits can form.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from impasto.graph.spec import StageSpec
from impasto.graph.transport.link import Ack, Header
from impasto.graph.worker.stage_request import StageRequest


class Ended:
    """The requests that are over, so that a late message starts nothing. Empty again when none is in flight."""

    def __init__(self, floor: int) -> None:
        self._floor = floor  # all below it are over
        self._above: set[int] = set()

    def add(self, number: int, floor: int) -> None:
        self._above.add(number)
        if floor > self._floor or number < self._floor:
            self._floor = max(floor, self._floor)
            self._above = {each for each in self._above if each >= self._floor}

    def __contains__(self, number: int) -> bool:
        return number in self._above or number < self._floor  # in this order, it needs no lock


class Inbox:
    def __init__(
        self, spec: StageSpec, ended: Ended, batch: int | None, needs_request: bool, choose: Callable[..., Any] | None
    ) -> None:
        self._spec, self._ended, self._batch = spec, ended, batch
        self._needs_request, self._choose = needs_request, choose
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._visits: dict[int, StageRequest] = {}
        self._queue: dict[int, StageRequest] = {}
        self._running: set[StageRequest] = set()
        self._starved: dict[Callable[[], bool], StageRequest] = {}  # by what each waits for

    def add(self, source: str, header: Header, value: Any, ack: Ack) -> StageRequest | None:
        """Returns the visit if this message shows that it will never run, for the caller to tell those downstream."""
        with self._lock:
            if header.number in self._ended:
                ack()
                return None
            if (visit := self._visits.get(header.number)) is None:
                visit = self._visits[header.number] = StageRequest(self._spec, header, self._lock)
            try:
                visit.add(source, header, value, ack, self._choose)
            except BaseException:
                visit.failed = True
                self._stop(visit)
                raise
            if visit.state != "done" and visit.left_out:
                idle = visit.state != "running"
                self._stop(visit)
                return visit if idle else None
            if visit.state == "waiting" and visit.ready and (visit.request or not self._needs_request):
                visit.state, visit.queued_at = "queued", time.perf_counter()
                self._queue[visit.number] = visit
                self._work.notify()
            self._return_credits(visit)
            self._fill_batch()
            visit.changed.notify_all()
            return None

    def take(self) -> list[StageRequest]:
        """Wait for a request, and take as many as make a batch."""
        with self._lock:
            self._work.wait_for(lambda: self._queue)
            visits = list(itertools.islice(self._queue.values(), self._batch or 1))
            for visit in visits:
                del self._queue[visit.number]
                visit.state = "running"
                visit.give_credits(chunks_too=False)
            self._running.update(visits)
            self._fill_batch()
            return visits

    def chunks(self, visit: StageRequest) -> Iterator[Any]:
        while True:
            with self._lock:
                self._starve(visit, lambda: bool(visit.chunks) or visit.streams_over)
                if visit.cancelled.is_set() or not visit.chunks:
                    return
                chunk = [visit.next_chunk()]
            yield chunk.pop()

    def payloads(self, visit: StageRequest) -> dict[str, Any]:
        """Wait for them. Empty if none will come."""
        with self._lock:
            self._starve(visit, lambda: visit.complete or not self._spec.senders)
            return visit.payloads if visit.complete else {}

    def finish(self, visit: StageRequest) -> None:
        with self._lock:
            self._running.discard(visit)
            visit.clear()

    def drop(self, number: int) -> None:
        with self._lock:
            if visit := self._visits.pop(number, None):
                self._stop(visit)

    def gauges(self) -> dict[str, int]:
        with self._lock:
            held = len(self._running.union(self._visits.values()))
            return {"queue": len(self._queue), "running": len(self._running), "held": held}

    def _stop(self, visit: StageRequest) -> None:
        visit.cancelled.set()
        self._queue.pop(visit.number, None)
        visit.clear()
        self._fill_batch()

    def _return_credits(self, visit: StageRequest) -> None:
        if visit.state == "running":
            visit.give_credits(chunks_too=any(each is visit and not fed() for fed, each in self._starved.items()))
        elif visit.state == "done" or not visit.ready or not all(fed() for fed in self._starved):
            visit.give_credits()

    def _fill_batch(self) -> None:
        """The next batch may gather, however few credits its senders have."""
        for visit in itertools.islice(self._queue.values(), self._batch or 0):
            visit.give_credits()

    def _starve(self, visit: StageRequest, fed: Callable[[], bool]) -> None:
        if not fed():
            for each in (visit, *self._queue.values()):
                each.give_credits()
            self._starved[fed] = visit
            visit.changed.wait_for(lambda: fed() or visit.state == "done")
            del self._starved[fed]
