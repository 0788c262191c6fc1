"""The modules of a user's pipeline as they were at one moment, and what is attached to them."""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import diffusers
import torch

from impasto.errors import ModelError
from impasto.models.checkpoint import VAE_NAMES
from impasto.models.formats.files import digest
from impasto.models.in_memory.copies import (
    diffusers_hooks,
    is_opaque,
    is_plain,
    model_offload_hook,
    unwrapped,
    wrapper_of,
)
from impasto.models.in_memory.fingerprint import samples_in_memory, samples_on_disk
from impasto.models.in_memory.scaled_calls import is_in_scaled_call, lora_scales
from impasto.models.in_memory.snapshot import ModuleSnapshot

Pipeline = diffusers.DiffusionPipeline | diffusers.ModularPipeline
_POLL_SECONDS = 0.002


class UserModules:
    """A pipeline's modules. The engine runs those in `wrapped` as they are, and copies of the others."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self.by_name, self.tokenizers = modules_of(pipeline), _tokenizers_of(pipeline)
        self.wrapped = {name: found for name, module in self.by_name.items() if (found := wrapper_of(module))}
        self.quantized = [name for name, module in self.by_name.items() if not all(map(is_plain, module.parameters()))]
        self.opaque = [name for name in self.quantized if any(map(is_opaque, self.by_name[name].parameters()))]
        offloaded = [name for name, module in self.by_name.items() if model_offload_hook(module)]
        if self.wrapped or self.opaque:  # the engine's offload takes the place of all of the hooks, or of none
            self.wrapped = dict.fromkeys(offloaded, "the hook of enable_model_cpu_offload") | self.wrapped
        self.offloaded = [name for name in offloaded if name not in self.wrapped]
        for name, wrapper in self.wrapped.items():
            _check_usable(name, self.by_name[name], wrapper)
        wrapped = [self.by_name[name] for name in self.wrapped]
        self._wait_for_scaled_calls()
        self._snapshot: ModuleSnapshot | None = ModuleSnapshot(self.by_name.values(), wrapped)
        self._scales = {name: lora_scales(module) for name, module in self.by_name.items()}
        if self._wait_for_scaled_calls() or self._snapshot.has_changed():
            self.release()

    def have_changed(self) -> bool:
        """Whether the user has changed them. This waits out another thread's call with a LoRA scale."""
        while self._differ():
            if not self._wait_for_scaled_calls():
                return self._differ()
        return False

    def check_copy(self, name: str, made: torch.nn.Module) -> None:
        """Count the modules as changed if a call has scaled one's LoRAs just while it was copied."""
        if lora_scales(made) != self._scales[name]:
            self.release()

    def _wait_for_scaled_calls(self) -> bool:
        """Return whether there was one."""
        had_one = False
        while is_in_scaled_call(self.by_name.values()):
            had_one = True
            time.sleep(_POLL_SECONDS)
        return had_one

    def _differ(self) -> bool:
        snapshot, pipeline = self._snapshot, self._pipeline
        is_replaced = modules_of(pipeline) != self.by_name or _tokenizers_of(pipeline) != self.tokenizers
        return snapshot is None or is_replaced or snapshot.has_changed()

    def release(self) -> None:
        """Let go of the weights' storage, which the user may want to free. The modules then count as changed."""
        self._snapshot = None

    @cached_property
    def fingerprints(self) -> list[str]:
        """Those that the modules have as a checkpoint. The first leaves out ControlNets, as `controlnet_path` does."""
        source = self._pipeline.config.get("_name_or_path")
        models = {name: unwrapped(module) for name, module in self.by_name.items() if name not in VAE_NAMES}
        models = {name: model for name, model in models.items() if isinstance(model, diffusers.ModelMixin)}
        saved = {name: samples_in_memory(model) for name, model in models.items()}
        stored = {name: samples_on_disk(model, name, source) or saved[name] for name, model in models.items()}
        choices = [name for name in models if "controlnet" not in name], list(models)
        if not choices[0]:  # the denoiser is a plain torch module
            stored = saved = {name: samples_in_memory(module) for name, module in self.by_name.items()}
            choices = (list(saved),) * 2
        return [
            digest(sorted(sample for name in names for sample in samples[name]))
            for samples in (stored, saved)
            for names in choices
        ]


def pipelines_in(pipeline: Any) -> Iterator[Any]:
    """Yield a pipeline, and those that a combined pipeline is made of."""
    yield pipeline
    for part in list(vars(pipeline).values()):
        if isinstance(part, Pipeline):
            yield from pipelines_in(part)


def modules_of(pipeline: Any) -> dict[str, torch.nn.Module]:
    """Return a pipeline's modules by name, whether or not it has registered them."""
    return {name: part for name, part in list(vars(pipeline).items()) if isinstance(part, torch.nn.Module)}


def _tokenizers_of(pipeline: Any) -> list[object]:
    return [
        part
        for name, part in list(vars(pipeline).items())
        if name.startswith("tokenizer") and hasattr(part, "add_tokens")
    ]


def _check_usable(name: str, module: torch.nn.Module, wrapper: str) -> None:
    hooks = (hook for layer in module.modules() for hook in diffusers_hooks(layer))
    if stateful := next((hook for hook in hooks if hook._is_stateful), None):
        cause = f"the {name} has a {type(stateful).__name__}, whose state requests that run together would mix up"
        raise ModelError(f"{cause}; call its disable_cache, and use speedup or cache_backend")
    if unwrapped(module) is not module:
        raise ModelError(
            f"the {name} has {wrapper} and is wrapped by torch.compile; use its own compile method instead"
        )
