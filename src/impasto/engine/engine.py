"""The Python entrance."""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import Field

from impasto.accelerators.block_cache.settings import load_options_in, read_cache_file
from impasto.distributed.dims import ParallelDims
from impasto.distributed.worker_group import WorkerGroup
from impasto.engine.batching.builder import BatchBuilder
from impasto.engine.core import EngineCore
from impasto.engine.executor import driver
from impasto.engine.generation import Generation
from impasto.engine.job import Job, Listener, T, Work, refuse_to_block
from impasto.engine.pipeline.record_replay import Recording, tap
from impasto.engine.processor import RequestProcessor
from impasto.engine.warmup import warm_up, warmup_call
from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.external.checkpoint import ExternalCheckpoint, open_checkpoint
from impasto.external.model import LoadedExternal
from impasto.models.devices import choose_device, memory_mb, out_of_memory, release_memory
from impasto.models.embeddings import Embeddings
from impasto.models.memory.offload import Sleep
from impasto.models.model import Model, check_options
from impasto.models.partial_load import Part
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.options import ModelOptions
from impasto.request import DEFAULT_FIELDS, MAX_PREVIEWS, MAX_PRIORITY, Request
from impasto.result import Result
from impasto.runtime.process import peer_launchers
from impasto.utils.schema import Int, Schema

_log = logging.getLogger(__name__)


def open_model(options: Mapping[str, Any], for_another_gpu: bool = False) -> RequestProcessor:
    """Check load options and defaults for requests, and read the model's configuration. No weights are loaded."""
    defaults = {key: value for key, value in options.items() if key in DEFAULT_FIELDS}
    load = {key: value for key, value in options.items() if key not in defaults}
    if misplaced := Request.pick(load):
        raise RequestError("belongs to a request; give it to generate", next(iter(misplaced)))
    if "worker_python" in load:
        raise RequestError("an Engine runs in the process that makes it; start that with this Python", "worker_python")
    if defaults.get("cache_dit_config") is not None:
        defaults["cache_dit_config"] = read_cache_file(defaults["cache_dit_config"])
        load = load_options_in(defaults["cache_dit_config"]) | {k: v for k, v in load.items() if v is not None}
    parsed = ModelOptions.parse(load)
    if parsed.gpu_ids and peer_launchers() is None:
        parsed = parsed.model_copy(update={"device": f"cuda:{parsed.gpu_ids[0]}"})
    checkpoint = open_checkpoint(parsed)
    checkpoint.is_for_another_gpu = for_another_gpu
    check_options(checkpoint)
    return RequestProcessor(checkpoint, defaults)


class Engine:
    """A loaded model and the loop that runs it. Any number of threads may share one."""

    def __init__(
        self, processor: RequestProcessor, part: Part | None = None, components: Mapping[str, Any] | None = None
    ) -> None:
        """An engine with one `part` of the weights runs requests from tapes, and cannot warm up alone.

        `components` are modules that are in memory already, and take the place of the checkpoint's.
        """
        self.processor = processor
        warmup = None if part else warmup_call(processor)
        if not components and (line := processor.choose_offload(part=part)):
            _log.warning("%s", line)
        options = processor.checkpoint.options
        self._device = choose_device(options.device)
        # A call of seconds fills the device already, unless it spends them waiting for its weights.
        self._longest_batch = 30 if options.dit_layerwise_offload else 2
        loras, checkpoint = processor.loras.close(), processor.checkpoint
        split = processor.split if part in (None, "denoise") else ParallelDims()
        self._crew = crew = driver.spawn_workers(checkpoint, split, loras, components) if split.ranks > 1 else None
        self._loop = EngineCore(options.batching_max_size, self._longest_batch, self._device)
        self._stop = weakref.finalize(self, _stop, self._loop, crew)
        self._model: Model | None = None
        self._sleep: Sleep | None = None
        self._awake = True
        self._state, self._switching = threading.Lock(), threading.Lock()
        try:
            if crew:
                crew.on_break.append(self._loop.fail)
                self._model, self._loop.batcher = self._on_device(lambda: driver.load(crew, checkpoint, loras, part))
            else:
                kind = LoadedExternal if isinstance(checkpoint, ExternalCheckpoint) else Model
                self._model = self._on_device(lambda: kind(checkpoint, loras, part, components or {}))
            if part:
                tap(self._model, part)
            if warmup:
                warm_up(self._model, self._longest_batch, functools.partial(self._rehearse, warmup))
        except BaseException:
            self._stop.detach()
            _stop(self._loop, crew, wait=False)
            raise

    @classmethod
    def from_pretrained(cls, model_path: str | os.PathLike[str], **options: Any) -> Self:
        """Load a hub id, a folder or "demo". `options` are the load flags, and defaults for requests."""
        return cls(open_model({"model_path": model_path, **options}))

    def generate(self, prompt: Any = None, **options: Any) -> Result:
        """Run a request to its end. `options` are the sampling and cache flags, with underscores."""
        job = self.submit(prompt, **options)
        try:
            return job.result()
        finally:
            job.cancel()  # on Ctrl-C

    def submit(
        self,
        prompt: Any = None,
        *,
        priority: int = 0,
        previews: int = 0,
        listener: Listener | None = None,
        **options: Any,
    ) -> Job[Result]:
        """Check a request and queue it. A bad one raises here.

        `listener` is given each change of progress, and `previews` images of each output, on the device's thread.
        """
        return self.submit_call(self.processor.admit({"prompt": prompt, **options}), priority, previews, listener)

    def submit_call(
        self,
        call: ResolvedRequest,
        priority: int = 0,
        previews: int = 0,
        listener: Listener | None = None,
        tapes: Sequence[Recording] = (),
    ) -> Job[Result]:
        _Handling.parse({"priority": priority, "previews": previews})
        if not (listener is None or callable(listener)):
            raise RequestError(f"should be a function, not {type(listener).__name__}", "listener")
        if previews and listener is None:
            raise RequestError("would reach nobody; give a listener", "previews")
        if previews and (call.signature.kind == "sound" or call.arguments.get("output_type") == "latent"):
            raise RequestError("this request makes no image to preview; drop it", "previews")
        with self._state:
            model = self._awake_model()
            job: Job[Result] = Job(lambda job: Generation(call, previews, model, job, tapes).parts(), self, listener)
            self._loop.add(job, priority, _kind(call.request))
        if tapes and (speed := model.speed):  # a part's first job is the warm-up
            job.add_done_callback(lambda job: speed.settle())
        return job

    def submit_work(self, work: Callable[[Model, Job[T]], Work[T]]) -> Job[T]:
        """Queue any work that yields denoiser calls."""
        with self._state:
            job = Job(functools.partial(work, self._awake_model()), owner=self)
            self._loop.add(job)
        return job

    def sleep(self) -> None:
        """Finish the jobs that were submitted, then move the weights to host memory and free the device."""
        refuse_to_block()
        with self._switching:
            if self._sleep is not None:
                return
            with self._state:
                model, self._awake = self._awake_model(), False
            try:
                self._loop.drain()
                self._sleep = self._on_device(functools.partial(self._fall_asleep, model))
            finally:
                self._awake = self._sleep is None

    def wake_up(self) -> None:
        refuse_to_block()
        with self._switching:
            if self._sleep is None:
                return
            try:
                self._on_device(functools.partial(self._wake, self._sleep))
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                raise ModelError(f"the weights no longer fit on {self._device}; free it, and wake up again") from None
            self._sleep, self._awake = None, True

    def stats(self) -> dict[str, Any]:
        """Counts since loading, and the state now."""
        cache = self._model.embeddings if self._model else Embeddings(0)
        speed = self._model.speed if self._model else None
        return {
            "active": self._loop.turns.active,
            "queued": self._loop.turns.waiting,
            "batch_sizes": dict(self._loop.batcher.sizes),
            "batch_obstacles": list(self._loop.batcher.obstacles),
            "pauses": self._loop.batcher.pauses,
            "embedding_cache": {"hits": cache.hits, "misses": cache.misses, "bytes": cache.bytes},
            "memory": memory_mb(self._device),
            "speed": [race.report() for race in speed.races] if speed else [],
        }

    def close(self) -> None:
        """Cancel what is unfinished, and free the device."""
        self._stop()
        self._model = self._sleep = None
        if self._crew:
            self._loop.batcher = BatchBuilder(1, 0, self._device)  # the dealer holds the weights
        if self._device.type != "cpu":
            release_memory(self._device)

    def on_lost_rank(self, callback: Callable[[ImpastoError], None]) -> None:
        """Have it called, on another thread, before the jobs fail. The engine then takes no more."""
        if self._crew:
            self._crew.listen_first(callback)

    def _fall_asleep(self, model: Model) -> Sleep:
        if self._crew:
            driver.rest(self._crew, asleep=True)
        return model.sleep()

    def _wake(self, sleep: Sleep) -> None:
        if self._crew:
            driver.rest(self._crew, asleep=False)
        sleep.wake()

    def _rehearse(self, call: ResolvedRequest, batch: int, outputs: int | None) -> None:
        if batch <= (1 if self._crew else self.processor.checkpoint.options.batching_max_size):
            self._loop.batcher.rehearsing = batch
            request = call.request.but(num_outputs_per_prompt=outputs) if outputs else call.request
            self.submit_call(replace(call, request=request)).result()
            self._loop.batcher.rehearsing = 0

    def _awake_model(self) -> Model:
        if self._model is None:
            raise ImpastoError("the engine is closed; make a new one")
        if not self._awake:
            raise ImpastoError("the engine is asleep; call wake_up first")
        return self._model

    def _on_device(self, function: Callable[[], T]) -> T:
        """A second thread that computes would start a rival OpenMP pool."""

        def work(job: Job[T]) -> Work[T]:
            yield from ()
            return function()

        job = Job(work)
        self._loop.add(job)
        return job.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Handling(Schema):
    priority: Int = Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    previews: Int = Field(ge=0, le=MAX_PREVIEWS)


def _stop(loop: EngineCore, crew: WorkerGroup | None, wait: bool = True) -> None:
    try:
        loop.close(wait)
    finally:
        if crew:
            crew.close()


def _kind(request: Request) -> Hashable:
    """The size, and the rest of the cost to within a factor of four."""
    speedup = request.cache_plan.steps / len(request.cache_plan.computed) if request.cache_plan else request.speedup
    steps = len(request.prompts) * (request.num_outputs_per_prompt or 1) * (request.num_inference_steps or 1)
    size = request.height, request.width, request.num_frames, request.audio_length
    return size, int(steps / (speedup or 1)).bit_length() // 2
