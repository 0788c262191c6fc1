"""LoRAs in the loaded model: which are in memory, and which are switched on.

They sit beside the base weights and are never merged into them, so switching one off leaves no trace.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import safetensors
import torch

from impasto.errors import GenerationError, RequestError, one_line
from impasto.models.devices import out_of_memory
from impasto.models.lora.changes import LoraChanges
from impasto.models.lora.layers import Scales, attach, detach
from impasto.models.lora.registry import Lora, read_header
from impasto.models.memory.offload import Offload

MAX_LOADED = 16  # as many as one request may name


@dataclass(frozen=True)
class _Loaded:
    name: str
    parameters: list[tuple[Any, str]]  # each module that it changes, and the name of the parameter
    left_out: list[str]


class Adapters:
    """The LoRAs that a model has loaded. It is for the device's thread only."""

    def __init__(
        self,
        pipeline: Any,
        modules: dict[str, Any],
        offload: Offload,
        device: torch.device,
        held: Collection[str] | None = None,
    ) -> None:
        """`held` names the modules whose weights this process has, if not all."""
        self._pipeline = pipeline
        self._modules = modules
        self._held = set(modules if held is None else held)
        self._offload = offload
        self._device = device
        self._names = (f"lora_{number}" for number in itertools.count())
        self._loaded: dict[Lora, _Loaded] = {}  # the least recently used first
        self._scales: Scales = {}  # which every changed layer reads
        self._active: list[tuple[Lora, float]] | None = []  # None after a LoRA has come or gone
        self._compiled_in: dict[Lora, torch.Tensor] = {}

    def preload(self, loras: Sequence[Lora], compiles: bool) -> None:
        """In a compiled model these stay switched on, at scale 0 when not wanted, so that one graph serves all."""
        self.load(loras)
        if compiles:
            with torch.inference_mode(False):
                self._compiled_in = {lora: torch.zeros((), device=self._device) for lora in loras}
            self._scales.update({self._loaded[lora].name: scale for lora, scale in self._compiled_in.items()})

    def load(self, loras: Collection[Lora]) -> None:
        """Read those that are not in memory, in place of the ones that have gone unused for longest."""
        for lora in loras:
            self._loaded[lora] = self._loaded.pop(lora) if lora in self._loaded else self._read(lora, keep=loras)

    def use(self, scales: Mapping[Lora, float]) -> None:
        """Switch on exactly these. It costs nothing if they are on already."""
        if (wanted := list(scales.items())) != self._active:
            self.load(scales)
            self._switch(scales)
            self._active = wanted

    def warnings(self, lora: Lora) -> list[str]:
        """What to tell a request about one of its LoRAs, which must be loaded."""
        if left_out := self._loaded[lora].left_out:
            return [f"lora_target: is {lora.component}, so the layers of {lora.file} for {', '.join(left_out)} are off"]
        return []

    def _switch(self, scales: Mapping[Lora, float]) -> None:
        for lora, scale in self._compiled_in.items():
            scale.fill_(scales.get(lora, 0.0))
        if not self._compiled_in:
            self._scales.clear()
            self._scales.update({self._loaded[lora].name: scale for lora, scale in scales.items() if scale})

    def _read(self, lora: Lora, keep: Collection[Lora]) -> _Loaded:
        if self._compiled_in:
            raise RequestError(f"{lora.file} changed after it was compiled in; load again", "lora_path")
        self._offload.release()  # new weights belong beside the host's copies
        self._active = None
        spare = [old for old in self._loaded if old not in keep]
        for old in map(self._loaded.pop, spare[: max(0, len(self._loaded) + 1 - MAX_LOADED)]):
            for module, parameter in old.parameters:
                detach(module, parameter, old.name)
        file = read_header(lora.file)
        try:
            with torch.inference_mode(False), torch.no_grad():  # the next run may be in another mode
                changes = LoraChanges(file, lora.component, self._pipeline, self._modules, self._held)
        except (ValueError, OSError, RuntimeError, safetensors.SafetensorError) as error:
            if out_of_memory(error):
                cure = "give it when loading, so that room is kept for it, or load with --dit-layerwise-offload"
                raise GenerationError(f"{self._device} ran out of memory for {lora.file}; {cure}") from error
            cause = f"{lora.file} does not fit this model ({one_line(error, 400)})"
            raise RequestError(f"{cause}; give a LoRA that was made for it", "lora_path") from error
        name = next(self._names)
        for module, parameter, change in changes:
            attach(module, parameter, name, change, self._scales)
        return _Loaded(name, [(module, parameter) for module, parameter, _ in changes], sorted(changes.left_out))
