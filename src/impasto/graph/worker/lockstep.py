"""The protocol between the ranks of a tensor-parallel stage.

A step is a call, or a generator's run to its next `yield`. All ranks take each step together, and report how it ended.
Unless it ended alike in all of them, a collective may be half done, so the whole group is restarted.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Never

from msgspec import Struct

from impasto.graph.api import Context
from impasto.graph.spec import StageSpec
from impasto.graph.transport.tensors import Layout
from impasto.graph.worker.common import to_failure
from impasto.graph.worker.factory import BuiltStage
from impasto.runtime.child import Failure
from impasto.runtime.ipc import Message
from impasto.runtime.rank_group import Rendezvous

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

Ending = Literal["returned", "made a generator", "yielded", "raised"]
StageGenerator = Generator[object, Never, object]
# Takes a topic and a way to read a value. Rank 0 reads and broadcasts it; a follower returns what rank 0 read.
Share = Callable[[str, Callable[[], object]], Any]


class FollowerInit(Struct):
    """Rank 0's first message to a follower."""

    stage: StageSpec
    memory_fractions: dict[int, float]
    import_path: list[str]
    workdir: str | None
    rendezvous: Rendezvous


class ValueMsg(Message):
    """The base of messages that carry a packed value. The bytes of its tensors follow the frame."""

    body: bytes
    layouts: list[Layout]


class CallMsg(ValueMsg):
    """Starts a step that calls the stage. The value is the payload, and the id and client payload of each request."""


class ObservedMsg(ValueMsg):
    """Something that rank 0 read from outside during a call: a chunk, a late payload, or whether it was cancelled."""

    call: int  # counted from 1
    topic: str


class GeneratorMsg(Message):
    """Starts a step that advances the stage's generator, or closes it."""

    close: bool


class StepOverMsg(Message):
    """Rank 0 has finished the step, so no further `ObservedMsg` belongs to it."""


class StepResult(Message):
    """How a step ended in one rank. A follower also sends one when it has built the stage."""

    ending: Ending
    failure: Failure | None = None


ToFollower = CallMsg | ObservedMsg | GeneratorMsg | StepOverMsg


class SharedEvent(threading.Event):
    """A `context.cancelled` that gives rank 0's answer in every rank, so that all leave a loop at the same turn."""

    def __init__(self, ask: Callable[[float | None], object]) -> None:
        super().__init__()
        self._ask = ask

    def is_set(self) -> bool:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        return bool(self._ask(timeout))


def join(stage: StageSpec, store: "Store") -> None:
    """Join the stage's default process group."""
    import torch

    from impasto.distributed.process_group import join_group

    device = torch.device("cpu" if stage.gpu is None else f"cuda:{stage.gpu}")
    join_group(store, stage.tp_rank, stage.tp_size, device, stage.relay.host)


def call_step(
    stage: StageSpec, built: BuiltStage, payload: Any, contexts: list[Context], chunks: Iterator[object], share: Share
) -> tuple[Ending, object]:
    """Call the stage. Whatever it reads from `contexts` or `chunks` goes through `share`, so all ranks read alike."""

    def shared_context(index: int, own: Context, payload: object) -> Context:
        cancelled = SharedEvent(lambda timeout: share(f"cancelled {index}", lambda: own.cancelled.wait(timeout)))
        late_payload = functools.cache(lambda: share("payload", own.payload))
        return replace(own, cancelled=cancelled, payload=late_payload if stage.starts_on_chunk else lambda: payload)

    def shared_chunks() -> Iterator[object]:
        while chunk := share("chunks", lambda: list(islice(chunks, 1))):  # an empty list ends the stream
            yield chunk.pop()

    extras: dict[str, object] = {"chunks": shared_chunks()} if built.takes_chunks else {}
    if built.takes_context:
        payloads = payload if built.settings.batch else [payload]
        shared = [shared_context(i, each, payloads[i]) for i, each in enumerate(contexts)]
        extras["context"] = shared if built.settings.batch else shared[0]
    output = built.call(payload, **extras)
    return "made a generator" if inspect.isgenerator(output) else "returned", output


def generator_step(generator: StageGenerator, close: bool) -> tuple[Ending, object]:
    if close:
        generator.close()
        return "returned", None
    try:
        return "yielded", next(generator)
    except StopIteration as stop:
        return "returned", stop.value


def report_error(stage: StageSpec, error: BaseException, notify: Callable[[Failure], None]) -> StepResult:
    """Call `notify` with a step's error at once, and return the step's result when the rank's GPU is idle.

    NCCL only queues a collective, so a rank that raised is not known to be in step with the others until then.
    """
    notify(failure := to_failure(f"stage {stage.name} failed in rank {stage.tp_rank}", error))
    if stage.gpu is not None:
        import torch

        try:
            torch.cuda.synchronize(stage.gpu)
        except RuntimeError:  # the GPU is unusable, so let the grace period run out, which restarts the group
            threading.Event().wait()
    return StepResult("raised", failure)
