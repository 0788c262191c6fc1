"""The worker of an engine's rank above 0, which holds only the denoiser."""

import queue
from typing import NoReturn

import torch

from impasto.distributed.message import RankMessage, open_message
from impasto.distributed.process_group import join_group, open_store
from impasto.distributed.state import ParallelState
from impasto.distributed.worker_group import WorkerInit
from impasto.engine.executor.messages import ExecuteMsg, FreeRunMsg, ModelInit, SleepMsg
from impasto.engine.executor.model_runner import ModelRunner
from impasto.errors import one_line
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import out_of_memory
from impasto.models.loading import DiffusersModel
from impasto.runtime.child import Failure
from impasto.runtime.rank_group import Pickled, Raised, WorkerChannel
from impasto.utils.tensors import synchronize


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

    def _on_command(self, command: ExecuteMsg | FreeRunMsg | SleepMsg) -> None:
        if isinstance(command, FreeRunMsg):
            self._runner.free_run(command)
            return
        result: object = None
        try:
            if isinstance(command, ExecuteMsg):
                result = self._runner.execute(command)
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
