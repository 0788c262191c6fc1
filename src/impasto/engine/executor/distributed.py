"""The executor for a model on several ranks. Rank 0 runs the pipeline, and sends each denoiser call to the others."""

import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from impasto.distributed.dims import ParallelDims, device_of
from impasto.distributed.message import NotDataError
from impasto.distributed.state import ParallelState
from impasto.distributed.worker_group import WorkerGroup
from impasto.engine.batching.builder import BatchBuilder
from impasto.engine.executor.base import CallResult, Executor
from impasto.engine.executor.cfg_parallel import CFGParallel, GroupWork
from impasto.engine.executor.messages import (
    ExecuteMsg,
    ExecuteResult,
    FreeRunMsg,
    ModelInit,
    Purpose,
    ReleaseMsg,
    SleepMsg,
)
from impasto.engine.executor.run_state import DistributedRunState
from impasto.engine.executor.worker import execute_on_rank
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.interruption import listening
from impasto.models.loading import DiffusersModel
from impasto.models.lora.layers import forwards_without_loras
from impasto.models.lora.registry import Lora
from impasto.models.model import Model
from impasto.models.partial_load import Part
from impasto.utils.tensors import synchronize, tensors_in

_SENDABLE = torch.Tensor, int, float, str, type(None), np.generic, np.ndarray, torch.dtype
_SAFE_CHOICES = "use one rank, or two with --enable-cfg-parallel"


class DistributedExecutor(Executor):
    """Spreads each denoiser call over the ranks, and so builds no batches. Creating it starts the other ranks."""

    def __init__(self, checkpoint: Checkpoint, dims: ParallelDims, loras: list[Lora], part: Part | None) -> None:
        super().__init__(BatchBuilder(max_batch_size=1, max_batch_seconds=0))
        self.batch_builder.obstacles = ("each call is spread over the ranks instead",)
        self._checkpoint, self._dims, self._loras, self._part = checkpoint, dims, loras, part
        self._parallel: ParallelState | None = None
        checkpoint.folder  # noqa: B018 (download it once, before the other ranks look for it)
        devices = [device_of(rank, checkpoint.options) for rank in range(dims.ranks)]
        self._device = devices[0]
        options = checkpoint.options.model_copy(update={"warmup_request": None})  # it may hold any object
        self._workers = WorkerGroup(dims, devices, "impasto.engine.executor.worker_main", ModelInit(options, loras))
        self._cfg_parallel = CFGParallel(self._dispatch, is_broken=lambda: self._workers.fault is not None)
        # By signature and lengths: an empty list until it is known whether the sequence can be divided.
        self._sequence_trials: Callable[[Hashable], list[bool]] = functools.lru_cache(256)(lambda key: [])

    def load(self) -> Model:
        checkpoint = self._checkpoint
        self._workers.join()
        parallel = self._parallel = ParallelState(self._dims, 0, self._device)
        model = DiffusersModel(checkpoint, self._loras, self._part, {}, parallel.shard_weights)
        parallel.shard_sequences(model)
        for rank, (fingerprint, precision) in self._workers.gather().items():
            if fingerprint != checkpoint.fingerprint:
                cause = f"rank {rank} finds other weights under {checkpoint.name}"
                raise ModelError(f"{cause}; give every machine the same")
            if precision != model.precision:
                raise ModelError(f"rank {rank} chose {precision}, and rank 0 {model.precision}; give --dit-precision")
        layers = {denoiser: list(denoiser.modules()) for denoiser in model.denoisers}
        self._layers = {denoiser: (each, forwards_without_loras(each)) for denoiser, each in layers.items()}
        self.model = model
        return model

    def execute(self, batch: Sequence[DenoiserCall], timed: bool) -> list[CallResult]:
        (call,), started = batch, time.perf_counter()
        try:
            with listening(None):  # the other ranks would wait in a collective for one that has stopped
                output = self._execute(call, _run_of(call))
            if timed:
                synchronize(self._device)
                call.seconds = time.perf_counter() - started
        except Exception as error:
            return [CallResult(error=error)]
        return [CallResult(output)]

    def sleep(self) -> None:
        if self._dims.tensor > 1:
            raise ImpastoError("sharded weights cannot sleep; close the engine instead, or drop tp_size")
        self._ask_workers(SleepMsg(asleep=True))
        super().sleep()

    def wake_up(self) -> None:
        self._ask_workers(SleepMsg(asleep=False))
        super().wake_up()

    def release_memory(self) -> None:
        self._ask_workers(ReleaseMsg())
        super().release_memory()

    def on_failure(self, callback: Callable[[ImpastoError], None]) -> None:
        self._workers.on_failure(callback)

    def close(self) -> None:
        self._workers.close()
        self._layers, self._parallel = {}, None
        super().close()

    def _execute(self, call: DenoiserCall, run: DistributedRunState) -> object:
        run.free_on_ranks = lambda run_id: self._workers.tell(FreeRunMsg(run_id))
        if (reason := self._why_unsendable(call)) is None:
            try:
                return self._distribute(call, run)
            except NotDataError as error:  # a subclass, a key or a container; nothing was sent
                reason = f"this pipeline passes the denoiser a {error.name}"
        if self._dims.group_size > 1:
            raise RequestError(f"{reason}, which is not supported on several ranks; {_SAFE_CHOICES}", "num_gpus")
        run.warn(f"enable_cfg_parallel: {reason}, so rank 0 made those calls alone")
        return self._dispatch({0: GroupWork(call)})[0].output

    def _distribute(self, call: DenoiserCall, run: DistributedRunState) -> object:
        if self._dims.sequence > 1 and not self._can_split_sequence(call):
            cause = "with this request's inputs, sequence parallelism changes the output"
            raise RequestError(f"{cause}; {_SAFE_CHOICES}", "sp_degree")
        if self._dims.cfg > 1:
            return self._cfg_parallel.execute(call, run)
        return self._dispatch({0: GroupWork(call)})[0].output

    def _can_split_sequence(self, call: DenoiserCall) -> bool:
        # The remainders decide which ranks get one token more than the rest, and that matters to masks.
        sizes = (size for tensor in tensors_in((call.args, call.kwargs)) for size in tensor.shape)
        if not (trial := self._sequence_trials((call.signature, tuple(size % self._dims.sequence for size in sizes)))):
            trial.append(bool(self._dispatch({0: GroupWork(call)}, "verify_sequence")[0].output))
        return trial[0]

    def _dispatch(
        self, work: Mapping[int, GroupWork], purpose: Purpose = "result", optional: int | None = None
    ) -> dict[int, ExecuteResult]:
        assert self._parallel is not None
        dims, first = self._dims, next(iter(work.values()))
        run = _run_of(first.call)
        messages = {group: self._message(group, each, purpose) for group, each in work.items()}
        groups = [dims.cfg_group(group) for group in work]
        # With half of the rows each, both groups take part in the block cache's decisions, and so wait for each other.
        are_coupled = first.half is not None and first.call.block_cache is not None
        replies = self._workers.ask(
            {rank: message for group, message in messages.items() for rank in dims.cfg_group(group) if rank},
            functools.partial(execute_on_rank, messages[0], first.call, self._parallel) if 0 in work else None,
            [range(dims.ranks)] if are_coupled else groups,
        )
        for group, message in messages.items():
            if message.cache_sync:
                run.mark_synced(group)
        results = {}
        for group, ranks in zip(work, groups, strict=True):
            if error := next((replies[rank] for rank in ranks if isinstance(replies[rank], Exception)), None):
                if group == optional:
                    continue
                raise error
            results[group] = replies[ranks[0]]
            for rank in ranks if purpose == "result" else ():
                run.metrics.count_rank_call(rank, replies[rank].tokens)
        self.batch_sizes[1] += purpose == "result"
        return results

    def _message(self, group: int, work: GroupWork, purpose: Purpose) -> ExecuteMsg:
        call = work.call
        args, kwargs = work.half or (call.args, call.kwargs)
        cache = call.block_cache if purpose == "result" else None
        sync = _run_of(call).cache_sync(cache, group, work.speculative) if cache else None
        denoiser, is_half = list(self._layers).index(call.denoiser), work.half is not None
        return ExecuteMsg(
            purpose, is_half, denoiser, call.attributes, args, kwargs, call.torch_state.modes, sync, call.attention
        )

    def _why_unsendable(self, call: DenoiserCall) -> str | None:
        layers, loaded_forwards = self._layers[call.denoiser]
        if call.torch_state.swaps_processors or forwards_without_loras(layers) != loaded_forwards:
            return "this pipeline alters the denoiser's layers as it runs"
        leaves = tree_leaves((call.args, call.kwargs, call.attributes))
        if objects := [leaf for leaf in leaves if not isinstance(leaf, _SENDABLE)]:
            return f"this pipeline passes the denoiser a {type(objects[0]).__name__}"
        return None

    def _ask_workers(self, message: SleepMsg | ReleaseMsg) -> None:
        for reply in self._workers.ask(dict.fromkeys(range(1, self._dims.ranks), message), None).values():
            if isinstance(reply, Exception):
                raise reply


def _run_of(call: DenoiserCall) -> DistributedRunState:
    assert call.run_state is not None
    return call.run_state
