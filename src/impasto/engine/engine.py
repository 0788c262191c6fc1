"""Engine, the Python interface to one loaded model."""

import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import Field

from impasto.accelerators.forecast.plan import Plan, PlanSet
from impasto.engine.batching.builder import BatchBuilder
from impasto.engine.core import EngineCore
from impasto.engine.costs import Costs
from impasto.engine.executor.base import Executor
from impasto.engine.executor.distributed import DistributedExecutor
from impasto.engine.executor.local import LocalExecutor
from impasto.engine.generation import Generation
from impasto.engine.job import Job, Listener, T, forbid_engine_thread
from impasto.engine.job_state import JobState, Work
from impasto.engine.memory_budget import MemoryBudget
from impasto.engine.monitor import Monitor
from impasto.engine.open_model import open_model
from impasto.engine.padding_trial import decide_padding
from impasto.engine.pipeline.record_replay import Recording, hook_components
from impasto.engine.processor import RequestProcessor
from impasto.engine.resume.job_log import JobLog
from impasto.engine.scheduler import RequestScheduler
from impasto.engine.warmup import Warmup, warm_up
from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.external.checkpoint import ExternalCheckpoint
from impasto.external.model import LoadedExternal
from impasto.models.cost.estimator import Estimator
from impasto.models.devices import choose_device, memory_mb, out_of_memory, release_memory
from impasto.models.embeddings import EmbeddingCache
from impasto.models.in_memory.checkpoint import PipelineCheckpoint
from impasto.models.in_memory.model import PipelineModel
from impasto.models.loading import DiffusersModel, check_options
from impasto.models.model import Model
from impasto.models.partial_load import Part
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.options import ModelOptions
from impasto.request import MAX_PREVIEWS, MAX_PRIORITY, Request
from impasto.result import Result
from impasto.utils.schema import Int, Schema

_log = logging.getLogger(__name__)
_LOAD_DELAYS = 0, 0.1, 0.3, 1, 3  # the seconds before each attempt to copy a pipeline that has changed
_MODEL_CLASSES: dict[type, type[Model]] = {ExternalCheckpoint: LoadedExternal, PipelineCheckpoint: PipelineModel}


class Engine:
    """A loaded model, and the thread that runs its requests. Any number of threads may share one engine."""

    def __init__(
        self,
        processor: RequestProcessor,
        part: Part | None = None,
        components: Mapping[str, torch.nn.Module] | None = None,
        warms_up: bool = True,
        estimates_costs: bool = False,
    ) -> None:
        """With a `part`, the engine holds only those weights, needs a recording for each run, and has no warm-up.

        `components` are modules that are in memory already, and take the place of the checkpoint's. Without
        `warms_up`, only a `warmup_request` is run, and the caller ends the compiler's warm-up. With
        `estimates_costs`, jobs wait until there is memory for them, and a result counts until it is let go of.
        """
        self.processor = processor
        self.needed_inputs: list[str] = []  # those that the warm-up found the pipeline to require
        self.costs: Costs | None = None
        self._warms_up = warms_up
        warmup = None if part else self._warmup_for(processor)
        if not components and (line := processor.choose_offload(part=part)):
            _log.warning("%s", line)
        options = processor.checkpoint.options
        self._device = choose_device(options.device)
        self._executor = _create_executor(processor, part, components or {})
        budget = MemoryBudget(self._device)
        self._core = EngineCore(RequestScheduler(options.batching_max_size, fits=budget.fits), self._executor)
        self._close_core = weakref.finalize(self, self._core.close)
        self._takes_jobs, self._is_asleep = True, False
        self._submitting, self._switching = threading.Lock(), threading.Lock()
        try:
            self._executor.on_failure(self._core.fail_all)
            model = self._on_engine_thread(self._executor.load)
            if part:
                hook_components(model, part)
            if estimates_costs:
                self.costs = Costs(self._on_engine_thread(functools.partial(Estimator, model)), budget)
            self._warm_up(model, processor, warmup)
            if estimates_costs:
                self._on_engine_thread(budget.measure)
        except BaseException:
            self._close_core.detach()
            self._core.close(wait=False)
            raise

    @classmethod
    def from_pretrained(cls, model_path: str | os.PathLike[str], **options: object) -> Self:
        """Load a hub id, a folder or "demo". `options` are the load flags, and defaults for requests."""
        return cls(open_model({"model_path": model_path, **options}))

    @classmethod
    def from_pipeline(cls, pipeline: object, **options: object) -> Self:
        """Run a diffusers pipeline that is loaded already, with all that is attached to it. It is never changed.

        `options` are those of `from_pretrained`, except for the ones that choose files or ranks.
        """
        if pipeline is None:
            raise ModelError("None is not a diffusers pipeline; give one")
        from impasto.engine.accelerated import AcceleratedPipeline  # it is built on this class

        if isinstance(pipeline, AcceleratedPipeline):
            raise ModelError("this is a stand-in from accelerate; use its engine, or give its original")
        return cls(open_model(options, pipeline=pipeline))

    def follow_pipeline(self) -> None:
        """Take over what has changed in the pipeline that was given to `from_pipeline`. `submit` and `tune` do this.

        If its modules have changed, this waits for the running jobs, and applies the load options again.
        """
        checkpoint = self.processor.checkpoint
        if not (isinstance(checkpoint, PipelineCheckpoint) and self._takes_jobs and self._close_core.alive):
            return
        if checkpoint.has_changed() or checkpoint.modules.have_changed():
            forbid_engine_thread()
            with self._switching:
                self._follow_changes()
        if isinstance(model := self._model, PipelineModel) and model.adapter_settings.has_changed():
            with self._submitting:
                if self._core.is_idle:  # or else they may be a running job's
                    self._core.add(JobState(functools.partial(_call, model.adapter_settings.restore)))

    def generate(self, prompt: Any = None, **options: Any) -> Result:
        """Run a request to its end. `options` are the sampling and accelerator flags, with underscores."""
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
        **options: object,
    ) -> Job[Result]:
        """Validate a request and queue it. A bad one raises here.

        `listener` is given each change of progress, and `previews` images of each output, on the engine thread.
        """
        self.follow_pipeline()
        return self.submit_call(self.processor.admit({"prompt": prompt, **options}), priority, previews, listener)

    def submit_call(
        self,
        resolved: ResolvedRequest,
        priority: int = 0,
        previews: int = 0,
        listener: Listener | None = None,
        recordings: Sequence[Recording] = (),
        log: JobLog | None = None,
    ) -> Job[Result]:
        """Queue a request that the processor has resolved already. With a `log`, the job keeps checkpoints."""
        _SubmitOptions.parse({"priority": priority, "previews": previews})
        if not (listener is None or callable(listener)):
            raise RequestError(f"should be a function, not {type(listener).__name__}", "listener")
        if previews and listener is None:
            raise RequestError("would reach nobody; give a listener", "previews")
        if previews and (resolved.signature.kind == "sound" or resolved.arguments.get("output_type") == "latent"):
            raise RequestError("this request makes no image to preview; drop it", "previews")
        with self._submitting:
            model = self._awake_model()
            generation = Generation(model, self.processor.accelerators, resolved, previews, recordings, log)
            work = self.costs.accounted(generation.work, resolved) if self.costs else generation.work
            job = self._core.add(JobState(work, self, listener), priority, _cost_class(resolved.request))
        if recordings and (compiler := model.compiler):  # for a part of a model, the first job is the warm-up
            job.add_done_callback(lambda job: compiler.end_warm_up())
        return job

    def submit_work(self, work: Callable[[Model, JobState[T]], Work[T]], request: Request | None = None) -> Job[T]:
        """Queue any generator that yields denoiser calls, as tuning does. `request` tells how long it may take."""
        with self._submitting:
            job: JobState[T] = JobState(functools.partial(work, self._awake_model()), self)
            return self._core.add(job, cost_class=None if request is None else _cost_class(request))

    def submit_between_steps(self, function: Callable[[Model], T]) -> Job[T]:
        """Call `function` on the engine thread, ahead of the queued jobs, even while the model sleeps."""
        assert self._model
        job: JobState[T] = JobState(functools.partial(_call, functools.partial(function, self._model)))
        return self._core.add(job, MAX_PRIORITY)

    def tune(self, prompt: Any = None, **options: Any) -> Plan | PlanSet:
        """Search for the best way to speed up requests like these, and return it as a value for `cache_plan`.

        `options` are the flags of `impasto tune`, with underscores. Files are written only if `output` or `report` is
        given.
        """
        from impasto.tune.tuner import tune_engine  # it is built on this class

        self.follow_pipeline()
        return tune_engine(self, {"prompt": prompt, **options})

    def sleep(self) -> None:
        """Finish the jobs that were submitted, then move the weights to host memory and free the device."""
        forbid_engine_thread()
        with self._switching:
            if self._is_asleep and self._model:
                return
            with self._submitting:
                self._awake_model()
                self._takes_jobs = False
            try:
                self._core.drain()
                self._on_engine_thread(self._executor.sleep)
                self._is_asleep = True
            finally:
                self._takes_jobs = not self._is_asleep

    def wake_up(self) -> None:
        """Move the weights back to the device, and take jobs again."""
        forbid_engine_thread()
        with self._switching:
            if not (self._is_asleep and self._model):
                return
            try:
                self._on_engine_thread(self._executor.wake_up)
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                raise ModelError(f"the weights no longer fit on {self._device}; free it, and wake up again") from None
            self._takes_jobs, self._is_asleep = True, False

    def release_memory(self) -> None:
        """Wait for the call that is on the device, and return the memory that ended jobs have left in the allocator."""
        forbid_engine_thread()
        self.submit_between_steps(lambda _: self._executor.release_memory()).result()

    def stats(self) -> dict[str, Any]:
        """Return counters since loading, and the current queue, cache and memory figures."""
        cache = self._model.embeddings if self._model else EmbeddingCache(0)
        speed = [result.report() for result in self._model.autotune_results] if self._model else []
        speed += [decision.report() for decision in self._model.decisions] if self._model else []
        return {
            "active": self._core.scheduler.num_running,
            "queued": self._core.scheduler.num_waiting,
            "batch_sizes": dict(self._executor.batch_sizes),
            "batch_obstacles": list(self._executor.batch_builder.obstacles),
            "pauses": self._executor.pauses,
            "embedding_cache": {"hits": cache.hits, "misses": cache.misses, "bytes": cache.bytes},
            "memory": memory_mb(self._device),
            "warmup_seconds": self._warmup_seconds,
            "compiling": self._model.compiler.pending if self._model and self._model.compiler else 0,
            "speed": speed,
        }

    def close(self) -> None:
        """Cancel what is unfinished, and free the device."""
        self._close_core()
        if isinstance(checkpoint := self.processor.checkpoint, PipelineCheckpoint):
            checkpoint.modules.release()
        if self._device.type != "cpu":
            release_memory(self._device)

    def on_lost_rank(self, callback: Callable[[ImpastoError], None]) -> None:
        """Call `callback` on another thread if a rank is lost, before the jobs fail. The engine then takes no more."""
        self._executor.on_failure(callback)

    def set_monitor(self, monitor: Monitor) -> None:
        """Tell `monitor` from now on which jobs the engine thread computes for."""
        self._core.monitor = monitor

    @property
    def _model(self) -> Model | None:
        return self._executor.model

    def _follow_changes(self) -> None:
        checkpoint, executor = self.processor.checkpoint, self._executor
        assert isinstance(checkpoint, PipelineCheckpoint) and isinstance(executor, LocalExecutor)
        # Only between steps is the answer sure, since a step alters the modules that are not copied while it runs.
        if checkpoint.modules.have_changed() and self._on_engine_thread(checkpoint.modules.have_changed):
            self._load_again(checkpoint, executor)
        elif checkpoint.has_changed() and isinstance(model := executor.model, PipelineModel):
            changed = checkpoint.read_again()
            processor = self.processor.for_checkpoint(changed)
            executor.model, self.processor = model.for_checkpoint(changed), processor

    def _load_again(self, outdated: PipelineCheckpoint, executor: LocalExecutor) -> None:
        """Load the pipeline's modules as they are now. If that fails, the next request tries again."""
        self._core.drain()
        outdated.modules.release()
        with self._submitting:
            model, processor = self._load_unchanging(outdated, executor)
        self._device = model.device
        self._warm_up(model, processor, self._warmup_for(processor))
        self.processor = processor

    def _load_unchanging(self, outdated: PipelineCheckpoint, executor: LocalExecutor) -> tuple[Model, RequestProcessor]:
        """Load until the modules have stayed as they are throughout, since a copy of half a change is of no use."""
        for seconds in _LOAD_DELAYS:
            time.sleep(seconds)
            checkpoint = outdated.open_again()
            check_options(checkpoint)
            processor = self.processor.for_checkpoint(checkpoint)
            load = functools.partial(PipelineModel, checkpoint, processor.loras.initial, None, {})
            model = self._on_engine_thread(functools.partial(executor.reload, load, _batch_builder(checkpoint.options)))
            if not self._on_engine_thread(checkpoint.modules.have_changed):
                return model, processor
            del model  # before the next one takes its memory
        raise ModelError(f"another thread keeps changing this {outdated.name}'s modules; let it finish, and try again")

    def _warmup_for(self, processor: RequestProcessor) -> Warmup | None:
        is_asked = processor.checkpoint.options.warmup_request is not None
        return Warmup(processor) if self._warms_up or is_asked else None

    def _warm_up(self, model: Model, processor: RequestProcessor, warmup: Warmup | None) -> None:
        started = time.perf_counter()
        if warmup:
            seconds, run = _max_batch_seconds(model.options), self._run_warmup
            if ran := warmup.run(lambda each: warm_up(model, processor, each, seconds, run, self._on_engine_thread)):
                self._on_engine_thread(functools.partial(decide_padding, model, ran))
                for decision in model.decisions:
                    _log.info("%s", decision)
            elif model.compiler:
                model.compiler.end_warm_up()
            self.needed_inputs = warmup.needs
        self._warmup_seconds = time.perf_counter() - started

    def _run_warmup(self, warmup: ResolvedRequest, batch_size: int, outputs: int | None) -> Result | None:
        if batch_size > (builder := self._executor.batch_builder).max_batch_size:
            return None
        request = warmup.request.but(num_outputs_per_prompt=outputs) if outputs else warmup.request
        with builder.forcing_size(batch_size):
            return self.submit_call(replace(warmup, request=request)).result()

    def _awake_model(self) -> Model:
        if (model := self._model) is None:
            raise ImpastoError("the engine is closed; make a new one")
        if not self._takes_jobs:
            raise ImpastoError("the engine is asleep; call wake_up first")
        return model

    def _on_engine_thread(self, function: Callable[[], T]) -> T:
        """Run `function` on the engine thread, as a second thread that computes would start its own OpenMP pool."""
        job: JobState[T] = JobState(functools.partial(_call, function))
        return self._core.add(job).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _SubmitOptions(Schema):
    priority: Int = Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    previews: Int = Field(ge=0, le=MAX_PREVIEWS)


def _call(function: Callable[[], T], job: JobState[T]) -> Work[T]:
    yield from ()
    return function()


def _create_executor(
    processor: RequestProcessor, part: Part | None, components: Mapping[str, torch.nn.Module]
) -> Executor:
    checkpoint, loras = processor.checkpoint, processor.loras.close()
    if processor.dims.ranks > 1 and part in (None, "denoise"):
        if components:
            raise ModelError("other ranks cannot load components that are in this process's memory; use one rank")
        return DistributedExecutor(checkpoint, processor.dims, loras, part)
    model_class = _MODEL_CLASSES.get(type(checkpoint), DiffusersModel)
    load = functools.partial(model_class, checkpoint, loras, part, components)
    return LocalExecutor(load, _batch_builder(checkpoint.options))


def _batch_builder(options: ModelOptions) -> BatchBuilder:
    return BatchBuilder(options.batching_max_size, _max_batch_seconds(options))


def _max_batch_seconds(options: ModelOptions) -> float:
    """A call that takes seconds fills the device already, unless it spends them waiting for its weights."""
    return 30 if options.dit_layerwise_offload else 2


def _cost_class(request: Request) -> Hashable:
    """Return the output size, and the number of computed steps to within a factor of four."""
    plan = request.cache_plan
    speedup = plan.steps / len(plan.computed) if plan else request.speedup
    each = (plan and plan.num_inference_steps) or request.num_inference_steps or 1
    steps = len(request.prompts) * (request.num_outputs_per_prompt or 1) * each
    size = request.height, request.width, request.num_frames, request.audio_length
    return size, int(steps / (speedup or 1)).bit_length() // 2
