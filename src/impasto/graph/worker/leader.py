"""Rank 0 of a tensor-parallel stage. `lockstep.py` describes the protocol."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from impasto.graph.spec import ProcessSpec, StageSpec
from impasto.graph.transport.codec import Packed, pack, unpack
from impasto.graph.transport.tensors import to_bytes
from impasto.graph.worker import lockstep
from impasto.graph.worker.factory import BuiltStage
from impasto.graph.worker.lockstep import CallMsg, GeneratorMsg, ObservedMsg, StepOverMsg, StepResult, ToFollower
from impasto.runtime.child import Failure, Fatal
from impasto.runtime.process import cause_of
from impasto.runtime.rank_group import RankGroup

_GRACE_SECONDS = 3  # for the other ranks to raise too, once one has


class StageLeader(RankGroup[ToFollower | lockstep.FollowerInit, StepResult]):
    """Starts the other ranks of a tensor-parallel stage, and has them make each call that this rank makes."""

    def __init__(self, spec: ProcessSpec, stage: StageSpec, give_up: Callable[[Failure], None]) -> None:
        """Start the followers and join their process group. `give_up` has the coordinator kill every rank."""
        from impasto.distributed.process_group import create_store  # a stage of one rank needs no torch

        super().__init__(stage.tp_size, StepResult)
        self._stage, self._give_up = stage, give_up
        self._broadcasting = threading.Lock()  # so that all followers get the messages in one order
        self._calls = 0
        store, rendezvous = create_store(Path(spec.folder, f"{stage.name}.ranks"))
        for rank, follower in enumerate(spec.followers, 1):
            self._start_rank(rank, "impasto.graph.worker.follower", follower.python, follower.env)
            device = stage.relay.device if follower.gpu is None else f"cuda:{follower.gpu}"
            relay = replace(stage.relay, device=device, move_all=False)
            theirs = replace(stage, tp_rank=rank, gpu=follower.gpu, relay=relay)
            init = lockstep.FollowerInit(theirs, follower.memory_fractions, spec.import_path, spec.workdir, rendezvous)
            self._channels[rank].send(init)
        lockstep.join(stage, store)

    def wrap(self, built: BuiltStage) -> BuiltStage:
        """Wait until the followers have built the stage too, and return a stage that runs in all ranks."""
        self._compare_results(StepResult("returned"))
        return dataclasses.replace(built, call=functools.partial(self._call, built))

    def _call(self, built: BuiltStage, payload: object, context: Any = None, chunks: Iterable[object] = ()) -> object:
        """Call the stage in every rank. For a stage that batches, `payload` and `context` are lists."""
        contexts = [] if context is None else context if built.settings.batch else [context]
        packed = pack([payload, [(each.request_id, each.request) for each in contexts]], "the payload")
        payload = unpack(packed.body, packed.tensors)[0]  # as the followers get it, in case a merge_fn made it
        self._begin_step([range(self._stage.tp_size)], _GRACE_SECONDS)
        self._broadcast_value(CallMsg, packed)
        self._calls += 1  # only now that it has been sent, as the followers count the calls that they receive
        share = functools.partial(self._share, self._calls)
        output = self._run_step(lambda: lockstep.call_step(self._stage, built, payload, contexts, iter(chunks), share))
        return self._stream(output) if inspect.isgenerator(output) else output

    def _stream(self, generator: lockstep.StageGenerator) -> lockstep.StageGenerator:
        def step(close: bool) -> object:
            self._begin_step([range(self._stage.tp_size)], _GRACE_SECONDS)
            self._broadcast(GeneratorMsg(close))
            return self._run_step(lambda: lockstep.generator_step(generator, close))

        while True:
            value = step(close=False)
            if inspect.getgeneratorstate(generator) == inspect.GEN_CLOSED:
                return value
            try:
                yield value
            except GeneratorExit:
                step(close=True)
                raise

    def _run_step(self, step: Callable[[], tuple[lockstep.Ending, object]]) -> object:
        """Take this rank's part in a step that the followers have been told of, and wait for theirs."""
        try:
            ending, value = step()
        except BaseException as error:
            self._broadcast(StepOverMsg())
            self._compare_results(lockstep.report_error(self._stage, error, functools.partial(self._rank_raised, 0)))
            raise
        self._broadcast(StepOverMsg())
        self._compare_results(StepResult(ending))
        return value

    def _compare_results(self, own: StepResult) -> None:
        """Wait for every follower's result. If one differs from this rank's, give up and never return."""
        self._rank_finished(0)
        for rank, result in [(rank, self._next_reply(rank)) for rank in self._children]:
            if result and result.ending != own.ending:
                cause = f"rank {rank} {result.ending} where rank 0 {own.ending}"
                self._give_up(own.failure or result.failure or Failure(f"stage {self._stage.name} failed: {cause}"))
                threading.Event().wait()  # nothing more may run in this group

    def _share(self, call: int, topic: str, read: Callable[[], object]) -> object:
        value = read()
        self._broadcast_value(functools.partial(ObservedMsg, call=call, topic=topic), pack(value, f"the {topic}"))
        return value

    def _broadcast_value(self, make_message: Callable[..., ToFollower], packed: Packed) -> None:
        tensors = [to_bytes(tensor) for tensor in packed.tensors]
        message = make_message(packed.body, [layout for layout, _ in tensors])
        self._broadcast(message, *(flat.data for _, flat in tensors))

    def _broadcast(self, message: ToFollower, *buffers: memoryview) -> None:
        with self._broadcasting:
            for channel in self._channels.values():
                channel.send(message, *buffers)

    def _on_fatal(self, rank: int, report: Fatal) -> None:
        self._give_up(report.failure)

    def _on_stuck(self, rank: int, failure: Failure) -> None:
        self._give_up(failure)

    def _on_exit(self, rank: int, status: int) -> None:
        self._give_up(Failure(f"stage {self._stage.name} lost rank {rank} ({cause_of(status)})"))
