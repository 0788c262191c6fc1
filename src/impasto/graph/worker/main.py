"""A stage process: its arguments are CONTROL_FD and, unless it is on a cluster, LISTENER_FD."""

import os
import shutil
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from impasto.graph.spec import CLIENT, ProcessSpec, StageSpec
from impasto.graph.transport.link import Hello, Link, LocalLink, SocketLink, dial_path
from impasto.graph.transport.port import Port
from impasto.graph.transport.relay import prepare
from impasto.graph.worker.factory import Built, Code, build, import_code
from impasto.graph.worker.failure import failure_of
from impasto.graph.worker.inbox import Ended
from impasto.graph.worker.ranks import Ranks
from impasto.graph.worker.runner import Runner
from impasto.graph.worker.startup import (
    claim_gpu,
    end_with_children,
    given_sockets,
    on_this_host,
    set_signals,
    settle_in,
)
from impasto.runtime import ipc
from impasto.runtime.ray import tunnel_client
from impasto.utils.library_logs import hush_imports


class Worker:
    def __init__(self, control: socket.socket, listener: socket.socket | None, spec: ProcessSpec, floor: int) -> None:
        self._listener = listener
        self._control, self._spec, self._ended = control, spec, Ended(floor)
        self._writing = threading.Lock()
        self._runners: dict[str, Runner] = {}

    def start(self) -> None:
        runners = {}
        for stage in map(on_this_host, self._spec.stages):
            try:
                claim_gpu(stage, self._spec.memory_fractions)
                hush_imports()
                prepare(stage.relay.backend)
                code = import_code(stage)
                runners[stage.name] = Runner(stage, code, self._build(stage, code), self._ended, self._report)
            except BaseException as error:
                self._tell("broken", failure_of(f"stage {stage.name} could not start", error))
                return
        for runner in runners.values():
            stage = runner.spec
            targets = {*stage.targets, *(stage.stream_to or [CLIENT])}
            runner.outbox.links = {target: self._link(stage, target, runners.get(target)) for target in targets}
            for _ in range(runner.built.settings.concurrency):
                ipc.spawn(stage.name, runner.work)
        self._runners = runners
        Port(self._listener, runners)
        self._tell("ready", [name for name, runner in runners.items() if runner.built.takes_context])

    def obey(self) -> NoReturn:
        """Follow the coordinator until it hangs up or dies."""
        try:
            with suppress(EOFError):
                while True:
                    kind, *details = ipc.read(self._control)[0]
                    if kind == "drop":
                        self._ended.add(*details)
                        for runner in self._runners.values():
                            runner.drop(details[0])
                    stats = {name: runner.stats() for name, runner in self._runners.items()}
                    self._tell("stats", stats, details[0] if kind == "stats" else 0)
            if self._listener:
                shutil.rmtree(self._spec.folder, ignore_errors=True)  # a killed coordinator cannot
            sys.stdout.flush()
        finally:
            if not self._listener:
                end_with_children()
            os.killpg(os.getpid(), signal.SIGKILL)  # this process, and any that its stages started
            os._exit(1)

    def _build(self, stage: StageSpec, code: Code) -> Built:
        if stage.tp_size == 1:
            return build(stage, code)
        ranks = Ranks(self._spec, lambda failure: self._tell("broken", failure))
        ranks.start()
        return ranks.lead(build(stage, code))

    def _link(self, stage: StageSpec, target: str, neighbour: Runner | None) -> Link:
        if neighbour:
            return LocalLink(stage.name, neighbour, stage.relay, fused=target == stage.fused_to)
        dial = dial_path if self._listener else tunnel_client.dial
        return SocketLink(self._spec.addresses[target], Hello(stage.name, target, stage.relay), dial)

    def _report(self, stage: str, number: int, error: BaseException | None) -> None:
        if error is None:
            self._tell("passed", number, stage)
        else:
            self._tell("failed", number, failure_of(f"stage {stage} failed", error))
            traceback.clear_frames(error.__traceback__)

    def _tell(self, *message: Any) -> None:
        with self._writing, suppress(OSError):
            ipc.write(self._control, message)


def main() -> None:
    set_signals()
    control, *listeners = given_sockets()
    try:
        spec, floor = ipc.read(control, tuple[ProcessSpec, int])[0]
    except EOFError:
        return
    settle_in(spec.import_path, spec.workdir)
    worker = Worker(control, listeners[0] if listeners else None, spec, floor)
    obeying = ipc.spawn("control", worker.obey)
    worker.start()
    obeying.join()


if __name__ == "__main__":
    main()
