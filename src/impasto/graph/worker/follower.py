"""The entry point of a tensor-parallel stage's rank above 0. Its argument is CHANNEL_FD; see `lockstep.py`."""

import queue
import socket
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Generator
from typing import Any

from impasto.errors import GenerationError
from impasto.graph.api import Context
from impasto.graph.transport.codec import unpack
from impasto.graph.transport.tensors import from_bytes
from impasto.graph.worker import lockstep
from impasto.graph.worker.common import adopt_paths, select_gpu, to_failure, with_own_host
from impasto.graph.worker.factory import BuiltStage, build, import_code
from impasto.graph.worker.lockstep import CallMsg, GeneratorMsg, ObservedMsg, StepOverMsg, StepResult, ToFollower
from impasto.runtime import child, ipc
from impasto.runtime.rank_group import Raised
from impasto.utils.libraries import configure_libraries, fast_imports


class StageFollower:
    """Takes the steps that rank 0 announces, with the inputs that rank 0 reads. It has no edges of its own."""

    def __init__(self, sock: socket.socket, init: lockstep.FollowerInit) -> None:
        self._channel: ipc.Channel[ToFollower, StepResult | Raised | child.Fatal] = ipc.Channel(sock, ToFollower)
        self._init, self._stage = init, with_own_host(init.stage)
        self._steps: queue.SimpleQueue[tuple[CallMsg | GeneratorMsg, object]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._observed: defaultdict[str, deque[object]] = defaultdict(deque)  # by rank 0 in this call, by topic
        self._calls = 0
        self._step_over = False  # in rank 0
        self._generator: lockstep.StageGenerator | None = None

    def start(self) -> None:
        stage = self._stage
        try:
            with fast_imports():
                select_gpu(stage, self._init.memory_fractions)
                configure_libraries()
                code = import_code(stage)
                from impasto.distributed.process_group import open_store  # here, so that a missing torch is reported
            lockstep.join(stage, open_store(self._init.rendezvous))
            built = build(stage, code)
        except BaseException as error:
            self._report_fatal("could not start", error)
            return
        ipc.spawn(stage.name, self._work, built)  # a new thread, as in rank 0, since torch keeps modes by thread
        self._channel.send(StepResult("returned"))

    def serve_leader(self) -> None:
        """Receive rank 0's messages until it shuts the channel down or dies."""
        try:
            self._channel.dispatch(self._on_message)
        except OSError:
            pass
        except BaseException as error:  # out of memory for a payload, for example
            self._report_fatal("failed", error)
        sys.stdout.flush()

    def _on_message(self, message: ToFollower) -> None:
        value = self._read_value(message) if isinstance(message, lockstep.ValueMsg) else None
        with self._changed:
            if isinstance(message, ObservedMsg):
                if message.call == self._calls:
                    self._observed[message.topic].append(value)
            elif isinstance(message, StepOverMsg):
                self._step_over = True
            else:
                if isinstance(message, CallMsg):
                    self._calls += 1
                    self._observed.clear()
                self._step_over = False
                self._steps.put((message, value))
            self._changed.notify_all()

    def _read_value(self, message: lockstep.ValueMsg) -> object:
        import numpy as np

        tensors = [
            from_bytes(layout, np.frombuffer(ipc.exactly(self._channel.sock, layout.size), np.uint8), self._stage.relay)
            for layout in message.layouts
        ]
        return unpack(message.body, tensors)

    def _work(self, built: BuiltStage) -> None:
        select_gpu(self._stage, {})  # the current device is per thread
        while True:
            try:
                result = StepResult(self._run_step(built, *self._steps.get()))
            except BaseException as error:
                result = lockstep.report_error(self._stage, error, lambda failure: self._channel.send(Raised(failure)))
            self._channel.send(result)

    def _run_step(self, built: BuiltStage, message: CallMsg | GeneratorMsg, value: Any) -> lockstep.Ending:
        if isinstance(message, GeneratorMsg):
            assert self._generator
            return lockstep.generator_step(self._generator, message.close)[0]
        payload, requests = value
        # Placeholders for the event, the late payload and the chunks, which `_next_observed` takes from rank 0.
        contexts = [Context(name, request, threading.Event(), lambda: None) for name, request in requests]
        ending, output = lockstep.call_step(self._stage, built, payload, contexts, iter(()), self._next_observed)
        self._generator = output if isinstance(output, Generator) else None
        return ending

    def _next_observed(self, topic: str, _read: object) -> object:
        """Wait for what rank 0 read at this point of its own step."""
        with self._changed:
            self._changed.wait_for(lambda: self._observed[topic] or self._step_over)
            if not self._observed[topic]:
                raise GenerationError(f"it read `{topic.split()[0]}` where rank 0 did not; read it alike in every rank")
            return self._observed[topic].popleft()

    def _report_fatal(self, what: str, error: BaseException) -> None:
        stage = self._stage
        self._channel.send(child.Fatal(to_failure(f"stage {stage.name} {what} in rank {stage.tp_rank}", error)))


def main() -> None:
    child.die_with_parent()
    (sock,) = child.attach()
    init = child.read_or_exit(sock, lockstep.FollowerInit)
    adopt_paths(init.import_path, init.workdir)
    import numpy  # noqa: F401  (before any thread starts, as two threads that import it at once may each get half)

    follower = StageFollower(sock, init)
    control_thread = child.exit_after("control", follower.serve_leader, child.kill_descendants)
    follower.start()
    control_thread.join()


if __name__ == "__main__":
    main()
