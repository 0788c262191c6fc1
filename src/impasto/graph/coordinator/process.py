"""The coordinator's hold on one stage process: it starts it, hears from it, and starts it again when it dies."""

import logging
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from impasto.errors import GenerationError, ImpastoError, ModelError, RequestError, one_line
from impasto.graph.coordinator.launcher import Life
from impasto.graph.spec import COUNTERS, GAUGES, Failure, ProcessSpec
from impasto.runtime import ipc

_STARTS = 3  # failed restarts in a row, after which the graph gives up
_GRACE_SECONDS = 2
_ROOM_SECONDS = 5  # in which a cluster finds a place if it has one
_log = logging.getLogger("impasto.graph")


class StageDiedError(GenerationError):
    """A process of the graph died, and is being started again."""

    def __init__(self, message: str, stages: Sequence[str] = (), status: int = 1) -> None:
        super().__init__(message)
        self.stages, self.status = list(stages), status


class NoRoomError(GenerationError):
    """The cluster has no place for a process of the graph. The graph recovers by itself once it has."""


class Owner(Protocol):
    def first_unsent(self) -> int: ...
    def passed(self, number: int, stage: str) -> None: ...
    def fail(self, number: int, error: BaseException) -> None: ...
    def process_ready(self) -> None: ...
    def process_died(self, error: StageDiedError) -> None: ...
    def process_stranded(self) -> None: ...
    def process_lost(self, error: ImpastoError) -> None: ...


class StageProcess:
    def __init__(self, spec: ProcessSpec, start: Callable[[], Life], owner: Owner, keeps_what_was_sent: bool) -> None:
        self._spec, self._start, self._owner, self._keeps_what_was_sent = spec, start, owner, keeps_what_was_sent
        self.stages = [stage.name for stage in spec.stages]
        self.ready = False
        self.shortage: str | None = None  # from when it finds no room until it is ready
        self.wants_request: list[str] = []
        self._restarts = 0
        self._child: Life | None = None
        self._control: socket.socket | None = None
        self._orders: queue.SimpleQueue[Any] | None = None
        self._fault: ImpastoError | None = None
        self._started = False
        self._stopping = threading.Event()
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._stats: dict[str, dict[str, Any]] = {}
        self._earlier = {name: dict.fromkeys(COUNTERS, 0.0) for name in self.stages}
        # The kernel ties a child to the thread that started it, so that thread must be one that lasts.
        self._keeper = ipc.spawn("keeper", self._keep)

    def tell(self, *order: Any) -> None:
        """Never waits, even for a process that is stuck."""
        if orders := self._orders:
            orders.put(order)

    def ask_stats(self) -> int:
        with self._changed:
            self._asked += 1
            self.tell("stats", self._asked)
            return self._asked

    def stats(self, question: int, timeout: float) -> dict[str, dict[str, Any]]:
        """The answer to `ask_stats`, or the last one if the process is too busy to give it."""
        with self._changed:
            self._changed.wait_for(lambda: self._answered >= question or not self.ready, timeout)
            process = {"restarts": self._restarts, "pid": None, "ready": self.ready}
            process |= self._child.whereabouts if self._child else {}
            return {name: self._totals(name) | process for name in self.stages}

    def stop(self) -> None:
        with self._changed:
            self._stopping.set()
            if self._control:
                ipc.hang_up(self._control)

    def join(self) -> None:
        if self._keeper is not threading.current_thread():
            self._keeper.join(_GRACE_SECONDS)
            self._kill()
            self._keeper.join(_GRACE_SECONDS * 5)

    def _totals(self, name: str) -> dict[str, Any]:
        now = self._stats.get(name, {})
        totals = {key: self._earlier[name].get(key, 0) + now.get(key, 0) for key in (*COUNTERS, *GAUGES)}
        own = {"own": now["own"]} if "own" in now else {}
        return {key: value if key.endswith("seconds") else int(value) for key, value in totals.items()} | own

    def _keep(self) -> None:
        failures = 0
        while not self._stopping.wait(0.5 * failures):
            self._started, self._fault, status = False, None, 1
            try:
                status, ending = self._run()
            except Exception as error:
                ending = f"could not be run ({one_line(error)})"
            if self._stopping.is_set():
                return
            who = f"stage {', '.join(self.stages)}"
            failures = 0 if self._started else failures + 1
            if self._started:
                self._restarts += 1
                cause = f"{self._fault}; {who}" if self._fault else f"{who} {ending}, and"
                message = f"{cause} is restarting; send the request again"
                died = StageDiedError(message, self.stages, 1 if self._fault else status)
                died.__cause__ = self._fault and self._fault.__cause__
                self._owner.process_died(died)
            elif not self._restarts or failures == _STARTS:
                self._owner.process_lost(self._fault or ModelError(f"{who} could not start: its process {ending}"))
                return

    def _run(self) -> tuple[int, str]:
        """One life of the process, and how it ended."""
        orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A request that was sent before this life has either failed, or needs nothing more from it.
        orders.put(msgspec.Raw(msgspec.msgpack.encode((self._spec, self._owner.first_unsent()))))
        with self._changed:
            if self._stopping.is_set():
                return 0, "was stopped"
            child = self._start()
            self._child, self._control, self._orders = child, child.channel, orders
        with child.channel as ours:
            settled = threading.Event()  # it is ready, or over
            threads = [
                ipc.spawn("orders", _write_orders, ours, orders),
                ipc.spawn("reports", self._listen, ours, settled),
                ipc.spawn("room", self._watch_room, child, settled),
            ]
            status = child.wait()
            settled.set()
            orders.put(None)
            ipc.hang_up(ours)
            for thread in threads:
                thread.join(_GRACE_SECONDS)
            with self._changed:
                self._earlier = {name: {key: self._totals(name)[key] for key in COUNTERS} for name in self.stages}
                self._child, self._control, self._orders, self._stats, self.ready = None, None, None, {}, False
                self._changed.notify_all()
        return status, child.trouble or _describe(status)

    def _kill(self) -> None:
        if child := self._child:
            child.kill()

    def _watch_room(self, child: Life, settled: threading.Event) -> None:
        """Until it is ready, since its further ranks need places too, and a node's loss may show only later."""
        seconds = 0
        while seconds < _ROOM_SECONDS:
            if settled.wait(1):
                return
            seconds = seconds + 1 if (shortage := child.shortage()) else 0
        with self._changed:
            if settled.is_set():
                return
            self.shortage = f"stage {', '.join(self.stages)} {shortage}; add a node, and send the request again"
        _log.warning("Stage %s %s", ", ".join(self.stages), shortage)
        self._owner.process_stranded()

    def _listen(self, control: socket.socket, settled: threading.Event) -> None:
        with suppress(EOFError):
            while True:
                kind, *details = ipc.read(control)[0]
                if kind == "stats":
                    with self._changed:
                        self._stats, self._answered = details[0], max(self._answered, details[1])
                        self._changed.notify_all()
                elif kind == "passed":
                    if self._keeps_what_was_sent:
                        self._owner.passed(*details)
                elif kind == "failed":
                    self._owner.fail(details[0], _error(details[1], GenerationError))
                elif kind == "ready":
                    with self._changed:
                        settled.set()
                        self.shortage = None
                    self.wants_request, self._started, self.ready = details[0], True, True
                    self._owner.process_ready()
                else:
                    self._fault = self._fault or _error(details[0], ModelError)
                    self._kill()


def _write_orders(control: socket.socket, orders: queue.SimpleQueue[Any]) -> None:
    with suppress(OSError):
        while (order := orders.get()) is not None:
            ipc.write(control, order)


def _error(data: Any, otherwise: type[ImpastoError]) -> ImpastoError:
    failure = msgspec.convert(data, Failure)
    error = RequestError(failure.message, failure.field) if failure.is_request_error else otherwise(failure.message)
    error.__cause__ = RuntimeError(f"in the stage's process:\n{failure.trace}")
    return error


def _describe(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
