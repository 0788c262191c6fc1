"""The worker's `Service` for a diffusion model: validates jobs, runs them on an engine, and encodes the results."""

import functools
import os
import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, Protocol, Self, TypeVar

import torch

from impasto.distributed.worker_group import CutOffError
from impasto.engine.engine import Engine
from impasto.engine.job import Listener, Preview, Progress
from impasto.engine.open_model import open_model
from impasto.engine.processor import RequestProcessor
from impasto.errors import GenerationError, RequestError, one_line
from impasto.models.devices import choose_device, device_limit, out_of_memory
from impasto.models.lora.registry import Lora
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import MEDIA_FIELDS
from impasto.result import Result
from impasto.runtime.process import peer_launchers
from impasto.server.logs import log
from impasto.server.options import Limits
from impasto.server.protocol import (
    Accepted,
    Addition,
    Completed,
    Data,
    Emit,
    JobSpec,
    MemoryUse,
    ProgressEvent,
    Returned,
)
from impasto.server.worker.activity import Activity
from impasto.server.worker.diffusion.card import card_of
from impasto.server.worker.diffusion.cost_limits import CostLimits
from impasto.server.worker.diffusion.device_monitor import DeviceMonitor
from impasto.server.worker.diffusion.encoding import Encoder, preview_of
from impasto.server.worker.diffusion.inputs import ServingInputs
from impasto.server.worker.diffusion.job_logs import JobLogs
from impasto.server.worker.diffusion.memory import EngineMemory
from impasto.server.worker.diffusion.redaction import Redactor

_ENCODER_THREADS = 4  # several, so that images do not wait behind a long video
_FACTS = ("prompt", "seed", "width", "height", "num_frames", "fps", "num_inference_steps")
_SHAPE_FIELDS = ("diffusers_kwargs", "width", "height", "num_frames", *MEDIA_FIELDS)
# Stands for the request that adds a LoRA or a plan, so that errors have the names of its fields.
_ADDING = JobSpec(
    "add",
    {},
    dict.fromkeys(("lora_path", "plan", "cache_plan"), "path")
    | {"lora_weight_name": "weight_name", "lora_target": "target"},
)
_WARMUP_HINT = "A large model can take minutes; to warm up at a smaller size, give --warmup-request"


class _Job(Protocol):
    def cancel(self) -> bool: ...
    def add_done_callback(self, callback: Callable[[Self], object]) -> None: ...
    def result(self) -> Result: ...


class _Engine(Protocol):
    processor: RequestProcessor
    needed_inputs: list[str]

    def submit_call(self, call: ResolvedRequest, priority: int, previews: int, listener: Listener | None) -> _Job: ...


E = TypeVar("E", bound=_Engine)


class DiffusionService(ABC, Generic[E]):
    """The base of the services for an engine, and for a stage graph that has an engine's interface."""

    _memory: EngineMemory | None = None  # for an engine that shares its device with other models

    def __init__(self, settings: Data) -> None:
        processor = open_model(settings["options"])
        limits = Limits.parse(settings["limits"])
        self._inputs = ServingInputs(processor, settings["options"], settings["plans"], limits)
        hint = "" if processor.checkpoint.options.warmup_request else f". {_WARMUP_HINT}"
        log.info("Loading %s and warming up%s", settings["name"], hint)
        self._redactor = Redactor(settings["name"], processor.checkpoint, settings["options"])
        self._encoder = Encoder(self._redactor)
        self._engine = self._start(processor, settings)
        self._pool = ThreadPoolExecutor(_ENCODER_THREADS, "impasto-encode")
        self._jobs: dict[str, _Job] = {}

    def describe(self) -> Data:
        processor = self._engine.processor
        return card_of(processor.checkpoint, processor.sampling, self._engine.needed_inputs) | self._inputs.describe()

    def admit(self, spec: JobSpec) -> Data:
        with self._redactor.errors(spec):
            request = self._inputs.admit(spec).request
        facts = {name: getattr(request, name) for name in _FACTS} | {"quality": spec.values["quality"]}
        return {"pinned": {"seed": request.seed}, "facts": facts}

    def precheck(self, spec: JobSpec) -> None:
        with self._redactor.errors(spec):
            self._inputs.precheck(spec)

    def submit(self, id: str, spec: JobSpec, emit: Emit) -> None:
        with self._redactor.errors(spec):
            call = self._inputs.admit(spec)
            if spec.stream:
                emit(Accepted())
            if self._memory and (working := self._memory.lacking(call, spec.working)):
                return emit(Returned(working))
            events = _EventForwarder(spec, emit, self._pool)
            listener = events.on_event if spec.progress or spec.previews else None
            job = self._submit_call(id, call, spec, emit, listener)
        self._jobs[id] = job
        job.add_done_callback(lambda job: self._pool.submit(self._deliver, id, events, job))

    def cancel(self, id: str) -> None:
        if job := self._jobs.pop(id, None):
            job.cancel()

    @abstractmethod
    def _start(self, processor: RequestProcessor, settings: Data) -> E: ...

    def _submit_call(
        self, id: str, call: ResolvedRequest, spec: JobSpec, emit: Emit, listener: Listener | None
    ) -> _Job:
        return self._engine.submit_call(call, priority=spec.priority, previews=spec.previews, listener=listener)

    def _deliver(self, id: str, events: "_EventForwarder", job: _Job) -> None:
        events.flush()
        if self._jobs.pop(id, None) is None:  # cancelled, so nobody listens
            return
        try:
            events.emit(Completed(self._encoder.outcome(job.result(), events.spec)))
        except BaseException as error:  # a model's own code may raise even SystemExit
            self._exit_if_broken()
            if isinstance(error, GenerationError):
                log.warning("A job failed: %s", error)
            events.emit(self._redactor.explain(_attribute_to_request(error, events.spec), events.spec).to_event())

    @abstractmethod
    def _exit_if_broken(self) -> None: ...


class EngineService(DiffusionService[Engine]):
    """The service for an engine in the worker's own process."""

    def track(self, activity: Activity) -> None:
        self._monitor = DeviceMonitor(self._engine, activity)
        self._engine.set_monitor(self._monitor)

    def stats(self) -> Data:
        return self._engine.stats()

    def sleep(self) -> None:
        self._engine.sleep()

    def wake(self) -> None:
        self._engine.wake_up()

    def memory_use(self) -> MemoryUse:
        assert self._memory
        return self._memory.use

    def set_share(self, working: int, device_bytes: int) -> None:
        assert self._memory
        self._memory.set_share(working, device_bytes)

    def release_memory(self) -> None:
        self._engine.release_memory()

    def add(self, addition: Addition, is_checked: bool) -> Data:
        if os.path.isabs(addition.source):
            if not os.path.exists(addition.source):
                raise RequestError("the worker finds no such file or folder", "path")
            self._redactor.add_aliases({addition.source: addition.name})
        with self._redactor.errors(_ADDING):
            if addition.kind == "plan":
                return self._inputs.add_plan(addition)
            if self._engine.processor.dims.ranks > 1 and peer_launchers() is not None:
                raise RequestError("on Ray, it would reach only the first rank; give --lora-path at the start", "path")
            return self._inputs.additions.add_lora(addition, None if is_checked else self._check_lora)

    def remove(self, id: str) -> None:
        if lora := self._inputs.additions.remove(id):
            self._engine.submit_between_steps(lambda model: model.adapters.unload(lora.file)).result()

    def add_checkpoint(self, id: str, output: int, data: bytes) -> None:
        self._logs.receive(id, output, data)

    def drop_checkpoints(self, id: str) -> None:
        self._logs.drop(id)

    def _submit_call(
        self, id: str, call: ResolvedRequest, spec: JobSpec, emit: Emit, listener: Listener | None
    ) -> _Job:
        job_log = self._logs.log_for(id, spec, call.request, emit)
        submit = functools.partial(self._engine.submit_call, call, spec.priority, spec.previews, listener, log=job_log)
        return self._monitor.submit(id, spec.batch_group, call, submit)

    def _deliver(self, id: str, events: "_EventForwarder", job: _Job) -> None:
        with self._monitor.activity.working(id):
            super()._deliver(id, events, job)

    def _check_lora(self, lora: Lora) -> None:
        self._engine.submit_between_steps(lambda model: model.adapters.check(lora)).result()

    def _start(self, processor: RequestProcessor, settings: Data) -> Engine:
        if "device_bytes" in settings and (line := processor.choose_offload(device_bytes=settings["device_bytes"])):
            log.warning("%s", line)
        engine = Engine(processor, estimates_costs=True)
        assert engine.costs is not None
        bounds = settings["limits"].get("max_call_seconds"), settings["stall_timeout"]
        limits = self._inputs.cost_limits = CostLimits(processor, engine.costs, *bounds)
        if "device_bytes" in settings:
            self._memory = EngineMemory(processor, engine.costs, limits.default_dimensions, settings["device_bytes"])
        engine.on_lost_rank(_exit_on_lost_rank)
        self._device = choose_device(processor.checkpoint.options.device)
        self._logs = JobLogs(processor.checkpoint)
        return engine

    def _exit_if_broken(self) -> None:
        """Exit after a CUDA error that fails every later call. The server then starts a worker and isolates the job."""
        if self._device.type == "cuda":
            try:
                torch.cuda.synchronize(self._device)
            except RuntimeError as error:
                log.error("The device has failed: %s", one_line(error))
                os._exit(1)


def _exit_on_lost_rank(error: Exception) -> None:
    """Exit before any job fails, so that the server starts another worker and retries the jobs."""
    log.error("%s", error)
    if isinstance(error, CutOffError):  # an exit status would tell the server that a job crashed it
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1)


def _attribute_to_request(error: BaseException, spec: JobSpec) -> BaseException:
    """Turn a type or shape error into a RequestError. The model passed its warm-up, so the request is at fault."""
    cause = error.__cause__
    if not isinstance(error, GenerationError) or not isinstance(cause, Exception) or out_of_memory(cause):
        return error
    if device_limit(cause):
        return error
    candidates: tuple[str, ...] = ()
    if isinstance(cause, TypeError | ValueError | AttributeError | LookupError):
        candidates = ("diffusers_kwargs",)
    elif isinstance(cause, RuntimeError) and re.search(r"\b(sizes?|shapes?)\b", str(cause), re.IGNORECASE):
        candidates = _SHAPE_FIELDS
    field = next((field for field in candidates if spec.values.get(field)), None)
    if field == "diffusers_kwargs":  # only the library's words tell which argument it was
        return RequestError(f"the model cannot take it ({type(cause).__name__}: {one_line(cause)}); change it", field)
    return RequestError("the model cannot take this size; try one nearer to its default", field) if field else error


class _EventForwarder:
    """Forwards a job's events without blocking the engine. Previews are encoded in the pool, and sent in order."""

    def __init__(self, spec: JobSpec, emit: Emit, pool: ThreadPoolExecutor) -> None:
        self.spec, self.emit = spec, emit
        self._pool = pool
        self._last: list[Future[None]] = []

    def on_event(self, event: Progress | Preview) -> None:
        if isinstance(event, Preview):
            self._last = [self._pool.submit(self._send, event, self._last)]
        elif self.spec.progress:
            self.emit(ProgressEvent(event.step, event.steps, event.fraction, event.output, event.outputs))

    def flush(self) -> None:
        wait(self._last)

    def _send(self, preview: Preview, before: list[Future[None]]) -> None:
        event = preview_of(preview, self.spec)
        wait(before)
        self.emit(event)
