"""Supervising one stage process from the coordinator."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from impasto.errors import GenerationError, ImpastoError, ModelError, RequestError, one_line
from impasto.graph import spec as messages
from impasto.graph.coordinator.launcher import GraphLauncher
from impasto.graph.spec import COUNTERS, GAUGES, VRAM, FromStage, ProcessSpec, StageStats, ToStage
from impasto.runtime import ipc
from impasto.runtime.child import Failure, Fatal
from impasto.runtime.process import EXIT_GRACE_SECONDS, ProcessHandle, restart_delay, watch

if TYPE_CHECKING:
    from impasto.graph.coordinator.coordinator import Coordinator

_MAX_FAILED_RESTARTS = 3  # in a row, after which the graph gives up
_PLACEMENT_SECONDS = 5  # in which a cluster places a process if it has the resources
_log = logging.getLogger("impasto.graph")


class StageDiedError(GenerationError):
    """A process of the graph died, and is being restarted."""

    def __init__(self, message: str, stages: Sequence[str] = (), status: int = 1) -> None:
        super().__init__(message)
        self.stages, self.status = list(stages), status


class NoRoomError(GenerationError):
    """The cluster lacks the resources for a process of the graph. The graph recovers by itself once it has them."""


class StageProcess:
    """Starts a stage process, exchanges control messages with it, and restarts it when it dies."""

    def __init__(
        self, spec: ProcessSpec, start: Callable[[], ProcessHandle], launcher: GraphLauncher, coordinator: "Coordinator"
    ) -> None:
        self._spec, self._start = launcher.localize(spec), start
        self._launcher, self._coordinator = launcher, coordinator
        self.stages = [stage.name for stage in spec.stages]
        self.ready = False
        self.shortage: str | None = None  # set from when the cluster cannot place the process until it is ready
        self.wants_request: list[str] = []
        self.concurrency = 1
        self._name = f"stage {', '.join(self.stages)}"
        self._restarts = 0
        self._child: ProcessHandle | None = None
        self._outgoing: queue.SimpleQueue[ToStage | msgspec.Raw | None] | None = None
        self._fatal: ImpastoError | None = None  # the first fatal error that the current process reported
        self._was_ready = False
        self._stopping = threading.Event()
        self._changed = threading.Condition()
        self._last_query = self._last_answered = 0
        self._stats: dict[str, StageStats] = {}
        self._earlier = {name: dict.fromkeys(COUNTERS, 0.0) for name in self.stages}  # summed over dead processes
        # The child dies with the thread that started it (see `die_with_parent`), so that thread must be one that lasts.
        self._supervisor = ipc.spawn("stage-supervisor", self._supervise)

    def send(self, message: ToStage) -> None:
        """Queue a message for the process, if one is running. Never blocks, even if the process is stuck."""
        if outgoing := self._outgoing:
            outgoing.put(message)

    def ask_stats(self) -> int:
        """Ask the process for its statistics, and return the number to pass to `stats`."""
        with self._changed:
            self._last_query += 1
            self.send(messages.GetStatsMsg(self._last_query))
            return self._last_query

    def stats(self, query: int, timeout: float) -> dict[str, dict[str, object]]:
        """Return the answer to `ask_stats`, or the last answer if the process is too busy to give one in time."""
        with self._changed:
            self._changed.wait_for(lambda: self._last_answered >= query or not self.ready, timeout)
            process: dict[str, object] = {"restarts": self._restarts, "pid": None, "ready": self.ready}
            process |= self._child.location if self._child else {}
            return {name: self._stage_stats(name) | process for name in self.stages}

    def stop(self) -> None:
        """Tell the process to exit, without waiting."""
        with self._changed:
            self._stopping.set()
            if self._child:
                ipc.hang_up(self._child.sock)

    def join(self) -> None:
        """After `stop`, wait for the process to exit, and kill it if it does not."""
        if self._supervisor is not threading.current_thread():
            self._supervisor.join(EXIT_GRACE_SECONDS)
            if child := self._child:
                child.kill()
            self._supervisor.join(5 * EXIT_GRACE_SECONDS)

    def _total(self, name: str, key: str) -> float:
        return self._earlier[name].get(key, 0) + self._stats.get(name, StageStats()).numbers.get(key, 0)

    def _stage_stats(self, name: str) -> dict[str, object]:
        totals = {key: self._total(name, key) for key in (*COUNTERS, *GAUGES)}
        stats: dict[str, object] = {key: n if key.endswith("seconds") else int(n) for key, n in totals.items()}
        if vram := self._total(name, VRAM):
            stats[VRAM] = int(vram)
        own = self._stats.get(name, StageStats()).own
        return stats if own is msgspec.UNSET else stats | {"own": own}

    def _supervise(self) -> None:
        failures = 0
        while not self._stopping.wait(restart_delay(failures, first=0.5)):
            self._was_ready, self._fatal, status = False, None, 1
            try:
                status, ending = self._run_once()
            except Exception as error:
                ending = f"could not be run ({one_line(error)})"
            if self._stopping.is_set():
                return
            failures = 0 if self._was_ready else failures + 1
            if self._was_ready:
                self._restarts += 1
                cause = f"{self._fatal}; {self._name}" if self._fatal else f"{self._name} {ending}, and"
                message = f"{cause} is restarting; send the request again"
                died = StageDiedError(message, self.stages, 1 if self._fatal else status)
                died.__cause__ = self._fatal and self._fatal.__cause__
                self._coordinator.process_died(died)
            elif not self._restarts or failures == _MAX_FAILED_RESTARTS:
                unexplained = ModelError(f"{self._name} could not start: its process {ending}")
                self._coordinator.process_lost(self._fatal or unexplained)
                return

    def _run_once(self) -> tuple[int, str]:
        """Run one process to its end. Return its exit status, and a phrase that says how it ended."""
        outgoing: queue.SimpleQueue[ToStage | msgspec.Raw | None] = queue.SimpleQueue()
        # A request that was sent before this start has either failed, or needs nothing more from this process.
        init = messages.StageInit(self._spec, self._coordinator.first_unsent())
        outgoing.put(msgspec.Raw(msgspec.msgpack.encode(init)))  # encoded here, so that an error fails the start
        with self._changed:
            if self._stopping.is_set():
                return 0, "was stopped"
            child = self._start()
            self._child, self._outgoing = child, outgoing
        channel: ipc.Channel[FromStage, ToStage | msgspec.Raw] = ipc.Channel(child.sock, FromStage)
        settled = threading.Event()  # the process is ready, or has ended

        def send_queued() -> None:
            while (message := outgoing.get()) is not None:
                channel.send(message)

        with child.sock:
            threads = [ipc.spawn("stage-send", send_queued), ipc.spawn("placement", self._await_placed, settled)]
            status = watch(child, channel, lambda message: self._on_message(message, child, settled))
            settled.set()
            outgoing.put(None)
            for thread in threads:
                thread.join(EXIT_GRACE_SECONDS)
            with self._changed:
                self._earlier = {name: {key: self._total(name, key) for key in COUNTERS} for name in self.stages}
                self._child, self._outgoing, self._stats, self.ready = None, None, {}, False
                self._changed.notify_all()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return status, child.exit_reason or ending

    def _await_placed(self, settled: threading.Event) -> None:
        """Report a lasting lack of cluster resources. It watches until the process is ready, as ranks start late."""
        seconds = 0
        while seconds < _PLACEMENT_SECONDS:
            if settled.wait(1):
                return
            seconds = seconds + 1 if (shortage := self._launcher.shortage()) else 0
        with self._changed:
            if settled.is_set():
                return
            self.shortage = f"{self._name} {shortage}; add a node, and send the request again"
        _log.warning("Stage %s %s", ", ".join(self.stages), shortage)
        self._coordinator.process_unplaced()

    def _on_message(self, message: FromStage, child: ProcessHandle, settled: threading.Event) -> None:
        match message:
            case messages.StatsMsg(stages, query):
                with self._changed:
                    self._stats, self._last_answered = stages, max(self._last_answered, query)
                    self._changed.notify_all()
            case messages.PassedMsg(number, stage):
                if self._launcher.keeps_what_was_sent:
                    self._coordinator.passed(number, stage)
            case messages.FailedMsg(number, failure):
                self._coordinator.fail(number, _to_error(failure, GenerationError))
            case messages.ReadyMsg(wants_request, concurrency):
                with self._changed:
                    settled.set()
                    self.shortage = None
                self.concurrency = concurrency
                self.wants_request, self._was_ready, self.ready = wants_request, True, True
                self._coordinator.process_ready()
            case Fatal(failure):
                self._fatal = self._fatal or _to_error(failure, ModelError)
                child.kill()


def _to_error(failure: Failure, otherwise: type[ImpastoError]) -> ImpastoError:
    error = RequestError(failure.message, failure.field) if failure.is_request_error else otherwise(failure.message)
    error.__cause__ = RuntimeError(f"in the stage's process:\n{failure.trace}")
    return error
