"""One run in three processes, with no knowledge of the pipeline.

Each process runs the pipeline from its start. The calls of components that earlier processes made are answered from
their tape, in order. The process then records its own, and stops at the first component that it does not hold.
"""

import contextvars
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from impasto.engine.pipeline.denoiser_call import wait_for
from impasto.engine.pipeline.proxy import Hooks
from impasto.engine.pipeline.scheduler_call import next_latent
from impasto.engine.pipeline.serialize import deserialize, hollowed, serialize
from impasto.errors import GenerationError
from impasto.models.model import Model
from impasto.models.partial_load import Part, holds, part_of

_METHODS = re.compile(r"forward|encode|decode|generate|get_\w+_(features|tokens)")
playing: contextvars.ContextVar["Recording | None"] = contextvars.ContextVar("tape", default=None)  # one to a greenlet


class Handover:
    """What a run waits for when the next process must go on. It is never answered."""


@dataclass
class Recording:
    part: Part
    device: torch.device
    entries: list[Any] = field(default_factory=list)  # a component's name, and its output as plain data
    latents: list[torch.Tensor] = field(default_factory=list)  # where each sampler ended
    handed: torch.Tensor | None = None  # what the denoiser's process would have decoded
    _played: int = 0
    _inside: bool = False

    def plain(self) -> dict[str, Any]:
        """For the next process. A decoder needs no more than the shape of what conditioned the denoiser."""
        keep = self.part == "encode"
        entries = [
            [name, data if keep or part_of(name, None) is None else hollowed(data)] for name, data in self.entries
        ]
        return {"entries": entries, "latents": self.latents, "handed": self.handed}

    def call(self, name: str, held: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return function(*args, **kwargs)
        if self._played < len(self.entries):
            recorded, data = self.entries[self._played]
            self._played += 1
            if recorded != name:
                raise _unsplittable(f"calls {name} where it called {recorded} before")
            return deserialize(data, self.device)
        first = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
        if not held:
            self._hand_over(name, first)
        if self.part == "decode":
            self._check(first)
        self._inside = True
        try:
            output = function(*args, **kwargs)
        finally:
            self._inside = False
        if self.part != "decode":
            self.entries.append([name, serialize(output, values=self.part == "encode")])
            self._played += 1
        return output

    def _hand_over(self, name: str, first: torch.Tensor | None) -> None:
        if self.part == "decode":
            raise _unsplittable(f"needs {name} after denoising has begun")
        self.handed = first if self.part == "denoise" else None
        wait_for(Handover())

    def _check(self, first: torch.Tensor | None) -> None:
        handed, self.handed = self.handed, None
        if handed is None or first is None or not handed.isfinite().all():
            return
        if handed.shape != first.shape or not torch.allclose(handed.to(first.device), first, rtol=2e-2, atol=1e-3):
            raise _unsplittable("decodes something other than its sampler's last result")


class RecordingHooks:
    """Puts the denoiser's calls on the tape too, and notes where the samplers end."""

    def __init__(self, tape: Recording, inner: Hooks) -> None:
        self._tape = tape
        self._inner = inner

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def denoise(self, denoiser: Any, attributes: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._tape.part == "decode" and not self._tape.latents:
            raise _unsplittable("steps without a scheduler")
        held = self._tape.part == "denoise"
        return self._tape.call("the denoiser", held, self._inner.denoise, denoiser, attributes, args, kwargs)

    def step(self, scheduler: Any, stock_step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._inner.step(scheduler, stock_step, args, kwargs)
        if self._tape.part == "denoise" and isinstance(latent := next_latent(result), torch.Tensor):
            # A copy, as pipelines write into their latents.
            self._tape.latents = [*(old for old in self._tape.latents if old.shape != latent.shape), latent.clone()]
        return result

    def schedule_changed(self) -> None:
        self._inner.schedule_changed()


def tap(model: Model, part: Part) -> None:
    """Route the calls of a model's components through the tape of the run that makes them."""
    for name, root in model.modules.items():
        held = holds(part, name, type(root))
        if held and root in model.denoisers:
            continue
        for module in root.modules():  # pipelines call the insides of components too
            for method in filter(_METHODS.fullmatch, dir(type(module))):
                vars(module)[method] = _taped(name, held, getattr(module, method))


def _taped(name: str, held: bool, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tape = playing.get()
        return tape.call(name, held, method, *args, **kwargs) if tape else method(*args, **kwargs)

    return wrapper


def _unsplittable(reason: str) -> GenerationError:
    return GenerationError(f"this pipeline {reason}, so it cannot be split into stages; run it in one engine")
