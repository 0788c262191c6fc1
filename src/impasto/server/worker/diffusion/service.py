"""One engine, as the worker's service."""

import os
import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, Protocol, Self, TypeVar

import torch

from impasto.distributed.worker_group import CutOffError
from impasto.engine.engine import Engine, open_model
from impasto.engine.job import Listener, Preview, Progress
from impasto.engine.processor import RequestProcessor
from impasto.errors import GenerationError, RequestError, one_line
from impasto.models.devices import choose_device, device_limit, out_of_memory
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.result import Result
from impasto.server.logs import log
from impasto.server.options import Limits
from impasto.server.protocol import ACCEPTED, DONE, FAILED, PREVIEW, PROGRESS, Data, Emit, JobSpec
from impasto.server.worker.diffusion.card import card_of
from impasto.server.worker.diffusion.encoding import Encoder, preview_of
from impasto.server.worker.diffusion.inputs import ServingInputs
from impasto.server.worker.diffusion.privacy import Privacy

_ENCODERS = 4  # so that images pass a long video
_FACTS = ("prompt", "seed", "width", "height", "num_frames", "fps", "num_inference_steps")
_SHAPING = ("diffusers_kwargs", "width", "height", "num_frames", "image_path")
_SLOW = "At the model's own size that can take minutes; --warmup-request JSON sets a smaller one"


class _Job(Protocol):
    def cancel(self) -> bool: ...
    def add_done_callback(self, callback: Callable[[Self], object]) -> None: ...
    def result(self) -> Result: ...


class _Engine(Protocol):
    processor: RequestProcessor

    def submit_call(self, call: ResolvedRequest, priority: int, previews: int, listener: Listener | None) -> _Job: ...


E = TypeVar("E", bound=_Engine)


class DiffusionService(ABC, Generic[E]):
    """Admits, submits and encodes, for an engine or a graph that stands in for one."""

    def __init__(self, settings: Data) -> None:
        processor = open_model(settings["options"])
        self._intake = ServingInputs(
            processor, settings["options"], settings["plans"], Limits.parse(settings["limits"])
        )
        hint = "" if processor.checkpoint.options.warmup_request else f". {_SLOW}"
        log.info("Loading %s and warming up%s", settings["name"], hint)
        self._privacy = Privacy(settings["name"], processor.checkpoint, settings["options"])
        self._encoder = Encoder(settings["scratch"], self._privacy)
        self._engine = self._start(processor, settings)
        self._pool = ThreadPoolExecutor(_ENCODERS, "impasto-encode")
        self._jobs: dict[str, _Job] = {}

    def describe(self) -> Data:
        processor = self._engine.processor
        return card_of(processor.checkpoint, processor.sampling) | self._intake.describe()

    def admit(self, order: JobSpec) -> Data:
        with self._privacy.errors(order):
            request = self._intake.admit(order).request
        facts = {name: getattr(request, name) for name in _FACTS} | {"quality": order.values["quality"]}
        return {"pinned": {"seed": request.seed}, "facts": facts}

    def submit(self, id: str, order: JobSpec, emit: Emit) -> None:
        with self._privacy.errors(order):
            call = self._intake.admit(order)
            if order.stream:
                emit(ACCEPTED, {})
            relay = _Relay(order, emit, self._pool)
            listener = relay.hear if order.progress or order.previews else None
            job = self._engine.submit_call(call, priority=order.priority, previews=order.previews, listener=listener)
        self._jobs[id] = job
        job.add_done_callback(lambda job: self._pool.submit(self._deliver, id, relay, job))

    def cancel(self, id: str) -> None:
        if job := self._jobs.pop(id, None):
            job.cancel()

    @abstractmethod
    def _start(self, processor: RequestProcessor, settings: Data) -> E: ...

    def _deliver(self, id: str, relay: "_Relay", job: _Job) -> None:
        relay.flush()
        if self._jobs.pop(id, None) is None:  # cancelled, so nobody listens
            return
        try:
            relay.emit(DONE, self._encoder.outcome(job.result(), relay.order))
        except BaseException as error:  # a model's own code may raise even SystemExit
            self._exit_if_broken()
            if isinstance(error, GenerationError):
                log.warning("A job failed: %s", error)
            relay.emit(FAILED, self._privacy.explain(_blamed(error, relay.order), relay.order).plain())

    @abstractmethod
    def _exit_if_broken(self) -> None: ...


class EngineService(DiffusionService[Engine]):
    def stats(self) -> Data:
        return self._engine.stats()

    def sleep(self) -> None:
        self._engine.sleep()

    def wake(self) -> None:
        self._engine.wake_up()

    def _start(self, processor: RequestProcessor, settings: Data) -> Engine:
        engine = Engine(processor)
        engine.on_lost_rank(_exit_for)
        self._device = choose_device(processor.checkpoint.options.device)
        return engine

    def _exit_if_broken(self) -> None:
        """After some CUDA errors every later call fails too. Only a new process cures that, and finds the culprit."""
        if self._device.type == "cuda":
            try:
                torch.cuda.synchronize(self._device)
            except RuntimeError as error:
                log.error("The device has failed: %s", one_line(error))
                os._exit(1)


def _exit_for(error: Exception) -> None:
    """Before any job fails, so that the server starts another worker and runs them again."""
    log.error("%s", error)
    if isinstance(error, CutOffError):  # an exit status would tell the server that a job crashed it
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1)


def _blamed(error: BaseException, order: JobSpec) -> BaseException:
    """The model ran its warm-up, so when it trips over a type or a shape, the request is at fault."""
    cause = error.__cause__
    if not isinstance(error, GenerationError) or not isinstance(cause, Exception) or out_of_memory(cause):
        return error
    if device_limit(cause):
        return error
    suspects: tuple[str, ...] = ()
    if isinstance(cause, TypeError | ValueError | AttributeError | LookupError):
        suspects = ("diffusers_kwargs",)
    elif isinstance(cause, RuntimeError) and re.search(r"\b(sizes?|shapes?)\b", str(cause), re.IGNORECASE):
        suspects = _SHAPING
    if field := next((field for field in suspects if order.values.get(field)), None):
        return RequestError(f"the model cannot take it ({type(cause).__name__}: {one_line(cause)}); change it", field)
    return error


class _Relay:
    """Takes a job's events off the device's thread. Previews are encoded in the pool, and leave in order."""

    def __init__(self, order: JobSpec, emit: Emit, pool: ThreadPoolExecutor) -> None:
        self.order, self.emit = order, emit
        self._pool = pool
        self._last: list[Future[Any]] = []

    def hear(self, event: Progress | Preview) -> None:
        if isinstance(event, Preview):
            self._last = [self._pool.submit(self._send, event, self._last)]
        elif self.order.progress:
            names = ("output", "outputs", "step", "steps", "fraction")
            self.emit(PROGRESS, {name: getattr(event, name) for name in names})

    def flush(self) -> None:
        wait(self._last)

    def _send(self, preview: Preview, before: list[Future[Any]]) -> None:
        data = preview_of(preview, self.order)
        wait(before)
        self.emit(PREVIEW, data)
