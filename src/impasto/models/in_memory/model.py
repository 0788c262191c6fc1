"""The loaded model for a pipeline in memory: a copy of the pipeline, to which the usual transforms are applied."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import diffusers
import torch
from torch.nn import Module

from impasto.errors import ImpastoError
from impasto.models import modular
from impasto.models.devices import DTYPES
from impasto.models.in_memory.checkpoint import PipelineCheckpoint, has_run_state
from impasto.models.in_memory.components import Pipeline
from impasto.models.in_memory.copies import Copier
from impasto.models.in_memory.snapshot import Snapshot, containers_of
from impasto.models.loading import DiffusersModel
from impasto.models.memory.offload import Sleep
from impasto.models.transforms.compile import mark_compiled

_QUANTIZING = {"quantization", "text_encoder_quantization"}


class PipelineModel(DiffusersModel):
    """Runs copies of a user's modules, so that no option changes the pipeline.

    They share its weights, except for those that an option casts, moves or quantizes.
    """

    checkpoint: PipelineCheckpoint

    def _load(self, components: Mapping[str, object]) -> None:
        super()._load(components)
        for denoiser in self.denoisers:
            if any(layer._compiled_call_impl for layer in denoiser.modules()):
                mark_compiled(denoiser)
        own = (module for name, module in self.modules.items() if name not in self.checkpoint.modules.wrapped)
        self.adapter_settings = Snapshot(container for module in own for container in _adapter_settings(module))
        del self.record["model_path"]  # no path is sure to give this pipeline, with all that is attached to it

    def _load_pipeline(self, components: Mapping[str, object]) -> diffusers.DiffusionPipeline:
        checkpoint, modules = self.checkpoint, self.checkpoint.modules
        adds_tokens = bool(self.options.textual_inversion_path)
        copier = Copier(with_configs=adds_tokens or bool(self.options.ip_adapter_path))
        self._copies: dict[int, Any] = {id(each): copy.deepcopy(each) for each in modules.tokenizers if adds_tokens}
        self.borrowed, self.uncopied = set(modules.by_name), set(modules.wrapped)
        for name, module in modules.by_name.items():
            options = set(checkpoint.changing_options(name))
            if name not in modules.wrapped:
                self._copies[id(module)] = self._prepared(copier(module), options)
                modules.check_copy(name, self._copies[id(module)])
            else:  # a VAE's methods are replaced, so it gets attributes of its own around the same layers
                self._copies[id(module)] = _with_own_attributes(module) if name in checkpoint.vae_names else module
            is_on_device = all(weight.device == self.device for weight in module.parameters())
            if not (checkpoint.moves or (options & _QUANTIZING and is_on_device)):  # quantizing ends on the host
                self.unplaced.add(name)
        return self._copy_pipeline()

    def for_checkpoint(self, checkpoint: PipelineCheckpoint) -> Self:
        """Return a model with the same modules for a later state of the pipeline. Running jobs keep this one."""
        model = copy.copy(self)
        model.checkpoint = checkpoint
        model.pipeline = model._copy_pipeline()
        model._siblings = {type(model.pipeline): model.pipeline}
        return model

    def pipeline_as(self, pipeline_class: type[diffusers.DiffusionPipeline]) -> diffusers.DiffusionPipeline:
        if self.checkpoint.is_modular:  # each reading of the pipeline makes another class
            return self.pipeline
        sibling = super().pipeline_as(pipeline_class)
        if free := vars(self.pipeline).get("maybe_free_model_hooks"):
            vars(sibling)["maybe_free_model_hooks"] = free
        return sibling

    def sleep(self) -> Sleep:
        if self.checkpoint.holds_device_memory:
            cause = "sleeping would free nothing, as the pipeline has its own weights on the GPU"
            raise ImpastoError(f"{cause}; keep the pipeline on the CPU, and give the GPU as device")
        return super().sleep()

    def _prepared(self, made: Any, options: set[str]) -> Any:
        if options & {"enable_torch_compile", "performance_mode"}:  # the engine's compiling replaces the user's
            for layer in made.modules():
                vars(layer).pop("_compiled_call_impl", None)
        if "textual_inversion_path" in options and hasattr(made, "get_input_embeddings"):
            table = made.get_input_embeddings().weight  # one with spare rows would be written in place
            table.data = table.data.clone()
        if options & {"dit_precision", "vae_precision"}:
            _cast(made, DTYPES[self.vae_precision if "vae_precision" in options else self.precision])
        return made

    def _copy_pipeline(self) -> Any:
        made = self._copy_part("", self.checkpoint.pipeline, {})
        if attached := self.attached and self.attached_to(type(made)):
            made.register_modules(**attached)
        if self.checkpoint.is_modular:
            made.__class__ = self.checkpoint.pipeline_class
            vars(made)["_blocks"] = modular.without_progress_bars(made.blocks)
        return made

    def _copy_part(self, name: str, part: Any, made: dict[int, Any]) -> Any:
        if isinstance(part, Module) or id(part) in self._copies:
            return self._copies.get(id(part), part)
        if id(part) not in made and isinstance(part, Pipeline):
            pipeline = made[id(part)] = copy.copy(part)
            members = vars(pipeline)
            members.update({key: self._copy_part(key, value, made) for key, value in members.items()})
            # With these, each call would end by replacing the hooks on the modules, which other runs are using.
            if (hooks := members.pop("_all_hooks", None)) and not self.checkpoint.modules.offloaded:
                members["maybe_free_model_hooks"] = functools.partial(_offload, hooks)
        elif id(part) not in made and has_run_state(name, part):
            made[id(part)] = copy.deepcopy(part)
        return made.get(id(part), part.copy() if type(part) in (list, dict) else part)


def _with_own_attributes(module: Module) -> Module:
    made: Module = object.__new__(type(module))
    vars(made).update(vars(module))
    return made


def _offload(hooks: Sequence[Any]) -> None:
    for hook in hooks:
        hook.offload()


def _cast(module: Module, dtype: torch.dtype) -> None:
    """Cast as loading in this dtype would: the stored tensors, except those that the model keeps in float32."""
    is_strict = isinstance(module, diffusers.ModelMixin) or dtype == torch.float16
    in_fp32 = {*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())}
    in_fp32 |= {*(getattr(module, "_keep_in_fp32_modules", None) or ())} if is_strict else set()
    for key, tensor in module.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if in_fp32.isdisjoint(key.split(".")) else torch.float32)


def _adapter_settings(module: Module) -> Iterator[Any]:
    """Yield what holds the scales of IP-Adapters and peft's LoRAs, which a callback may change during its run."""
    for layer in module.modules():
        for owner in (getattr(layer, "processor", None), layer if "base_layer" in layer._modules else None):
            private = [name for name in getattr(owner, "__dict__", ()) if name.startswith("_")]
            yield from containers_of(owner, without=private)
