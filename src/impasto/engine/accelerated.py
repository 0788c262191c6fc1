"""`accelerate`, which returns a callable that stands in for a diffusers pipeline and runs it on an engine."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from impasto.engine.engine import Engine
from impasto.engine.generation import accelerators_for
from impasto.engine.job import forbid_engine_thread, is_engine_thread
from impasto.engine.job_state import JobState, Work
from impasto.engine.open_model import open_model
from impasto.engine.pipeline.direct_run import DirectCall, DirectRun, Outcome, running
from impasto.engine.processor import RequestProcessor
from impasto.engine.warmup import end_warm_up
from impasto.errors import RequestError, warn_caller
from impasto.models.devices import choose_device
from impasto.models.model import Model
from impasto.models.sampling.direct import describe_call
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import ACCELERATOR_FIELDS, FIELDS, LORA_FIELDS
from impasto.utils.tensors import Args, Kwargs

# What to do in place of these options. Calls of the pipeline as it is could not use or scale the attachments.
_REMEDIES = {
    **dict.fromkeys(("scheduler", "scheduler_config", "flow_shift"), "set the pipeline's scheduler"),
    "controlnet_path": "give the ControlNet to the from_pipe of the pipeline's ControlNet class",
    "ip_adapter_path": "call the pipeline's load_ip_adapter",
}


def accelerate(pipeline: Any, /, **options: object) -> "AcceleratedPipeline":
    """Return a stand-in for a diffusers pipeline, which is called exactly as the pipeline is.

    `options` are the accelerator, LoRA and load flags, with underscores. With none, the output is the pipeline's own.
    """
    for name in options:
        is_of_call = name in FIELDS and name not in (*ACCELERATOR_FIELDS, *LORA_FIELDS, "use_tiny_decoder")
        if is_of_call or (name in _REMEDIES and options[name] is not None):
            remedy = _REMEDIES.get(name, "give each call the pipeline's own argument")
            raise RequestError(f"is not an option of accelerate; {remedy}", name)
    if isinstance(pipeline, AcceleratedPipeline):
        pipeline, options = pipeline.original, _merged(pipeline._impasto.options, options)
    engine = Engine(open_model(options, pipeline=pipeline), warms_up=False)
    return _class_for(pipeline.__class__)(_State(pipeline, options, engine))


class _CallAttribute(NamedTuple):
    """An attribute that a call has set. It holds until the user sets the pipeline's own."""

    value: object
    shadowed: object


@dataclass
class _State:
    pipeline: Any
    options: Kwargs
    engine: Engine
    call_attributes: dict[str, _CallAttribute] = field(default_factory=dict)
    last_call: threading.local = field(default_factory=threading.local)
    in_method: threading.RLock = field(default_factory=threading.RLock)  # so that no call sees half of a change

    @property
    def attributes(self) -> Kwargs:
        """What calls of the pipeline itself would have left on it, such as `_num_timesteps`."""
        own, of_calls = vars(self.pipeline), self.call_attributes.copy()
        return {name: each.value for name, each in of_calls.items() if own.get(name) is each.shadowed}


class AcceleratedPipeline:
    """A pipeline whose calls run on an engine. Any number of threads may call it, and their calls share batches.

    All attributes that this class does not define are the pipeline's.
    """

    __slots__ = ("__weakref__", "_impasto")
    _impasto: _State

    def __init__(self, state: _State) -> None:
        object.__setattr__(self, "_impasto", state)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._impasto, args, kwargs)

    @property
    def original(self) -> Any:
        """The pipeline that was given to `accelerate`."""
        return self._impasto.pipeline

    @property
    def engine(self) -> Engine:
        return self._impasto.engine

    @property
    def last_metrics(self) -> dict[str, Any] | None:
        """The counts and times of the last call that this thread has finished, as in `Result.metrics`."""
        return getattr(self._impasto.last_call, "metrics", None)

    def close(self) -> None:
        """Cancel the calls that are running, and free all that the engine holds. The pipeline stays usable."""
        self.engine.close()
        self._impasto.call_attributes.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        source, left = self._target(), self._impasto.attributes
        if source is self.original and (name in left or isinstance(getattr(type(source), name, None), property)):
            source = copy.copy(source)
            vars(source).update(left)
        value = getattr(source, name)
        if not inspect.ismethod(value):
            return value

        @functools.wraps(value)
        def method(*args: object, **kwargs: object) -> object:
            with nullcontext() if is_engine_thread() else self._impasto.in_method:
                result = value(*args, **kwargs)
            return self if result is source else result  # so that `fast = fast.to(...)` stays fast

        return method

    def __setattr__(self, name: str, value: object) -> None:
        self._impasto.call_attributes.pop(name, None)
        setattr(self._target(), name, value)

    def __delattr__(self, name: str) -> None:
        self._impasto.call_attributes.pop(name, None)
        delattr(self._target(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The pipeline's class, for `isinstance` and for diffusers' `from_pipe`."""
        return type(self.original)

    def __dir__(self) -> list[str]:
        return [*{*dir(self.original), *dir(type(self))}]

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., object], Args]:
        return functools.partial(accelerate, **self._impasto.options), (self.original,)

    def __repr__(self) -> str:
        return f"<accelerated {self.original!r}>"

    def _target(self) -> Any:
        """Return the pipeline, or inside a callback the proxy that has the running call's attributes."""
        pipeline, proxy = running.get()
        return proxy if pipeline is self.original else self.original


@functools.cache
def _class_for(pipeline_class: Any) -> type[AcceleratedPipeline]:
    """Return a subclass whose `__call__` has the signature and the docstring of the pipeline's."""

    @functools.wraps(pipeline_class.__call__)
    def call(self: AcceleratedPipeline, /, *args: object, **kwargs: object) -> object:
        return _call(self._impasto, args, kwargs)

    return type(pipeline_class.__name__, (AcceleratedPipeline,), {"__call__": call, "__slots__": ()})


def _merged(earlier: Kwargs, options: Kwargs) -> Kwargs:
    """Add to earlier options. As in a request, accelerator options replace all earlier ones, and so do LoRAs."""
    replaced = ACCELERATOR_FIELDS if options.keys() & ACCELERATOR_FIELDS else ()
    replaced += LORA_FIELDS if "lora_path" in options else ()
    return {name: value for name, value in earlier.items() if name not in replaced} | options


def _call(state: _State, args: Args, kwargs: Kwargs) -> object:
    forbid_engine_thread()
    engine, pipeline = state.engine, state.pipeline
    if vars(pipeline).get("_interrupt"):
        pipeline._interrupt = False  # as each call of the pipeline does
    with state.in_method:
        engine.follow_pipeline()
    processor = engine.processor
    call = DirectCall(pipeline, args, kwargs, state.attributes, choose_device(processor.checkpoint.options.device))
    described = describe_call(call.arguments, processor.checkpoint)
    resolved = processor.admit_direct(described)
    for name, value in resolved.arguments.items():
        if value is not described.arguments.get(name):  # a lower step count
            call.change(name, value)
    job = engine.submit_work(functools.partial(_work, processor, resolved, call), resolved.request)
    try:
        outcome = job.result()
    finally:
        if job.cancel():  # on Ctrl-C
            with call.in_use:
                pass
    if outcome.error:
        try:
            raise outcome.error
        finally:
            outcome.error = None  # a cycle through this frame would keep the engine until a garbage collection
    state.call_attributes |= {
        name: _CallAttribute(value, vars(pipeline).get(name)) for name, value in outcome.attributes.items()
    }
    state.last_call.metrics = outcome.metrics
    for message in outcome.warnings:
        warn_caller(message)
    return outcome.output


def _work(
    processor: RequestProcessor, resolved: ResolvedRequest, call: DirectCall, model: Model, job: JobState[Outcome]
) -> Work[Outcome]:
    accelerators = accelerators_for(model, processor.accelerators, resolved.request, resolved.runs_fewer_steps)
    outcome = yield from DirectRun(model, resolved, accelerators, call).work()
    if model.compiler and model.compiler.is_warming_up and not outcome.error:  # the first call is the warm-up
        outcome.warnings += end_warm_up(model)
    return outcome
