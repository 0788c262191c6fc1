"""Loads LoRAs into a model, evicts them, and switches them on and off between requests.

LoRAs are kept apart from the base weights, so switching one off restores the model exactly. Only the speed mode merges
one, if it is the only one.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import diffusers
import safetensors
import torch

from impasto.errors import GenerationError, RequestError, one_line
from impasto.models.decision import Decision
from impasto.models.devices import out_of_memory
from impasto.models.lora.changes import LoraChanges
from impasto.models.lora.layers import Scales, attach, attached, detach
from impasto.models.lora.merge import MERGED, merge, own_weights
from impasto.models.lora.registry import Lora, read_header
from impasto.models.memory.offload import Offload

MAX_LOADED = 16  # as many as one request may name


@dataclass(frozen=True)
class _LoadedLora:
    name: str  # its key in `Scales`
    parameters: list[tuple[torch.nn.Module, str]]  # each module that it changes, and the name of the parameter
    left_out: list[str]  # components that the file has layers for, but `lora_target` excludes


@dataclass(frozen=True)
class _Merged:
    lora: Lora
    name: str  # the key in `Scales` of its merged changes, which is there only while the scale differs
    scale: float  # in the weights
    difference: torch.Tensor  # of the current scale from that one


class Adapters:
    """An LRU cache of the LoRAs attached to a model, with their current scales. Use it only on the device's thread."""

    def __init__(
        self,
        pipeline: diffusers.DiffusionPipeline,
        modules: Mapping[str, torch.nn.Module],
        offload: Offload,
        device: torch.device,
        held: Collection[str] | None = None,
    ) -> None:
        """`held` names the modules whose weights this process has. None means all of them."""
        self._pipeline = pipeline
        self._modules = modules
        self._held = set(modules if held is None else held)
        self._offload = offload
        self._device = device
        self._names = (f"lora_{number}" for number in itertools.count())
        self._loaded: dict[Lora, _LoadedLora] = {}  # the least recently used first
        self._scales: Scales = {}  # shared with every layer that a LoRA changes
        self._active: list[tuple[Lora, float]] | None = []  # None after a load or an eviction
        self._compiled_in: dict[Lora, torch.Tensor] = {}
        self._merges_into: Collection[str] | None = None  # the components, until the first use
        self._merged: _Merged | None = None
        self.decisions: list[Decision] = []

    def preload(self, loras: Sequence[Lora], compiles: bool) -> None:
        """Load LoRAs at startup. If the model compiles, they stay on (at scale 0 if unused), so one graph suffices."""
        self.load(loras)
        if compiles:
            with torch.inference_mode(False):
                self._compiled_in = {lora: torch.zeros((), device=self._device) for lora in loras}
            self._scales.update({self._loaded[lora].name: scale for lora, scale in self._compiled_in.items()})

    def merge_at_first_use(self, components: Collection[str]) -> None:
        """Merge a lone LoRA into these components, at the first run's scale. It must have been compiled in."""
        self._merges_into = components

    def load(self, loras: Collection[Lora]) -> None:
        """Load the LoRAs that are not in memory, evicting the least recently used."""
        for lora in loras:
            self._loaded[lora] = self._loaded.pop(lora) if lora in self._loaded else self._read(lora, keep=loras)

    def check(self, lora: Lora) -> None:
        """Refuse a LoRA as `load` would, but keep nothing of it. So this works on a sleeping model too."""
        if lora not in self._loaded:
            self._changes_of(lora)

    def unload(self, file: Path) -> None:
        """Free the LoRAs from a file, unless they are compiled in. A run that still uses one loads it again."""
        for lora in [lora for lora in self._loaded if lora.file == file and lora not in self._compiled_in]:
            self._offload.release()
            self._active = None
            self._evict(lora)

    def use(self, scales: Mapping[Lora, float]) -> None:
        """Switch on exactly these LoRAs at these scales. This costs nothing if they are on already."""
        if (wanted := list(scales.items())) != self._active:
            self.load(scales)
            if (components := self._merges_into) is not None:
                self._merges_into = None
                self.decisions = [Decision("LoRA", *self._merge(scales, components))]
            self._switch(scales)
            self._active = wanted

    def warnings(self, lora: Lora) -> list[str]:
        """Return the warnings for a request that uses this LoRA, which must be loaded."""
        if left_out := self._loaded[lora].left_out:
            return [f"lora_target: is {lora.component}, so the layers of {lora.file} for {', '.join(left_out)} are off"]
        return []

    def _switch(self, scales: Mapping[Lora, float]) -> None:
        for lora, scale in self._compiled_in.items():
            scale.fill_(scales.get(lora, 0.0))
        if merged := self._merged:
            self._scales.pop(merged.name, None)
            if difference := scales.get(merged.lora, 0.0) - merged.scale:
                self._scales[merged.name] = merged.difference.fill_(difference)
        if not self._compiled_in:
            self._scales.clear()
            self._scales.update({self._loaded[lora].name: scale for lora, scale in scales.items() if scale})

    def _merge(self, scales: Mapping[Lora, float], components: Collection[str]) -> tuple[str, str]:
        """Merge each change that can be. Return what was decided, and why."""
        lora, *others = self._compiled_in
        if others:
            return "not merged", f"{len(self._compiled_in)} were given when loading"
        if not (scale := scales.get(lora)):
            return "not merged", "the warm-up does not use it"
        self._offload.release()  # so that the host's weights change, and not a copy of them
        loaded, writable = self._loaded[lora], own_weights(self._modules, components)
        with torch.inference_mode(False):
            merged = _Merged(lora, f"{loaded.name} merged", scale, torch.zeros((), device=self._device))
        self._merged, outcomes = merged, Counter[str]()
        for module, parameter in loaded.parameters:
            change = attached(module, parameter, loaded.name)
            outcomes[outcome := merge(module, parameter, change, scale, writable)] += 1
            if outcome == MERGED:
                detach(module, parameter, loaded.name)
                attach(module, parameter, merged.name, change, self._scales)
        count, total = outcomes.pop(MERGED, 0), len(loaded.parameters)
        if not count:
            self._merged = None  # or a request with another scale would need another graph
        left = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.items())
        chosen = f"merged at scale {scale:g} into {count} of {total} layers" if count else "not merged"
        return chosen, f"layers left apart: {left}" if left else "every update survives rounding"

    def _read(self, lora: Lora, keep: Collection[Lora]) -> _LoadedLora:
        if self._compiled_in:
            raise RequestError(f"{lora.file} changed after it was compiled in; load again", "lora_path")
        self._offload.release()  # or the device would keep its copies of an evicted LoRA
        self._active = None
        evictable = [old for old in self._loaded if old not in keep]
        for old in evictable[: max(0, len(self._loaded) + 1 - MAX_LOADED)]:
            self._evict(old)
        changes, name = self._changes_of(lora), next(self._names)
        for module, parameter, change in changes:
            attach(module, parameter, name, change, self._scales)
        return _LoadedLora(name, [(module, parameter) for module, parameter, _ in changes], sorted(changes.left_out))

    def _evict(self, lora: Lora) -> None:
        loaded = self._loaded.pop(lora)
        for module, parameter in loaded.parameters:
            detach(module, parameter, loaded.name)

    def _changes_of(self, lora: Lora) -> LoraChanges:
        self._offload.release()  # move offloaded weights to the host, where the LoRA's must join them
        file = read_header(lora.file)
        try:
            with torch.inference_mode(False), torch.no_grad():  # the next run may be in another mode
                return LoraChanges(file, lora.component, self._pipeline, self._modules, self._held)
        except (ValueError, OSError, RuntimeError, safetensors.SafetensorError) as error:
            if out_of_memory(error):
                remedy = "give it when loading, so that VRAM is reserved for it, or load with --dit-layerwise-offload"
                raise GenerationError(f"{self._device} ran out of memory for {lora.file}; {remedy}") from error
            cause = f"{lora.file} does not fit this model ({one_line(error, 400)})"
            raise RequestError(f"{cause}; give a LoRA that was made for it", "lora_path") from error
