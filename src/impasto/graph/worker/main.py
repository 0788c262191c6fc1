"""The entry point of a stage process. Its arguments are CONTROL_FD and, unless it is on a cluster, LISTENER_FD."""

import os
import shutil
import signal
import socket
import sys
import traceback

from impasto.graph import spec as messages
from impasto.graph.spec import CLIENT, FromStage, StageInit, StageSpec, ToStage
from impasto.graph.transport.edge import EdgeListener, EdgeSender, Hello, LocalEdgeSender, SocketEdgeSender, dial_path
from impasto.graph.transport.relay import prepare
from impasto.graph.worker.common import adopt_paths, select_gpu, to_failure, with_own_host
from impasto.graph.worker.factory import BuiltStage, StageCode, build, import_code
from impasto.graph.worker.inbox import EndedRequests
from impasto.graph.worker.leader import StageLeader
from impasto.graph.worker.runner import StageRunner
from impasto.runtime import child, ipc
from impasto.runtime.ray import peers
from impasto.utils.libraries import configure_libraries, fast_imports


class StageWorker:
    """Builds the stages of one process, connects their edges, and answers the coordinator."""

    def __init__(self, control: socket.socket, listener: socket.socket | None, init: StageInit) -> None:
        self._channel: ipc.Channel[ToStage, FromStage] = ipc.Channel(control, ToStage)
        self._listener, self._spec, self._ended = listener, init.spec, EndedRequests(init.floor)
        self._runners: dict[str, StageRunner] = {}

    def start(self) -> None:
        runners: dict[str, StageRunner] = {}
        for stage in map(with_own_host, self._spec.stages):
            try:
                with fast_imports(freeze=not runners):  # garbage from loading an earlier stage must not be frozen
                    select_gpu(stage, self._spec.memory_fractions)
                    configure_libraries()
                    prepare(stage.relay.backend)
                    code = import_code(stage)
                runners[stage.name] = StageRunner(stage, code, self._build(stage, code), self._ended, self._report)
            except BaseException as error:
                self._channel.send(child.Fatal(to_failure(f"stage {stage.name} could not start", error)))
                return
        for runner in runners.values():
            stage = runner.spec
            targets = {*stage.targets, *(stage.stream_to or [CLIENT])}
            runner.outbox.edges = {target: self._edge(stage, target, runners.get(target)) for target in targets}
            for _ in range(runner.built.settings.concurrency):
                ipc.spawn(stage.name, runner.work)
        self._runners = runners
        EdgeListener(self._listener, runners)
        wants_request = [name for name, runner in runners.items() if runner.built.takes_context]
        leading = [runner.built.settings for runner in runners.values() if not runner.built.takes_chunks]
        concurrency = max((each.concurrency * (each.batch or 1) for each in leading), default=1)
        self._channel.send(messages.ReadyMsg(wants_request, concurrency))

    def serve_coordinator(self) -> None:
        """Answer the coordinator until it shuts the channel down or dies."""
        self._channel.dispatch(self._on_message)
        if self._listener:
            shutil.rmtree(self._spec.folder, ignore_errors=True)  # a killed coordinator cannot
        sys.stdout.flush()

    def kill_children(self) -> None:
        """Kill whatever the stages started. Off a cluster this process leads their group, and is killed with them."""
        if self._listener:
            os.killpg(os.getpid(), signal.SIGKILL)
        child.kill_descendants()

    def _on_message(self, message: ToStage) -> None:
        if isinstance(message, messages.DropMsg):
            self._ended.add(message.number, message.floor)
            for runner in self._runners.values():
                runner.drop(message.number)
        stats = {name: runner.stats() for name, runner in self._runners.items()}
        self._channel.send(messages.StatsMsg(stats, message.query if isinstance(message, messages.GetStatsMsg) else 0))

    def _build(self, stage: StageSpec, code: StageCode) -> BuiltStage:
        if stage.tp_size == 1:
            return build(stage, code)
        leader = StageLeader(self._spec, stage, lambda failure: self._channel.send(child.Fatal(failure)))
        return leader.wrap(build(stage, code))

    def _edge(self, stage: StageSpec, target: str, local_target: StageRunner | None) -> EdgeSender:
        if local_target:
            return LocalEdgeSender(stage.name, local_target, stage.relay, fused=target == stage.fused_to)
        dial = dial_path if self._listener else peers.dial
        return SocketEdgeSender(self._spec.addresses[target], Hello(stage.name, target, stage.relay), dial)

    def _report(self, stage: str, number: int, error: BaseException | None) -> None:
        if error is None:
            self._channel.send(messages.PassedMsg(number, stage))
        else:
            self._channel.send(messages.FailedMsg(number, to_failure(f"stage {stage} failed", error)))
            traceback.clear_frames(error.__traceback__)


def main() -> None:
    child.die_with_parent()
    control, *listeners = child.attach()
    init = child.read_or_exit(control, StageInit)
    adopt_paths(init.spec.import_path, init.spec.workdir)
    worker = StageWorker(control, listeners[0] if listeners else None, init)
    control_thread = child.exit_after("control", worker.serve_coordinator, worker.kill_children)
    worker.start()
    control_thread.join()


if __name__ == "__main__":
    main()
