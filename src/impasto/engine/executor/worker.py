"""A rank above 0: it holds the denoiser alone, and computes what rank 0 orders."""

import queue
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from impasto.accelerators.block_cache.cache import BlockCache
from impasto.distributed.message import RankMessage, open_message
from impasto.distributed.process_group import join_group, open_store
from impasto.distributed.state import ParallelState
from impasto.distributed.worker_group import WorkerInit
from impasto.engine.executor.messages import ExecuteMsg, FreeRunMsg, ModelInit, SleepMsg, carry_out
from impasto.engine.executor.run_state import CacheSync
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.engine.pipeline.torch_state import TorchState
from impasto.engine.shortcuts import block_cache_for
from impasto.errors import one_line
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import out_of_memory
from impasto.models.memory.offload import Sleep
from impasto.models.model import Model
from impasto.request import Request
from impasto.utils.tensors import synchronize


class DenoiserWorker:
    def __init__(self, labels: queue.SimpleQueue[bytes], say: Callable[[str, bytes], None]) -> None:
        self._labels, self._say = labels, say
        self._caches: dict[int, Any] = {}  # by course
        self._after_guess: dict[int, BlockCache] = {}
        self._sleep: Sleep | None = None
        summons: WorkerInit = open_message(labels.get(), 0, torch.device("cpu"))
        brief: ModelInit = summons.brief
        self._rank, self._device = summons.rank, summons.device
        torch.set_grad_enabled(False)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        checkpoint = Checkpoint(brief.options.model_copy(update={"device": str(self._device)}))
        self._answer(None)
        join_group(open_store(summons.meeting), self._rank, summons.split.ranks, self._device, summons.host)
        self._seat = ParallelState(summons.split, self._rank, self._device)
        self._model = Model(checkpoint, brief.loras, "denoise", {}, self._seat.slice)
        self._seat.divide(self._model)
        self._ambient = TorchState(self._model, Request(seed=0))
        self._answer((checkpoint.fingerprint, self._model.precision))

    def obey(self) -> NoReturn:
        while True:
            self._obey(open_message(self._labels.get(), 0, self._device))

    def _obey(self, order: ExecuteMsg | FreeRunMsg | SleepMsg) -> None:
        if isinstance(order, FreeRunMsg):
            self._caches.pop(order.course, None)
            self._after_guess.pop(order.course, None)
            return
        answer: Any = None
        try:
            if isinstance(order, ExecuteMsg):
                answer = self._compute(order)
            else:
                self._rest(order.asleep)
        except Exception as error:
            text = f"{type(error).__name__}: {one_line(error)}"
            answer = (torch.OutOfMemoryError if out_of_memory(error) else RuntimeError)(f"rank {self._rank}: {text}")
            self._say("raising", text.encode())
            synchronize(self._device)
        self._answer(answer)

    def _compute(self, order: ExecuteMsg) -> Any:
        denoiser = self._model.denoisers[order.denoiser]
        self._ambient.adopt(order.ambient)
        blocks = self._catch_up(order.lesson, denoiser) if order.lesson else None
        call = DenoiserCall(denoiser, order.attributes, order.args, order.kwargs, self._ambient, blocks)
        done = carry_out(order, call, self._seat)
        if self._model.speed and self._model.speed.races:  # its first call is its warm-up
            self._model.speed.settle()
        return done

    def _catch_up(self, lesson: CacheSync, denoiser: Any) -> BlockCache:
        course = lesson.course
        if lesson.settings:
            self._caches[course] = block_cache_for(lesson.settings, self._model)
        after_guess = self._after_guess.pop(course, None)
        if lesson.keeps_guess:
            self._caches[course] = after_guess
        cache: BlockCache = self._caches[course]
        for number, cue in lesson.cues:
            cache.follow(self._model.denoisers[number], cue)
        if lesson.guessed:
            cache = self._after_guess[course] = cache.copy()
            cache.follow(denoiser, lesson.guessed)
        return cache

    def _rest(self, asleep: bool) -> None:
        if asleep:
            self._sleep = self._sleep or self._model.sleep()
        elif self._sleep:
            self._sleep.wake()
            self._sleep = None

    def _answer(self, answer: Any) -> None:
        message = RankMessage(answer)
        self._say("answer", message.label)
        message.send_tensors(0)
