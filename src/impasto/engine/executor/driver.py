"""Rank 0's side of loading, sleeping and waking."""

from collections.abc import Mapping
from typing import Any

from impasto.distributed.dims import ParallelDims, device_of
from impasto.distributed.state import ParallelState
from impasto.distributed.worker_group import WorkerGroup
from impasto.engine.executor.distributed import DistributedExecutor
from impasto.engine.executor.messages import ModelInit, SleepMsg
from impasto.errors import ImpastoError, ModelError
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import choose_device
from impasto.models.lora.registry import Lora
from impasto.models.model import Model
from impasto.models.partial_load import Part


def spawn_workers(
    checkpoint: Checkpoint, split: ParallelDims, loras: list[Lora], components: Mapping[str, Any] | None
) -> WorkerGroup:
    if components:
        raise ModelError("other ranks cannot load components that are in this process's memory; use one rank")
    checkpoint.folder  # noqa: B018 (downloaded once, before the others look)
    devices = [device_of(rank, checkpoint.options) for rank in range(split.ranks)]
    options = checkpoint.options.model_copy(update={"warmup_request": None})  # rank 0's, and it may hold any object
    return WorkerGroup(split, devices, "impasto.engine.executor.worker_main", ModelInit(options, loras))


def load(
    crew: WorkerGroup, checkpoint: Checkpoint, loras: list[Lora], part: Part | None
) -> tuple[Model, DistributedExecutor]:
    crew.join()
    seat = ParallelState(crew.split, 0, choose_device(checkpoint.options.device))
    model = Model(checkpoint, loras, part, {}, seat.slice)
    seat.divide(model)
    for rank, (fingerprint, precision) in crew.gather().items():
        if fingerprint != checkpoint.fingerprint:
            raise ModelError(f"rank {rank} finds other weights under {checkpoint.name}; give every machine the same")
        if precision != model.precision:
            raise ModelError(f"rank {rank} chose {precision}, and rank 0 {model.precision}; give --dit-precision")
    return model, DistributedExecutor(crew, seat, model)


def rest(crew: WorkerGroup, asleep: bool) -> None:
    if crew.split.tensor > 1:
        raise ImpastoError("sliced weights cannot sleep; close the engine instead, or drop tp_size")
    for answer in crew.ask(dict.fromkeys(range(1, crew.split.ranks), SleepMsg(asleep)), None).values():
        if isinstance(answer, Exception):
            raise answer
