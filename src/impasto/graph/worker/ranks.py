"""Rank 0 of a tensor-parallel stage: it starts the other ranks, and has them make each call that it makes.

A step is a call, or a generator's run to its next `yield`. All ranks take each step together, and say how it ended.
Unless it ended alike in all, a collective may be half done, so the whole group is given up and started again.
"""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from impasto.errors import GenerationError
from impasto.graph.api import Context
from impasto.graph.spec import Failure, ProcessSpec
from impasto.graph.transport.codec import Packed, pack, unpack
from impasto.graph.worker import lockstep
from impasto.graph.worker.factory import Built
from impasto.graph.worker.lockstep import Outcome, RankSpec
from impasto.runtime import ipc
from impasto.runtime.process import LocalLauncher, ProcessHandle, cause_of, peer_launchers

_GRACE_SECONDS = 3  # for the other ranks to raise too, once one has


class Ranks:
    def __init__(self, spec: ProcessSpec, give_up: Callable[[Failure], None]) -> None:
        """`give_up` has this process and its followers ended."""
        self._spec, self._stage, self._give_up = spec, spec.stages[0], give_up
        self._children: list[ProcessHandle] = []
        self._writing = threading.Lock()
        self._changed = threading.Condition()
        self._outcomes: dict[int, Outcome] = {}  # of this step, by rank
        self._calls = 0

    def start(self) -> None:
        """Returns with the default process group ready."""
        from impasto.distributed.process_group import host_store, open_store  # a stage of one rank needs no torch

        spec, stage = self._spec, self._stage
        places = peer_launchers()
        if places and len(places) < len(spec.followers):
            raise GenerationError(f"the cluster has places for {len(places) + 1} of its {stage.tp_size} ranks")
        meeting: str | tuple[str, int]
        if places:
            store, meeting = host_store(stage.relay.host)
        else:
            meeting = str(Path(spec.folder, f"{stage.name}.ranks"))
            Path(meeting).unlink(missing_ok=True)  # of an earlier life
        for rank, follower in enumerate(spec.followers, 1):
            place = places[rank - 1] if places else LocalLauncher()
            child = place.start("impasto.graph.worker.follower", follower.python, follower.env)
            self._children.append(child)
            device = stage.relay.device if follower.gpu is None else f"cuda:{follower.gpu}"
            relay = msgspec.structs.replace(stage.relay, device=device, move_all=False)
            theirs = msgspec.structs.replace(stage, tp_rank=rank, gpu=follower.gpu, relay=relay)
            order = RankSpec(theirs, follower.memory_fractions, spec.import_path, meeting, spec.workdir)
            ipc.write(child.channel, order)
            ipc.spawn("rank", self._listen, rank, child)
            ipc.spawn("rank-end", self._mourn, rank, child)
        lockstep.join(stage, store if places else open_store(meeting))

    def lead(self, built: Built) -> Built:
        """Wait for the other ranks' factories. The stage that is returned runs in all ranks."""
        self._record(0, Outcome("returned"))
        self._gather()
        return dataclasses.replace(built, call=functools.partial(self._call, built))

    def _call(self, built: Built, payload: Any, context: Any = None, chunks: Iterator[Any] | None = None) -> Any:
        contexts = [] if context is None else context if built.settings.batch else [context]
        packed = pack([payload, [(each.request_id, each.request) for each in contexts]], "the payload")
        self._calls += 1  # only now that it can be sent, as the others count the calls that they get
        tell = functools.partial(self._answer, self._calls)
        payload = unpack(packed.body, packed.tensors)[0]  # as the others get it, if a merge_fn made it
        extras: dict[str, Any] = {} if chunks is None else {"chunks": _told_chunks(chunks, tell)}
        if contexts:
            payloads = payload if built.settings.batch else [payload]
            told = [self._told_context(each, payloads[i], i, tell) for i, each in enumerate(contexts)]
            extras["context"] = told if built.settings.batch else told[0]
        self._send("call", packed)
        output = self._step(lambda: lockstep.begin(built.call, payload, extras))
        return self._stream(output) if inspect.isgenerator(output) else output

    def _told_context(self, context: Context, payload: Any, index: int, tell: Callable[[str, Any], Any]) -> Context:
        cancelled = lockstep.Agreed(lambda timeout: tell(f"cancelled {index}", context.cancelled.wait(timeout)))
        later = functools.cache(lambda: tell("payload", context.payload()))
        return dataclasses.replace(
            context, cancelled=cancelled, payload=later if self._stage.starts_on_chunk else lambda: payload
        )

    def _stream(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        while True:
            self._send("next")
            value = self._step(lambda: lockstep.advance(generator))
            if inspect.getgeneratorstate(generator) == inspect.GEN_CLOSED:
                return value
            try:
                yield value
            except GeneratorExit:
                self._send("close")
                self._step(lambda: lockstep.finish(generator))
                raise

    def _step(self, step: lockstep.Step) -> Any:
        try:
            how, value = step()
        except BaseException as error:
            self._send("over")
            lockstep.confess(self._stage, error, functools.partial(self._record, 0))
            self._gather()
            raise
        self._send("over")
        self._record(0, Outcome(how))
        self._gather()
        return value

    def _record(self, rank: int, outcome: Outcome) -> None:
        with self._changed:
            if outcome.how == "raising" and outcome.failure:  # the others may be waiting for it, in a collective
                ipc.spawn("rank-grace", self._expire, self._outcomes, outcome.failure)
            else:
                self._outcomes[rank] = outcome
                self._changed.notify_all()

    def _expire(self, outcomes: dict[int, Outcome], failure: Failure) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: len(outcomes) == self._stage.tp_size, _GRACE_SECONDS):
                self._give_up(failure)

    def _gather(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._outcomes) == self._stage.tp_size)
            outcomes, self._outcomes = self._outcomes, {}
        if odd := [rank for rank, outcome in outcomes.items() if outcome.how != outcomes[0].how]:
            failure = outcomes[0].failure or outcomes[odd[0]].failure
            cause = f"rank {odd[0]} {outcomes[odd[0]].how} where rank 0 {outcomes[0].how}"
            self._give_up(failure or Failure(f"stage {self._stage.name} failed: {cause}"))
            threading.Event().wait()  # nothing more may run in this group

    def _answer(self, call: int, topic: str, value: Any) -> Any:
        """What rank 0 learns from outside during a call, the others learn from it."""
        self._send("answer", pack([call, topic, value], f"the {topic}"))
        return value

    def _send(self, kind: str, packed: Packed | None = None) -> None:
        with self._writing:
            lockstep.send([child.channel for child in self._children], kind, packed)

    def _listen(self, rank: int, child: ProcessHandle) -> None:
        with suppress(EOFError):
            while True:
                outcome = ipc.read(child.channel, Outcome)[0]
                if outcome.how == "broke":
                    self._give_up(outcome.failure)
                else:
                    self._record(rank, outcome)

    def _mourn(self, rank: int, child: ProcessHandle) -> None:
        self._give_up(Failure(f"stage {self._stage.name} lost rank {rank} ({cause_of(child.wait())})"))


def _told_chunks(chunks: Iterator[Any], tell: Callable[[str, Any], Any]) -> Iterator[Any]:
    for chunk in chunks:
        yield tell("chunks", [chunk])[0]
    tell("chunks", [])
