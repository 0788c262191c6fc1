"""`Graph`, the client of a running stage graph."""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from impasto.errors import GenerationError, ImpastoError, RequestError, one_line
from impasto.graph.config.graph_config import GraphConfig
from impasto.graph.config.load import Source, load_config
from impasto.graph.config.plan import PlacementPlan, ProcessPlan, make_plan
from impasto.graph.coordinator.coordinator import Coordinator, Watcher
from impasto.graph.coordinator.launcher import GraphLauncher, LocalGraphLauncher, SocketFolder
from impasto.graph.coordinator.process import StageProcess
from impasto.graph.handle import Chunk, Handle
from impasto.graph.hooks import import_hook, importing, selected_stages
from impasto.graph.spec import CLIENT, Follower, ProcessSpec
from impasto.graph.transport.codec import NotPlainError, pack
from impasto.graph.transport.edge import EdgeListener, Hello, SocketEdgeSender
from impasto.graph.transport.relay import client_backend, not_installed, prepare
from impasto.runtime.interpreter import STAGE_NEEDS, check_python
from impasto.runtime.ray.connection import connect

_STATS_TIMEOUT = 1.0
_RANK_NEEDS = {name: name for name in ("numpy", "psutil", "torch")}


class Graph:
    """A running stage graph: starts the stages' processes and submits requests to them. Thread-safe."""

    @classmethod
    def load(cls, source: Source, /, **overrides: object) -> Self:
        """Start a graph from a file, a built-in's name, a checkpoint, a dict or a config, and wait until ready."""
        return cls(load_config(source, **overrides))

    def __init__(self, config: GraphConfig) -> None:
        if importing.get():  # its stages would import that module again, and so on without end
            raise RequestError('a stage\'s module starts a graph; do that under `if __name__ == "__main__":`')
        self.config, self.plan = config, make_plan(config)
        if errors := unsupported(config):
            raise errors[0]
        check_pythons(config, self.plan)
        prepare(client_backend(config.relay_backend))
        topology, path = config.topology, config.terminal_stages_fn
        self._entry, self._terminals = topology.entry, topology.terminals
        self._terminal_stages_fn = import_hook(path, "terminal_stages_fn", config.folder) if path else None
        self._coordinator = Coordinator(self._entry, self._terminals)
        self._close_lock = threading.RLock()
        with ExitStack() as stack:
            self._start(stack)
            self._cleanup = stack.pop_all()
        atexit.register(self.close)

    @property
    def healthy(self) -> bool:
        """Whether every stage is up. While one restarts, new requests wait for it."""
        return self._coordinator.healthy

    def watch(self, watcher: Watcher) -> None:
        """Call `watcher(stages that are down, error)` now and at each change. It must not wait for the graph.

        The error is a StageDiedError when a process dies, a NoRoomError while a cluster lacks resources for a stage,
        any other error once the graph has stopped restarting it, and otherwise None.
        """
        self._coordinator.watch(watcher)

    def submit(
        self, payload: object, *, timeout: float | None = None, listener: Callable[[Chunk], object] | None = None
    ) -> Handle:
        """Queue a request without blocking. A `listener` gets the chunks in place of the handle, on a graph thread."""
        if timeout is not None and (
            isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0
        ):
            raise RequestError(f"must be a number of seconds above 0, not {timeout!r}", "timeout")
        try:
            packed = pack(payload, "payload")
        except NotPlainError as error:
            raise RequestError(str(error)) from None
        return self._coordinator.submit(packed, self._select_terminals(payload), timeout, listener)

    def run(self, payload: object, *, timeout: float | None = None) -> Any:
        """Submit a request and wait for its result, dropping its chunks."""
        handle = self.submit(payload, timeout=timeout, listener=lambda chunk: None)
        try:
            return handle.result()
        finally:
            if not handle.done():  # Ctrl-C
                handle.cancel()

    @property
    def concurrency(self) -> int:
        """The most requests that one stage works on at once. A stage that follows another's stream is not counted."""
        return max(process.concurrency for process in self._coordinator.processes)

    def stats(self) -> dict[str, dict[str, Any]]:
        """Return each stage's counters and gauges, by stage name."""
        deadline = time.monotonic() + _STATS_TIMEOUT
        stats: dict[str, dict[str, Any]] = {}
        for process, reply in [(process, process.ask_stats()) for process in self._coordinator.processes]:
            stats |= process.stats(reply, max(0, deadline - time.monotonic()))
        stats[self._entry]["queue"] += self._coordinator.backlog
        return {name: stats[name] for name in self.plan.stages}

    def close(self) -> None:
        """Cancel what is in flight, and end every process."""
        atexit.unregister(self.close)
        with self._close_lock:
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, stack: ExitStack) -> None:
        coordinator, stages = self._coordinator, self.plan.stages
        folder = SocketFolder(self.config.endpoints.base_path)
        stack.callback(folder.close)
        leaders = [process for process in self.plan.processes if process.tp_rank == 0]  # each starts its other ranks
        client_listener = folder.listen()
        launcher = self._launcher(leaders, folder, client_listener.getsockname())
        stack.callback(launcher.close)
        stack.callback(coordinator.close)
        stack.callback(EdgeListener(client_listener, {CLIENT: coordinator}).close)
        graph_folder = [str(self.config.folder)] if self.config.folder else []
        for process in leaders:
            spec = ProcessSpec(
                stages=[stages[name] for name in process.stages],
                memory_fractions={gpu: fraction for gpu, fraction in process.gpus.items() if fraction},
                addresses=launcher.addresses,
                folder=str(folder.path),
                import_path=[os.path.abspath(path) for path in graph_folder + ([] if process.python else sys.path)],
                followers=self._followers(process),
            )
            start = functools.partial(launcher.start, process, self._environment(process))
            coordinator.processes.append(StageProcess(spec, start, launcher, coordinator))
        hellos = {name: Hello(CLIENT, name, stage.relay) for name, stage in stages.items()}
        coordinator.start(
            {name: SocketEdgeSender(launcher.addresses[name], hellos[name], launcher.dial) for name in stages}
        )

    def _launcher(self, leaders: list[ProcessPlan], folder: SocketFolder, client: str) -> GraphLauncher:
        if self.config.ray_address is None:
            return LocalGraphLauncher(leaders, folder, client)
        connect(self.config.ray_address)
        from impasto.graph.coordinator.ray_launcher import RayGraphLauncher

        return RayGraphLauncher(self.plan, self.config.ray_cpus or 1, client)

    def _followers(self, leader: ProcessPlan) -> list[Follower]:
        return [
            Follower(
                gpu=next(iter(process.gpus), None),
                memory_fractions={gpu: fraction for gpu, fraction in process.gpus.items() if fraction},
                env=self._environment(process),
                python=process.python,
            )
            for process in self.plan.processes
            if process.tp_rank and process.stages == leader.stages
        ]

    def _environment(self, process: ProcessPlan) -> dict[str, str]:
        """Return the variables to set for a stage's process. The math libraries all fall back on OMP_NUM_THREADS."""
        defaults = {"ORT_DISABLE_TELEMETRY": "1"} | self.config.env_defaults
        given = {name: os.environ.get(name, value) for name, value in defaults.items()}
        return given | {"OMP_NUM_THREADS": str(process.threads)}

    def _select_terminals(self, payload: object) -> list[str] | None:
        try:
            answer = self._terminal_stages_fn(payload) if self._terminal_stages_fn else None
        except ImpastoError:
            raise
        except Exception as error:
            raise GenerationError(f"terminal_stages_fn failed: {type(error).__name__}: {one_line(error)}") from error
        return None if answer is None else selected_stages(answer, self._terminals, "terminal_stages_fn")


def check_pythons(config: GraphConfig, plan: PlacementPlan) -> None:
    """Refuse a `worker_python` that lacks the packages that a stage's process needs."""
    if config.ray_address is not None:
        return  # the interpreters are on the cluster's nodes
    for process in plan.processes:
        if process.python and process.tp_rank == 0:
            stage = plan.stages[process.stages[0]]
            needs = {**STAGE_NEEDS, **(_RANK_NEEDS if stage.tp_size > 1 else {})}
            check_python(process.python, needs, f"stages.{stage.name}.worker_python")


def unsupported(config: GraphConfig) -> list[RequestError]:
    """Return an error for each setting that can be planned but cannot run on this machine."""
    errors = []
    for stage in config.stages:
        if stage.tp_size > 1 and stage.factory.startswith("impasto.graph.builtin."):
            cause = "this built-in stage does not split its model, so each rank would do all the work; set it to 1"
            if stage.factory.startswith("impasto.graph.builtin.diffusion."):
                cause += ". To split a denoiser, load an engine with its own tp_size (--tp-size), and no graph"
            errors.append(RequestError(cause, f"stages.{stage.name}.tp_size"))
    if missing := not_installed(config.relay_backend):
        errors.append(missing)
    return errors
