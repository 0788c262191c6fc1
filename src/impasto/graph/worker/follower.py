"""A rank above 0 of a tensor-parallel stage: its argument is CHANNEL_FD. It does as rank 0 says, and has no edges."""

import functools
import queue
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from impasto.errors import GenerationError
from impasto.graph.api import Context
from impasto.graph.worker import lockstep
from impasto.graph.worker.factory import Built, build, import_code
from impasto.graph.worker.failure import failure_of
from impasto.graph.worker.lockstep import How, Outcome, RankSpec
from impasto.graph.worker.startup import (
    claim_gpu,
    end_with_children,
    given_sockets,
    on_this_host,
    set_signals,
    settle_in,
)
from impasto.runtime import ipc
from impasto.utils.library_logs import hush_imports


class Follower:
    def __init__(self, channel: socket.socket, spec: RankSpec) -> None:
        self._channel, self._spec, self._stage = channel, spec, spec.stage
        self._orders: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._answers: defaultdict[str, deque[Any]] = defaultdict(deque)  # rank 0's, for this call, by topic
        self._calls = 0
        self._over = False  # rank 0 has finished this step
        self._generator: Any = None
        self._writing = threading.Lock()

    def start(self) -> None:
        stage = self._stage
        try:
            claim_gpu(stage, self._spec.memory_fractions)
            hush_imports()
            code = import_code(stage)
            from impasto.distributed.process_group import open_store  # only now, so that a missing torch is reported

            lockstep.join(stage, open_store(self._spec.meeting))
            built = build(stage, code)
        except BaseException as error:
            self._break("could not start", error)
            return
        ipc.spawn(stage.name, self._work, built)  # a new thread, as in rank 0, since torch keeps modes by thread
        self._report(Outcome("returned"))

    def obey(self) -> NoReturn:
        """Until rank 0 hangs up or dies."""
        try:
            while True:
                self._hear(*lockstep.receive(self._channel, self._stage.relay))
        except (EOFError, OSError):
            pass
        except BaseException as error:  # no room for a payload, say
            self._break("failed", error)
        finally:
            end_with_children()

    def _hear(self, kind: str, value: Any) -> None:
        with self._changed:
            if kind == "answer":
                if value[0] == self._calls:
                    self._answers[value[1]].append(value[2])
            elif kind == "over":
                self._over = True
            else:
                if kind == "call":
                    self._calls += 1
                    self._answers.clear()
                self._over = False
                self._orders.put((kind, value))
            self._changed.notify_all()

    def _work(self, built: Built) -> None:
        claim_gpu(self._stage, {})  # the device is a setting of each thread
        while True:
            try:
                self._report(Outcome(self._step(built, *self._orders.get())))
            except BaseException as error:
                lockstep.confess(self._stage, error, self._report)

    def _step(self, built: Built, kind: str, value: Any) -> How:
        if kind != "call":
            return (lockstep.advance if kind == "next" else lockstep.finish)(self._generator)[0]
        payload, requests = value
        extras: dict[str, Any] = {"chunks": self._chunks()} if built.takes_chunks else {}
        if built.takes_context:
            payloads = payload if built.settings.batch else [payload]
            contexts = [self._context(i, name, request, payloads[i]) for i, (name, request) in enumerate(requests)]
            extras["context"] = contexts if built.settings.batch else contexts[0]
        how, output = lockstep.begin(built.call, payload, extras)
        self._generator = output if how == "made a generator" else None
        return how

    def _context(self, index: int, request_id: str, request: Any, payload: Any) -> Context:
        cancelled = lockstep.Agreed(lambda timeout: self._ask(f"cancelled {index}"))
        later = functools.cache(lambda: self._ask("payload"))
        return Context(request_id, request, cancelled, later if self._stage.starts_on_chunk else lambda: payload)

    def _chunks(self) -> Iterator[Any]:
        while chunk := self._ask("chunks"):
            yield chunk.pop()

    def _ask(self, topic: str) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._answers[topic] or self._over)
            if not self._answers[topic]:
                raise GenerationError(f"it read `{topic.split()[0]}` where rank 0 did not; read it alike in every rank")
            return self._answers[topic].popleft()

    def _break(self, what: str, error: BaseException) -> None:
        stage = self._stage
        self._report(Outcome("broke", failure_of(f"stage {stage.name} {what} in rank {stage.tp_rank}", error)))

    def _report(self, outcome: Outcome) -> None:
        with self._writing, suppress(OSError):
            ipc.write(self._channel, outcome)


def main() -> None:
    set_signals()
    (channel,) = given_sockets()
    try:
        spec = ipc.read(channel, RankSpec)[0]
    except EOFError:
        return
    settle_in(spec.import_path, spec.workdir)
    spec.stage = on_this_host(spec.stage)
    import numpy  # noqa: F401  (here, as two threads that import it at once may each get half)

    follower = Follower(channel, spec)
    obeying = ipc.spawn("control", follower.obey)
    follower.start()
    obeying.join()


if __name__ == "__main__":
    main()
