"""The computation that each rank does for the distributed executor, and the worker loop of a rank above 0."""

import functools
import queue
from typing import NoReturn

import torch

from impasto.accelerators.block_cache.cache import BlockCache
from impasto.distributed.message import RankMessage, open_message
from impasto.distributed.process_group import join_group, open_store
from impasto.distributed.state import ParallelState
from impasto.distributed.worker_group import WorkerInit
from impasto.engine.executor.messages import (
    CacheSync,
    ExecuteMsg,
    ExecuteResult,
    FreeRunMsg,
    ModelInit,
    ReleaseMsg,
    SleepMsg,
)
from impasto.engine.metrics import count_tokens
from impasto.engine.pipeline.denoiser_call import DenoiserCall, patched_forward
from impasto.engine.pipeline.torch_state import TorchState
from impasto.errors import one_line
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import out_of_memory, release_memory
from impasto.models.loading import DiffusersModel
from impasto.models.memory.offload import Sleep
from impasto.models.model import Model
from impasto.request import Request
from impasto.runtime.child import Failure
from impasto.runtime.rank_group import Pickled, Raised, WorkerChannel
from impasto.utils.tensors import synchronize


def execute_on_rank(message: ExecuteMsg, call: DenoiserCall, parallel: ParallelState) -> ExecuteResult:
    """Compute this rank's part of `message`. `call` supplies this rank's denoiser, torch state and block cache."""
    args, kwargs = message.args, message.kwargs
    call.torch_state.use_loras()
    eager = functools.partial(call.forward_eager, args, kwargs)
    if message.purpose == "verify_sequence":
        return ExecuteResult(parallel.verify_sequence_split(call.denoiser, eager))
    if message.purpose == "trial":
        output = eager()
    else:
        if cache := call.block_cache:
            cache.set_shards(parallel.token_shards(both_groups=message.is_half))
        with patched_forward([call]):
            output = call.forward(args, kwargs, is_patched=bool(call.patches))
    tokens = parallel.local_tokens(call.denoiser) or count_tokens(call.denoiser, args, kwargs)
    is_first_of_group = parallel.rank % parallel.dims.group_size == 0
    note = call.block_cache.note() if call.block_cache and message.purpose == "result" else None
    return ExecuteResult(output if is_first_of_group else None, tokens, call.skipped_blocks, note)


class ModelRunner:
    """Handles rank 0's messages on a rank above 0, which holds only the denoisers and runs no pipeline."""

    def __init__(self, model: Model, parallel: ParallelState) -> None:
        self._model = model
        self._parallel = parallel
        self._torch_state = TorchState(model, Request(seed=0))
        self._caches: dict[int, BlockCache] = {}  # by run
        self._speculative_caches: dict[int, BlockCache] = {}  # by run: its cache after a speculative call
        self._sleep: Sleep | None = None

    def execute(self, message: ExecuteMsg) -> ExecuteResult:
        denoiser = self._model.denoisers[message.denoiser]
        self._torch_state.modes = message.modes
        patches = [self._synced_cache(message.cache_sync)] if message.cache_sync else []
        call = DenoiserCall(
            denoiser, message.attributes, message.args, message.kwargs, self._torch_state, patches, message.attention
        )
        result = execute_on_rank(message, call, self._parallel)
        if self._model.autotuner and self._model.autotuner.results:  # a rank's first call is its warm-up
            self._model.autotuner.stop_tuning()
        return result

    def free_run(self, message: FreeRunMsg) -> None:
        self._caches.pop(message.run_id, None)
        self._speculative_caches.pop(message.run_id, None)

    def sleep(self, message: SleepMsg) -> None:
        if message.asleep:
            self._sleep = self._sleep or self._model.sleep()
        elif self._sleep:
            self._sleep.wake()
            self._sleep = None

    def _synced_cache(self, sync: CacheSync) -> BlockCache:
        """Bring this rank's copy of a run's block cache up to the current call."""
        run_id, modules = sync.run_id, self._model.modules
        if sync.settings:
            self._caches[run_id] = BlockCache(sync.settings, self._model.checkpoint.family.one_stack, None)
        if (speculated := self._speculative_caches.pop(run_id, None)) and sync.keeps_speculation:
            self._caches[run_id] = speculated
        cache = self._caches[run_id]
        for info in sync.calls:
            cache.end_call()
            cache.begin_call(modules[info.denoiser], info)
        if info_ahead := sync.speculative:
            cache = self._speculative_caches[run_id] = cache.fork()
            cache.begin_call(modules[info_ahead.denoiser], info_ahead)
        return cache


class DenoiserWorker:
    """Loads this rank's share of the denoiser, and passes rank 0's commands to a `ModelRunner`."""

    def __init__(self, channel: WorkerChannel, commands: queue.SimpleQueue[Pickled]) -> None:
        """Another thread fills `commands` from `channel`."""
        self._channel, self._commands = channel, commands
        init: WorkerInit[ModelInit] = open_message(commands.get().data, 0, torch.device("cpu"))
        self._rank, self._device = init.rank, init.device
        torch.set_grad_enabled(False)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        checkpoint = Checkpoint(init.model.options.model_copy(update={"device": str(self._device)}))
        self._reply(None)
        join_group(open_store(init.rendezvous), self._rank, init.dims.ranks, self._device, init.host)
        parallel = ParallelState(init.dims, self._rank, self._device)
        model = DiffusersModel(checkpoint, init.model.loras, "denoise", {}, parallel.shard_weights)
        parallel.shard_sequences(model)
        self._runner = ModelRunner(model, parallel)
        self._reply((checkpoint.fingerprint, model.precision))

    def run(self) -> NoReturn:
        while True:
            self._on_command(open_message(self._commands.get().data, 0, self._device))

    def _on_command(self, command: ExecuteMsg | FreeRunMsg | ReleaseMsg | SleepMsg) -> None:
        if isinstance(command, FreeRunMsg):
            self._runner.free_run(command)
            return
        result: object = None
        try:
            if isinstance(command, ExecuteMsg):
                result = self._runner.execute(command)
            elif isinstance(command, ReleaseMsg):
                release_memory(self._device)
            else:
                self._runner.sleep(command)
        except Exception as error:
            text = f"{type(error).__name__}: {one_line(error)}"
            result = (torch.OutOfMemoryError if out_of_memory(error) else RuntimeError)(f"rank {self._rank}: {text}")
            self._channel.send(Raised(Failure(text)))
            synchronize(self._device)
        self._reply(result)

    def _reply(self, result: object) -> None:
        message = RankMessage(result)
        self._channel.send(Pickled(message.header))
        message.send_tensors(0)
