"""A rank above 0: it holds the denoiser alone, and computes what rank 0 orders."""

import queue
from collections.abc import Callable
from typing import Any, NoReturn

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
from impasto.utils.tensors import synchronize


class DenoiserWorker:
    def __init__(self, labels: queue.SimpleQueue[bytes], say: Callable[[str, bytes], None]) -> None:
        self._labels, self._say = labels, say
        summons: WorkerInit = open_message(labels.get(), 0, torch.device("cpu"))
        brief: ModelInit = summons.brief
        self._rank, self._device = summons.rank, summons.device
        torch.set_grad_enabled(False)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        checkpoint = Checkpoint(brief.options.model_copy(update={"device": str(self._device)}))
        self._answer(None)
        join_group(open_store(summons.meeting), self._rank, summons.split.ranks, self._device, summons.host)
        parallel = ParallelState(summons.split, self._rank, self._device)
        model = DiffusersModel(checkpoint, brief.loras, "denoise", {}, parallel.shard_weights)
        parallel.shard_sequences(model)
        self._runner = ModelRunner(model, parallel)
        self._answer((checkpoint.fingerprint, model.precision))

    def obey(self) -> NoReturn:
        while True:
            self._obey(open_message(self._labels.get(), 0, self._device))

    def _obey(self, order: ExecuteMsg | FreeRunMsg | SleepMsg) -> None:
        if isinstance(order, FreeRunMsg):
            self._runner.free_run(order)
            return
        answer: Any = None
        try:
            if isinstance(order, ExecuteMsg):
                answer = self._runner.execute(order)
            else:
                self._runner.sleep(order)
        except Exception as error:
            text = f"{type(error).__name__}: {one_line(error)}"
            answer = (torch.OutOfMemoryError if out_of_memory(error) else RuntimeError)(f"rank {self._rank}: {text}")
            self._say("raising", text.encode())
            synchronize(self._device)
        self._answer(answer)

    def _answer(self, answer: Any) -> None:
        message = RankMessage(answer)
        self._say("answer", message.label)
        message.send_tensors(0)
