"""A loaded model, and `ModelTransform`, the interface of a load option that changes one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import diffusers
import torch

from impasto.compilation.autotune import AutotuneResult, kernel_results
from impasto.compilation.forwards import Compiler
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import Role, role_of
from impasto.models.controls.ip_scales import IPScales
from impasto.models.decision import Decision
from impasto.models.default_dtype import own_default_dtype
from impasto.models.devices import choose_device, release_memory
from impasto.models.embeddings import EmbeddingCache
from impasto.models.encoding.encoders import TextEncoding
from impasto.models.interruption import make_interruptible
from impasto.models.loader_patches import confine_loader_patches
from impasto.models.lora.adapters import Adapters
from impasto.models.lora.registry import Lora
from impasto.models.memory.offload import Offload, Sleep
from impasto.models.partial_load import Part
from impasto.models.pipeline_classes import constructor_of
from impasto.options import Precision

if TYPE_CHECKING:
    from impasto.models.tiny_decoder.decoder import TinyDecoder
    from impasto.models.transforms.speed import Autotuner


class Model(ABC):
    """A pipeline with its weights loaded. A subclass does the loading, and sets these attributes."""

    pipeline: diffusers.DiffusionPipeline
    modules: dict[str, torch.nn.Module]
    held: dict[str, torch.nn.Module]  # the modules whose weights this process has
    denoisers: list[Any]
    text_encoders: dict[str, Any]  # including language models that rewrite the prompt
    attention_layers: list[Any]
    embeddings: EmbeddingCache
    precision: Precision
    vae_precision: Precision
    offload: Offload
    adapters: Adapters
    compiler: Compiler | None = None
    autotuner: "Autotuner | None" = None
    text_encoding: TextEncoding | None = None
    upsampler: torch.nn.Module | None = None
    tiny_decoder: "TinyDecoder | None" = None
    record: dict[str, Any]  # the load options that are stored in each output file's metadata

    def __init__(
        self,
        checkpoint: Checkpoint,
        loras: Sequence[Lora],
        part: Part | None,
        components: Mapping[str, object],
        shard: Callable[[torch.nn.Module], None] | None = None,
    ) -> None:
        """Load the model, using the given `components` in place of the checkpoint's.

        With a `part`, only that part's weights are kept. `shard` shards each denoiser for tensor parallelism.
        """
        self.checkpoint = checkpoint
        self.options = checkpoint.options
        self.initial_loras, self.part, self.shard = loras, part, shard
        self.borrowed = set(components)  # the caller's own modules, whose weights must not change
        self.uncopied = set(components)  # those of them that run as they are, and not as copies
        self.attached: dict[str, object] = {}  # the components that load options add, by name
        self.unplaced: set[str] = set()  # the components that stay on the device where the user has put them
        self.device = choose_device(checkpoint.options.device)
        self._kernel_results = kernel_results(reset=True)
        confine_loader_patches()
        with own_default_dtype():
            self._load(components)
        self._make_interruptible()
        self.ip_scales = IPScales(self.denoisers)
        self._siblings = {checkpoint.pipeline_class: self.pipeline}  # pipelines for other tasks, by class

    @abstractmethod
    def _load(self, components: Mapping[str, object]) -> None: ...

    def _make_interruptible(self) -> None:
        names = self.held.keys() - self.uncopied
        # A pipeline scales peft's LoRAs before it calls its text encoders, and scales them back only on success.
        if any(hasattr(encoder, "peft_config") for encoder in self.text_encoders.values()):
            names -= self.text_encoders.keys()
        modules = [*(self.held[name] for name in names), *filter(None, [self.upsampler, self.tiny_decoder])]
        make_interruptible(modules, self.device)

    @property
    def autotune_results(self) -> list[AutotuneResult]:
        """All that was autotuned for this model: single kernels in any mode, then the speed mode's whole modules."""
        tuned = self.autotuner.results if self.autotuner else ()
        return [*self._kernel_results.values(), *tuned, *(self.compiler.failures if self.compiler else ())]

    @property
    def decisions(self) -> list[Decision]:
        """What the speed mode has chosen by checks, and not by timing."""
        return [*(self.text_encoding.decisions if self.text_encoding else ()), *self.adapters.decisions]

    def held_in_role(self, role: Role) -> dict[str, torch.nn.Module]:
        """Return the components of a role whose weights this process holds, by name."""
        return {name: module for name, module in self.held.items() if role_of(name, type(module)) == role}

    def attached_to(self, pipeline_class: type) -> dict[str, object]:
        """Return the attached components that a pipeline class takes."""
        return {name: part for name, part in self.attached.items() if name in constructor_of(pipeline_class)}

    def pipeline_as(self, pipeline_class: type[diffusers.DiffusionPipeline]) -> diffusers.DiffusionPipeline:
        """Return a pipeline for another task, such as image-to-image, that shares this one's weights."""
        if pipeline_class not in self._siblings:
            # from_pipe would cast the shared weights to one dtype.
            known = dict(self.pipeline.config) | self.pipeline.components | self.attached
            parameters = inspect.signature(pipeline_class).parameters.values()
            arguments = {p.name: known.get(p.name) for p in parameters if p.name in known or p.default is p.empty}
            with torch.random.fork_rng(devices=[]):  # a constructor that adds a layer must not use up a run's draws
                self._siblings[pipeline_class] = pipeline_class(**arguments)
        return self._siblings[pipeline_class]

    def sleep(self) -> Sleep:
        """Move all weights to host memory and free their VRAM. Call `wake` on the result to move them back."""
        self.offload.release()
        if self.autotuner:
            self.autotuner.release_graphs()
        asleep = Sleep([*self.held.values(), *filter(None, [self.upsampler, self.tiny_decoder])], self.device)
        release_memory(self.device)
        return asleep


class ModelTransform:
    """One load option's effect on a model. It reads its own fields of `ModelOptions`, and is inert if they are unset.

    To add an option, add its field, subclass this in `transforms/`, and list an instance in `loading.TRANSFORMS`. Each
    hook is optional, and runs for every transform in that order before the next hook runs for any.
    """

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise a RequestError for options that this model cannot take. No weights have been downloaded yet."""

    def prepare(self, model: Model) -> None:
        """Do what needs the device and must precede loading. `model.pipeline` does not exist yet."""

    def apply(self, model: Model) -> None:
        """Change the loaded model in place."""
