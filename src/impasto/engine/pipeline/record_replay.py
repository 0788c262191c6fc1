"""Record and replay, which splits one pipeline run over three processes: encode, denoise and decode.

Each process runs the pipeline from its start. The component calls that earlier processes made are replayed from their
recording, in order. The process then records its own calls, and stops at the first component that it does not hold.
"""

import contextvars
import functools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from impasto.engine.pipeline.denoiser_call import pause
from impasto.engine.pipeline.proxy import PipelineHooks
from impasto.engine.pipeline.scheduler_call import SchedulerCall, next_latent
from impasto.errors import GenerationError
from impasto.models.model import Model
from impasto.models.partial_load import Part, holds, part_of
from impasto.utils.tensors import Args, Kwargs

Serialized = list[Any]  # plain data and tensors, which can go to another process without pickle

# Only dicts and these objects are rebuilt. Others, such as a language model's KV cache, become None.
_DISTRIBUTION = "Distribution"
_RECORDED_METHODS = re.compile(r"forward|encode|decode|generate|get_\w+_(features|tokens)")
# Each greenlet, and so each run, has its own value.
current_recording: contextvars.ContextVar["Recording | None"] = contextvars.ContextVar("recording", default=None)


class Handover:
    """Passed to `pause` when a run reaches a component that the next process holds. The run ends there."""


@dataclass
class Recording:
    """The component outputs of one run so far, as one process replays and extends them."""

    part: Part
    device: torch.device
    entries: list[tuple[str, Serialized]] = field(default_factory=list)  # each call's component and output
    latents: list[torch.Tensor] = field(default_factory=list)  # the last result of each scheduler
    decoder_input: torch.Tensor | None = None  # what the denoising process would have passed to the decoder
    _replayed: int = 0
    _is_inside_call: bool = False

    def to_payload(self) -> dict[str, object]:
        """Return the fields for the next process. The decoder needs only the shapes of the denoiser's conditioning."""
        keeps_all = self.part == "encode"
        entries = [
            [name, data if keeps_all or part_of(name, None) is None else without_values(data)]
            for name, data in self.entries
        ]
        return {"entries": entries, "latents": self.latents, "decoder_input": self.decoder_input}

    def call(
        self, name: str, is_held: bool, method: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Replay a call of the component `name`, or make and record it, or hand over to the next process."""
        if self._is_inside_call:
            return method(*args, **kwargs)
        if self._replayed < len(self.entries):
            recorded, data = self.entries[self._replayed]
            self._replayed += 1
            if recorded != name:
                raise _unsplittable(f"calls {name} where it called {recorded} before")
            return deserialize(data, self.device)
        first = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
        if not is_held:
            self._hand_over(name, first)
        if self.part == "decode":
            self._check_decoder_input(first)
        self._is_inside_call = True
        try:
            output = method(*args, **kwargs)
        finally:
            self._is_inside_call = False
        if self.part != "decode":
            self.entries.append((name, serialize(output, values=self.part == "encode")))
            self._replayed += 1
        return output

    def _hand_over(self, name: str, first: torch.Tensor | None) -> None:
        if self.part == "decode":
            raise _unsplittable(f"needs {name} after denoising has begun")
        self.decoder_input = first if self.part == "denoise" else None
        pause(Handover())

    def _check_decoder_input(self, first: torch.Tensor | None) -> None:
        expected, self.decoder_input = self.decoder_input, None
        if expected is None or first is None or not expected.isfinite().all():
            return
        if expected.shape != first.shape or not torch.allclose(expected.to(first.device), first, rtol=2e-2, atol=1e-3):
            raise _unsplittable("decodes something other than its sampler's last result")


class RecordingHooks(PipelineHooks):
    """Wraps a run's hooks, to record or replay its denoiser calls too, and to keep each scheduler's last result."""

    def __init__(self, recording: Recording, inner: PipelineHooks) -> None:
        self._recording = recording
        self._inner = inner

    def denoise(self, denoiser: torch.nn.Module, attributes: Kwargs, args: Args, kwargs: Kwargs) -> object:
        if self._recording.part == "decode" and not self._recording.latents:
            raise _unsplittable("steps without a scheduler")
        is_held = self._recording.part == "denoise"
        return self._recording.call("the denoiser", is_held, self._inner.denoise, denoiser, attributes, args, kwargs)

    def control(self, name: str, net: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
        is_held = self._recording.part == "denoise"
        return self._recording.call(name, is_held, self._inner.control, name, net, args, kwargs)

    def step(self, call: SchedulerCall) -> object:
        recording, result = self._recording, self._inner.step(call)
        if recording.part == "denoise" and isinstance(latent := next_latent(result), torch.Tensor):
            # A copy, as pipelines write into their latents.
            recording.latents = [*(old for old in recording.latents if old.shape != latent.shape), latent.clone()]
        return result

    def schedule_changed(self) -> None:
        self._inner.schedule_changed()


def hook_components(model: Model, part: Part) -> None:
    """Route the calls of a model's components through the recording of the run that makes them."""
    for name, root in model.modules.items():
        is_held = holds(part, name, type(root))
        if is_held and root in model.denoisers:
            continue
        for module in root.modules():  # pipelines call a component's submodules too
            for method in filter(_RECORDED_METHODS.fullmatch, dir(type(module))):
                vars(module)[method] = _recorded(name, is_held, getattr(module, method))


def _recorded(name: str, is_held: bool, method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def wrapper(*args: object, **kwargs: object) -> object:
        recording = current_recording.get()
        return recording.call(name, is_held, method, *args, **kwargs) if recording else method(*args, **kwargs)

    return wrapper


def _unsplittable(reason: str) -> GenerationError:
    return GenerationError(f"this pipeline {reason}, so it cannot be split into stages; run it in one engine")


def serialize(value: object, values: bool = True) -> Serialized:
    """Return a tree of [kind, content, ...] lists. Without `values`, floating-point tensors keep only their shape."""
    if isinstance(value, torch.Tensor):
        if not values and value.is_floating_point():
            return _shape_only(value)
        return ["tensor", value.detach().to("cpu", copy=True), value.is_cpu]
    if type(value) is list or type(value) is tuple:
        return [type(value).__name__, [serialize(item, values) for item in value]]
    if isinstance(value, dict) or type(value).__name__.endswith(_DISTRIBUTION):
        members = value if isinstance(value, dict) else vars(value)
        data = {key: serialize(item, values) for key, item in members.items()}
        return ["object", data, type(value).__module__, type(value).__qualname__]
    return ["value", value if isinstance(value, str | int | float) else None]


def without_values(data: Serialized) -> Serialized:
    """Reduce the floating-point tensors in serialized data to their shapes."""
    kind, content, *rest = data
    if kind == "tensor" and content.is_floating_point():
        return [*_shape_only(content)[:-1], *rest]
    if kind in ("list", "tuple"):
        return [kind, list(map(without_values, content))]
    return [kind, {key: without_values(item) for key, item in content.items()}, *rest] if kind == "object" else data


def deserialize(data: Serialized, device: torch.device) -> object:
    kind, content, *rest = data
    if kind == "tensor":
        return content if rest[0] else content.to(device)
    if kind == "blank":
        return torch.zeros(content, dtype=getattr(torch, rest[0]), device="cpu" if rest[1] else device)
    if kind in ("list", "tuple"):
        items = [deserialize(item, device) for item in content]
        return items if kind == "list" else tuple(items)
    if kind == "value":
        return content
    members = {key: deserialize(item, device) for key, item in content.items()}
    found = getattr(sys.modules[rest[0]], rest[1])  # nothing is imported, and only these two kinds are made
    if issubclass(found, dict):
        return found(**members)
    assert found.__name__.endswith(_DISTRIBUTION)
    made = object.__new__(found)
    vars(made).update(members)
    return made


def _shape_only(tensor: torch.Tensor) -> Serialized:
    return ["blank", list(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.is_cpu]
