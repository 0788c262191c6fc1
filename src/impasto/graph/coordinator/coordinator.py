"""The coordinator, which tracks a graph's requests from submission to their single end."""

import functools
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from impasto.errors import CancelledError, GenerationError, ImpastoError, one_line
from impasto.graph.coordinator.process import NoRoomError, StageDiedError, StageProcess
from impasto.graph.handle import Chunk, DeadlineError, Handle, run_callback
from impasto.graph.spec import DropMsg, RelaySpec
from impasto.graph.transport.codec import Packed
from impasto.graph.transport.edge import PAYLOAD_FLOW, Ack, Header, SocketEdgeSender
from impasto.runtime import ipc

Watcher = Callable[[list[str], ImpastoError | None], object]


@dataclass
class _RequestState:
    """The state of one request in flight."""

    handle: Handle
    terminals: list[str]
    all_required: bool  # terminal_stages_fn chose the terminals, so each must give a result
    results: dict[str, object] = field(default_factory=dict)
    answered: set[str] = field(default_factory=set)  # the terminals that have sent a result or a skip
    passed: set[str] = field(default_factory=set)  # the stages that will send nothing more for it
    ended: threading.Event = field(default_factory=threading.Event)


class Coordinator:
    """Feeds requests to the entry stage, collects the terminal stages' results, and ends each request exactly once.

    It runs in the client's process. It also enforces timeouts, and fails the requests that a dead process affects.
    """

    relay = RelaySpec()

    def __init__(self, entry: str, terminals: list[str]) -> None:
        self._entry, self._terminals = entry, terminals
        self.processes: list[StageProcess] = []
        self._edges: Mapping[str, SocketEdgeSender] = {}
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._deadline_changed = threading.Condition(self._lock)
        self._next_number = 1
        self._requests: dict[int, _RequestState] = {}
        self._backlog: dict[int, Packed] = {}  # not yet sent to any stage
        self._feeding = False  # one more request is being sent, or waits for a credit
        self._deadlines: dict[int, tuple[float, float]] = {}  # each request's deadline and timeout
        self._refusal: ImpastoError | None = None  # why the graph takes no more requests
        self._threads: list[threading.Thread] = []
        self._watchers: list[Watcher] = []

    @property
    def healthy(self) -> bool:
        return self._refusal is None and all(process.ready for process in self.processes)

    @property
    def backlog(self) -> int:
        return len(self._backlog) + self._feeding

    def start(self, edges: Mapping[str, SocketEdgeSender]) -> None:
        """Wait until every process is ready."""
        self._edges = edges
        with self._lock:
            self._changed.wait_for(lambda: self.healthy or self._refusal)
            if self._refusal:
                raise self._refusal
        self._threads = [ipc.spawn("feeder", self._feed), ipc.spawn("timeouts", self._enforce_timeouts)]

    def submit(
        self, packed: Packed, named: list[str] | None, timeout: float | None, listener: Callable[[Chunk], object] | None
    ) -> Handle:
        """Queue a request. `named` lists the terminal stages that terminal_stages_fn chose, if it did."""
        with self._lock:
            if self._refusal:
                raise type(self._refusal)(str(self._refusal))
            if shortage := self._shortage():
                raise shortage
            number, self._next_number = self._next_number, self._next_number + 1
            handle = Handle(functools.partial(self._end, number), listener)
            self._requests[number] = _RequestState(handle, named or self._terminals, named is not None)
            self._backlog[number] = packed
            self._changed.notify_all()
            if timeout is not None:
                self._deadlines[number] = (time.monotonic() + timeout, timeout)
                self._deadline_changed.notify()
        return handle

    def refuse(self, error: ImpastoError) -> None:
        """End every request with `error`, and take no more."""
        with self._lock:
            self._refusal = error
            numbers = list(self._requests)
            self._changed.notify_all()
            self._deadline_changed.notify()
        for number in numbers:
            self._end(number, error)

    def close(self) -> None:
        self.refuse(CancelledError("the graph was closed; load it again"))
        for process in self.processes:
            process.stop()
        for process in self.processes:
            process.join()
        for edge in self._edges.values():
            edge.close()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(5)

    def deliver(self, source: str, header: Header, value: object, ack: Ack) -> None:
        """Accept a stage's chunk, result or skip."""
        state = self._requests.get(header.number)
        if state and header.kind == "chunk":
            state.handle._add(Chunk(source, value), ack)
            return
        ack()
        if state and header.kind in ("payload", "skip") and source in state.terminals:
            with self._lock:
                state.answered.add(source)
                if header.kind == "payload":
                    state.results[source] = value
                complete = len(state.answered) == len(state.terminals)
            if complete:
                self._complete(header.number, state)

    def fail(self, number: int, error: BaseException) -> None:
        self._end(number, error if isinstance(error, ImpastoError) else GenerationError(one_line(error)))

    def passed(self, number: int, stage: str) -> None:
        if state := self._requests.get(number):
            state.passed.add(stage)

    def first_unsent(self) -> int:
        """Return the lowest request number that no stage has seen."""
        with self._lock:
            return next(iter(self._backlog), self._next_number)

    def watch(self, watcher: Watcher) -> None:
        with self._lock:
            watcher(self._down(), self._refusal or self._shortage())
            self._watchers.append(watcher)

    def process_ready(self) -> None:
        with self._lock:
            self._notify_watchers(self._shortage())
            self._changed.notify_all()

    def process_died(self, error: StageDiedError) -> None:
        """Fail each sent request that had not passed all the dead process's stages: it may have lost a message."""
        with self._lock:
            self._notify_watchers(error)
            sent = {number: state for number, state in self._requests.items() if number not in self._backlog}
            numbers = [number for number, state in sent.items() if not state.passed.issuperset(error.stages)]
        for number in numbers:
            self._end(number, error)

    def process_unplaced(self) -> None:
        """Fail the waiting requests while the cluster lacks resources for a process, as a new node may never come."""
        with self._lock:
            if (error := self._shortage()) is None:
                return
            self._notify_watchers(error)
            numbers = list(self._backlog)
        for number in numbers:
            self._end(number, error)

    def process_lost(self, error: ImpastoError) -> None:
        """Give up, as a process could not be started."""
        if self._refusal is None:
            self.refuse(GenerationError(f"{error}; load the graph again") if self._threads else error)
            with self._lock:
                self._notify_watchers(error)
                self._watchers.clear()  # another process becoming ready would look like a recovery

    def _shortage(self) -> NoRoomError | None:
        return next((NoRoomError(text) for process in self.processes if (text := process.shortage)), None)

    def _down(self) -> list[str]:
        return [name for process in self.processes if not process.ready for name in process.stages]

    def _notify_watchers(self, error: ImpastoError | None) -> None:
        """Call the watchers. The caller holds the lock, so that they see the changes in order."""
        for watcher in self._watchers:
            run_callback(watcher, self._down(), error)

    def _complete(self, number: int, state: _RequestState) -> None:
        results = {name: state.results[name] for name in state.terminals if name in state.results}
        missing = ", ".join(name for name in state.terminals if name not in results)
        if missing and (state.all_required or not results):
            remedy = "make the routes, stream_done_to_fn and terminal_stages_fn agree"
            self._end(number, GenerationError(f"the request never reached the terminal stage {missing}; {remedy}"))
        else:
            self._end(number, None, results if len(state.terminals) > 1 else results[state.terminals[0]])

    def _end(self, number: int, error: BaseException | None, value: object = None) -> bool:
        """End a request in every stage, and settle its handle. Returns False if it had ended already."""
        with self._lock:
            if (state := self._requests.pop(number, None)) is None:
                return False
            self._backlog.pop(number, None)
            self._deadlines.pop(number, None)
            floor = next(iter(self._requests), self._next_number)  # every request below this has ended
        state.ended.set()
        for process in self.processes:
            process.send(DropMsg(number, floor))
        if edge := self._edges.get(self._entry):
            edge.credits.wake()
        state.handle._settle(value, error)
        return True

    def _feed(self) -> None:
        while self._feed_one():
            pass

    def _feed_one(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._refusal or (self._backlog and self.healthy))
            if self._refusal:
                return False
            number = next(iter(self._backlog))
            packed, state = self._backlog.pop(number), self._requests[number]
            self._feeding = True
        try:
            for name in (name for process in self.processes for name in process.wants_request):
                self._edges[name].send(Header("request", number, state.handle.id), packed, state.ended)
            self._edges[self._entry].send(Header("payload", number, state.handle.id, PAYLOAD_FLOW), packed, state.ended)
        except Exception as error:
            self.fail(number, error)
        self._feeding = False
        return True

    def _enforce_timeouts(self) -> None:
        while True:
            with self._lock:
                if self._refusal:
                    return
                now = time.monotonic()
                late = {number: limit for number, (when, limit) in self._deadlines.items() if when <= now}
                if not late:
                    soonest = min(self._deadlines.values(), default=None)
                    self._deadline_changed.wait(min(soonest[0] - now, threading.TIMEOUT_MAX) if soonest else None)
            for number, limit in late.items():
                self._end(number, DeadlineError(f"the request took over {limit:g} s, and was stopped; allow it longer"))
