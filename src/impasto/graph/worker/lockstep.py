"""What the ranks of a tensor-parallel stage have in common: their group, their messages and their steps."""

import inspect
import socket
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from impasto.graph.spec import Failure, RelaySpec, StageSpec
from impasto.graph.transport.codec import Packed, unpack
from impasto.graph.transport.tensors import Layout, from_bytes, to_bytes
from impasto.graph.worker.failure import failure_of
from impasto.runtime import ipc

How = Literal["returned", "made a generator", "yielded", "raising", "raised", "broke"]
Step = Callable[[], tuple[How, Any]]


class RankSpec(Struct):
    stage: StageSpec
    memory_fractions: dict[int, float]
    import_path: list[str]
    meeting: str | tuple[str, int]  # a file, or for ranks on several machines a host and port
    workdir: str | None


class Outcome(Struct):
    how: How
    failure: Failure | None = None


class Agreed(threading.Event):
    """`context.cancelled`, with rank 0's answer in every rank, so that all leave a loop at the same turn."""

    def __init__(self, ask: Callable[[float | None], bool]) -> None:
        super().__init__()
        self._ask = ask

    def is_set(self) -> bool:
        return self._ask(0)

    def wait(self, timeout: float | None = None) -> bool:
        return self._ask(timeout)


def join(stage: StageSpec, store: Any) -> None:
    import torch

    from impasto.distributed.process_group import join_group

    device = torch.device("cpu" if stage.gpu is None else f"cuda:{stage.gpu}")
    join_group(store, stage.tp_rank, stage.tp_size, device, stage.relay.host)


def send(channels: Sequence[socket.socket], kind: str, packed: Packed | None) -> None:
    raw = [to_bytes(tensor) for tensor in packed.tensors] if packed else []
    for channel in channels:
        with suppress(OSError):  # its death is noticed elsewhere
            ipc.write(channel, (kind, packed.body if packed else None, [layout for layout, _ in raw]))
            for _, flat in raw:
                channel.sendall(flat)


def receive(channel: socket.socket, relay: RelaySpec) -> tuple[str, Any]:
    import numpy as np

    kind, body, layouts = ipc.read(channel, tuple[str, bytes | None, list[Layout]])[0]
    found = [from_bytes(each, np.frombuffer(ipc.exactly(channel, each.size), np.uint8), relay) for each in layouts]
    return kind, None if body is None else unpack(body, found)


def begin(call: Callable[..., Any], payload: Any, extras: dict[str, Any]) -> tuple[How, Any]:
    output = call(payload, **extras)
    return "made a generator" if inspect.isgenerator(output) else "returned", output


def advance(generator: Generator[Any, Any, Any]) -> tuple[How, Any]:
    try:
        return "yielded", next(generator)
    except StopIteration as stop:
        return "returned", stop.value


def finish(generator: Generator[Any, Any, Any]) -> tuple[How, Any]:
    generator.close()
    return "returned", None


def confess(stage: StageSpec, error: BaseException, report: Callable[[Outcome], None]) -> None:
    """NCCL only queues a collective, so a rank that raised is not known to be in step until its GPU is idle."""
    failure = failure_of(f"stage {stage.name} failed in rank {stage.tp_rank}", error)
    report(Outcome("raising", failure))
    if stage.gpu is not None:
        import torch

        try:
            torch.cuda.synchronize(stage.gpu)
        except RuntimeError:  # the GPU is unusable, so let the group's patience run out
            return
    report(Outcome("raised", failure))
