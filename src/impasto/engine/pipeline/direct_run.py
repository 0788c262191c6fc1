"""A direct run: a user's own call of a pipeline, with its arguments, output and errors untouched."""

import contextvars
import functools
import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map

from impasto.accelerators.base import Accelerator
from impasto.engine.job_state import Work, clear_frames
from impasto.engine.metrics import totals
from impasto.engine.pipeline.base_run import BaseRun
from impasto.engine.pipeline.decoding import RunDecoder
from impasto.engine.pipeline.proxy import ProxyFactory
from impasto.engine.pipeline.proxy_class import proxy_class
from impasto.engine.pipeline.torch_state import TorchState
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.transforms.vae_hooks import decode_hook
from impasto.models.two_stage import in_two_stages
from impasto.utils.tensors import Args, Kwargs

_DATA = torch.Tensor | np.ndarray | np.generic | Image.Image | int | float | str | None

# Inside a direct run: the user's pipeline, and the proxy that runs in its place.
running: contextvars.ContextVar[tuple[object, object]] = contextvars.ContextVar("running", default=(None, None))


class DirectCall:
    """A call of a pipeline, with the state of the thread that makes it."""

    def __init__(self, pipeline: Any, args: Args, kwargs: Kwargs, attributes: Kwargs, device: torch.device) -> None:
        """`attributes` are those that earlier calls would have left on the pipeline."""
        self.pipeline, self.args, self.kwargs, self.attributes = pipeline, args, kwargs, attributes
        self._positional = _positional_names(pipeline.__class__)[: len(args)]
        self.context = contextvars.copy_context()
        self.threads = torch.get_num_threads()
        self.inference, self.grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self.autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        self.in_use = threading.Lock()  # held while the run may use the arguments
        # The caller may have queued the work that makes the arguments on a stream of its own.
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @property
    def arguments(self) -> Kwargs:
        """All arguments, by name."""
        return dict(zip(self._positional, self.args, strict=False)) | self.kwargs

    def change(self, name: str, value: object) -> None:
        if name in self._positional:
            index = self._positional.index(name)
            self.args = *self.args[:index], value, *self.args[index + 1 :]
        else:
            self.kwargs = self.kwargs | {name: value}


@dataclass
class Outcome:
    """How a direct call ended."""

    output: object = None
    error: Exception | None = None  # passed as a value, since a generator would turn StopIteration into another
    attributes: Kwargs = field(default_factory=dict)  # the data that the call has set on the pipeline
    metrics: Kwargs = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class DirectRun(BaseRun):
    """Runs a DirectCall. It has no seed, so it draws from the caller's generators or from the global ones."""

    def __init__(
        self, model: Model, resolved: ResolvedRequest, accelerators: Sequence[Accelerator], call: DirectCall
    ) -> None:
        state = TorchState(model, resolved.request)
        state.modes = state.modes._replace(inference=call.inference, grad=call.grad, autocast=call.autocast)
        super().__init__(model, resolved.request, state, accelerators)
        self._resolved, self._call = resolved, call
        self._decoder = RunDecoder(model, is_tiny=True, one_frame=False) if resolved.request.use_tiny_decoder else None

    def work(self) -> Work[Outcome]:
        with self._call.in_use:
            if self._call.stream is not None:
                torch.cuda.current_stream(self._model.device).wait_stream(self._call.stream)
            # The number is kept for each thread, and changes how sums are rounded.
            if torch.get_num_threads() != self._call.threads:
                torch.set_num_threads(self._call.threads)
            try:
                outcome: Outcome = yield from self._drive(self._wait_for_output)
            finally:
                if self._call.autocast[0]:
                    torch.clear_autocast_cache()  # as leaving `torch.autocast` does
        return outcome

    def _warnings(self) -> list[str]:
        found = self._resolved.warnings + super()._warnings()
        if self._decoder and not self._decoder.was_called:
            found.append(f"use_tiny_decoder: {self._resolved.signature.name} did not decode with its VAE")
        return found

    def _run_pipeline(self) -> Outcome:
        try:
            return self._call.context.run(self._call_pipeline)
        except Exception as error:
            clear_frames(error)
            return Outcome(error=error)

    def _call_pipeline(self) -> Outcome:
        call, resolved = self._call, self._resolved
        self.metrics.begin_run()
        decode_hook.set(self._decoder)
        with self._proxy() as proxy:
            before = _data_attributes(proxy)
            # The user's class, as the engine's own gives a modular pipeline another interface.
            if self._model.upsampler is None:
                output = type(call.pipeline).__call__(proxy, *call.args, **call.kwargs)
            else:
                defaults, begin_second = resolved.signature.defaults, self._torch_state.begin_second_stage
                output = in_two_stages(proxy, self._model.upsampler, resolved.arguments, defaults, begin_second)
            after = _data_attributes(proxy)
            changed = {name: vars(proxy)[name] for name in after if not _is_same(after[name], before.get(name))}
        self.metrics.end_run()
        return Outcome(output, None, changed, totals([self.metrics], ranks=1), self._warnings())

    @contextmanager
    def _proxy(self) -> Iterator[Any]:
        call, factory = self._call, ProxyFactory(self._model, self.steps, None)
        with factory.diffusers_proxy(self._model.pipeline, self._resolved.scheduler, self._call_encoder) as proxy:
            proxy.__class__ = _interruptible(proxy.__class__)
            vars(proxy).update(tree_map(lambda leaf: leaf, call.attributes))  # with its own lists and dicts
            _show_progress_as(call.pipeline, proxy)
            if self._resolved.pipeline_config:
                proxy.register_to_config(**self._resolved.pipeline_config)
            running.set((call.pipeline, proxy))
            try:
                yield proxy
            finally:
                running.set((None, None))


@functools.cache
def _positional_names(pipeline_class: Any) -> list[str]:
    _, *parameters = inspect.signature(pipeline_class.__call__).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


@functools.cache
def _interruptible(base: type) -> type:
    """Return a class that also stops when `_interrupt` is set on the user's pipeline, as a stop button does."""

    def read(self: object) -> object:
        return vars(self).get("_interrupt") or getattr(running.get()[0], "_interrupt", False)

    def write(self: object, value: object) -> None:
        vars(self)["_interrupt"] = value

    return proxy_class(base, {"_interrupt": property(read, write)})


def _show_progress_as(pipeline: object, proxy: object) -> None:
    """Give a proxy, and those inside a combined one, the progress bar of the user's pipeline."""
    vars(proxy)["_progress_bar_config"] = vars(pipeline).get("_progress_bar_config", {})
    if isinstance(pipeline, diffusers.ModularPipeline):  # whose blocks each have one
        vars(proxy)["_blocks"] = pipeline._blocks
    for name, part in list(vars(pipeline).items()):
        if isinstance(part, diffusers.DiffusionPipeline) and name in vars(proxy):
            _show_progress_as(part, vars(proxy)[name])


def _data_attributes(proxy: object) -> dict[str, list[object]]:
    """Return the leaves of each attribute that is only data. Any other may refer to the run, and ends with it."""
    leaves = {name: tree_leaves(value) for name, value in vars(proxy).items() if name != "_interrupt"}
    return {name: each for name, each in leaves.items() if all(isinstance(leaf, _DATA) for leaf in each)}


def _is_same(leaves: list[object], others: list[object] | None) -> bool:
    return others is not None and list(map(id, leaves)) == list(map(id, others))
