"""LoRAs in the loaded model: which are in memory, and which are switched on.

They sit beside the base weights and are never merged into them, so switching one off leaves no trace.
"""

import copy
import itertools
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from impasto.errors import GenerationError, RequestError, one_line
from impasto.models.components import role_of
from impasto.models.devices import out_of_memory
from impasto.models.lora.registry import Lora
from impasto.models.memory.offload import Offload

MAX_LOADED = 16  # as many as one request may name


class Adapters:
    """For the device's thread only."""

    def __init__(self, pipeline: Any, modules: dict[str, Any], offload: Offload, device: torch.device) -> None:
        self._pipeline = pipeline
        self._modules = modules
        self._denoisers = {name: part for name, part in modules.items() if role_of(name, type(part)) == "denoiser"}
        self._offload = offload
        self._device = device
        self._names = (f"lora_{number}_" for number in itertools.count())  # none is part of another
        self._loaded: dict[Lora, str] = {}  # the least recently used first
        self._layers: list[Any] = []
        self._active: list[tuple[Lora, float]] | None = []  # None while the layers are in no known state
        self._fixed: list[Lora] = []

    def preload(self, loras: Sequence[Lora], compiling_option: str | None) -> None:
        """In a compiled model these stay switched on, at scale 0 when not wanted, so that one graph serves all."""
        for lora in loras:
            self._load(lora, keep=loras)
        if compiling_option:
            if any(any(getattr(layer, "use_dora", {}).values()) for layer in self._layers):
                raise RequestError("a DoRA cannot be switched off once compiled; drop one", compiling_option)
            self._fixed = list(loras)

    def use(self, scales: Mapping[Lora, float]) -> None:
        """Switch on exactly these. It costs nothing if they are on already."""
        if self._fixed and (changed := scales.keys() - self._fixed):
            raise RequestError(f"{changed.pop().file} changed after it was compiled in; load again", "lora_path")
        wanted = [(lora, scales.get(lora, 0.0)) for lora in self._fixed or scales]
        if wanted == self._active:
            return
        for lora, _ in wanted:
            self._loaded[lora] = self._loaded.pop(lora) if lora in self._loaded else self._load(lora, keep=list(scales))
        self._switch({self._loaded[lora]: scale for lora, scale in wanted if scale or self._fixed})
        self._active = wanted

    def _switch(self, scales: dict[str, float]) -> None:
        self._active = None
        for layer in self._layers:
            layer.set_adapter(list(scales), inference_mode=True)
            for name, scale in scales.items():
                layer.set_scale(name, scale)
                if self._fixed and name in layer.scaling:  # a number would be a constant of the graph
                    layer.scaling[name] = torch.tensor(layer.scaling[name], device=self._device)

    def _load(self, lora: Lora, keep: Sequence[Lora]) -> str:
        self._offload.release()  # new weights belong beside the host's copies
        self._switch({})
        spare = [old for old in self._loaded if old not in keep]
        for old in spare[: max(0, len(self._loaded) + 1 - MAX_LOADED)]:
            self._remove(self._loaded.pop(old))
        name = next(self._names)
        _hush_loaders()
        try:
            with torch.random.fork_rng(devices=[]):
                self._inject(lora, name)
        except Exception as error:
            self._remove(name)
            if out_of_memory(error):
                raise GenerationError(f"{self._device} ran out of memory for {lora.file}; use fewer LoRAs") from error
            cause = f"{lora.file} does not fit this model ({one_line(error, 200)})"
            raise RequestError(f"{cause}; give a LoRA that was made for it", "lora_path") from error
        self._loaded[lora] = name
        return name

    def _inject(self, lora: Lora, name: str) -> None:
        where = {"weight_name": lora.file.name, "use_safetensors": True, "local_files_only": True}
        folder = str(lora.file.parent)
        if hasattr(self._pipeline, "load_lora_weights"):
            state = self._pipeline.lora_state_dict(folder, **where)
            self._refuse_changes_to_base(state[0] if isinstance(state, tuple) else state)
            self._pipeline.load_lora_weights(folder, adapter_name=name, **where)
            # A pipeline loads into one denoiser, so each other one takes that place in a copy of it.
            first = next((key for key, denoiser in self._denoisers.items() if _weights(denoiser, name)), None)
            for denoiser in self._denoisers.values():
                if first and not _weights(denoiser, name):
                    twin = copy.copy(self._pipeline)
                    vars(twin)[first] = denoiser
                    twin.load_lora_weights(folder, adapter_name=name, **where)
        else:
            for denoiser in self._denoisers.values():
                denoiser.load_lora_adapter(folder, adapter_name=name, low_cpu_mem_usage=True, **where)
        self._find_layers()
        weights = [weight for module in self._modules.values() for weight in _weights(module, name)]
        if not weights:
            raise ValueError("it matches no layer")
        if any(weight.is_meta for weight in weights):
            raise ValueError("some of its layers lack weights")
        for weight in weights:
            weight.data = weight.data.clone()  # it may be mapped from a file that a trainer will write again

    def _refuse_changes_to_base(self, state: Mapping[str, torch.Tensor]) -> None:
        """Some loaders overwrite norms or widen layers to suit a file, which every later request would see."""
        for key, tensor in state.items():
            if "lora" not in key and not key.endswith("alpha"):
                raise ValueError(f"it would overwrite {key}")
            component, _, rest = key.partition(".")
            path, _, kind = rest.partition(".lora_")
            if component in self._denoisers and kind in ("A.weight", "B.weight"):
                try:
                    layer = self._denoisers[component].get_submodule(path)
                except AttributeError:
                    continue
                side, size = ("in_features", tensor.shape[1]) if kind[0] == "A" else ("out_features", tensor.shape[0])
                if size > getattr(layer, side, size):
                    raise ValueError(f"it is wider than {path}")

    def _remove(self, name: str) -> None:
        from diffusers.utils.peft_utils import delete_adapter_layers

        self._find_layers()
        self._switch({})
        for module in self._modules.values():
            delete_adapter_layers(module, name)

    def _find_layers(self) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer

        parts = (part for module in self._modules.values() for part in module.modules())
        self._layers = [part for part in parts if isinstance(part, BaseTunerLayer)]


def _hush_loaders() -> None:
    warnings.filterwarnings("ignore", "Already found a `peft_config`", UserWarning)  # of every LoRA after the first
    for loader in ("diffusers.loaders.lora_base", "diffusers.loaders.peft"):
        logging.getLogger(loader).addFilter(_not_of_a_spared_component)


def _not_of_a_spared_component(record: logging.LogRecord) -> bool:
    return "No LoRA keys associated" not in record.getMessage()


def _weights(module: torch.nn.Module, name: str) -> list[torch.nn.Parameter]:
    return [weight for key, weight in module.named_parameters() if name in key.split(".")]
