"""A loaded pipeline on its device."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import Role, parts_for, role_of
from impasto.models.devices import DTYPES, choose_device, release_memory
from impasto.models.embeddings import Embeddings
from impasto.models.loading import load_pipeline
from impasto.models.lora.adapters import Adapters
from impasto.models.lora.registry import Lora
from impasto.models.memory.offload import Offload, Sleep
from impasto.models.partial_load import Part, holds, unloaded
from impasto.models.precision import dit_precision, vae_precision
from impasto.models.transforms.attention import (
    AttentionBackend,
    backend_of,
    try_attention,
)
from impasto.models.transforms.base import ModelTransform
from impasto.models.transforms.compile import Compile
from impasto.models.transforms.float64 import AvoidFloat64
from impasto.models.transforms.lora import PreloadLoras
from impasto.models.transforms.offload import Placement
from impasto.models.transforms.quantization import Quantization
from impasto.models.transforms.sharding import Sharding
from impasto.models.transforms.speed import Speed, SpeedMode
from impasto.models.transforms.vae import (
    VaeOptions,
    vae_names,
)
from impasto.models.transforms.weight_files import WeightFiles
from impasto.models.two_stage import load_upsampler
from impasto.options import RECORDED

# In order: weights take their final form, then their place, and compiling comes after all that changes a layer.
TRANSFORMS: tuple[ModelTransform, ...] = (
    Quantization(),
    Sharding(),
    Placement(),
    WeightFiles(),
    VaeOptions(),
    AvoidFloat64(),
    PreloadLoras(),
    AttentionBackend(),
    Compile(),
    SpeedMode(),
)


def check_options(checkpoint: Checkpoint) -> None:
    """Refuse the load options that this model cannot take, as far as its configuration tells."""
    if checkpoint.options.dit_precision == "bf16" and not checkpoint.family.takes_bf16:
        raise RequestError(f"the pipeline of {checkpoint.name} fails in bf16; use fp32 or fp16", "dit_precision")
    for transform in TRANSFORMS:
        transform.check(checkpoint)


def _denoiser_bytes(checkpoint: Checkpoint) -> int:
    """The size of the denoisers' files. One that a weight file replaces counts as if it were in 16 bits."""
    replaced = checkpoint.replacements.components
    recipes = [
        r for name in parts_for(checkpoint, "denoiser") if name in replaced for r in replaced[name].recipes.values()
    ]
    return sum(file.stat().st_size for file in checkpoint.denoiser_files) + sum(2 * math.prod(r.shape) for r in recipes)


class Model:
    """A pipeline with its weights loaded, and with every transform applied."""

    offload: Offload
    adapters: Adapters

    def __init__(
        self,
        checkpoint: Checkpoint,
        loras: Sequence[Lora],
        part: Part | None,
        components: Mapping[str, Any],
        shard: Callable[[Any], None] | None = None,
    ) -> None:
        """With a `part`, the other parts' components have shapes and no weights.

        `shard` is given each denoiser before it goes to the device.
        """
        self.checkpoint = checkpoint
        self.options = checkpoint.options
        self.initial_loras, self.part, self.shard = loras, part, shard
        self.device = choose_device(checkpoint.options.device)
        self.speed: Speed | None = None
        self._load(components)

    def _load(self, components: Mapping[str, Any]) -> None:
        checkpoint, options, part = self.checkpoint, self.options, self.part
        with checkpoint.loading():
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # which makes a context, and so takes memory
            self.precision = dit_precision(checkpoint, options, self.device, _denoiser_bytes(checkpoint))
            self.vae_precision = vae_precision(checkpoint, options, self.precision)
            dtype, vaes = DTYPES[self.precision], vae_names(checkpoint)
            if backend := backend_of(options):
                try_attention(backend, self.device, dtype)
            dtypes = {"default": dtype} | dict.fromkeys(vaes, DTYPES[self.vae_precision])
            given = {**components, **(unloaded(checkpoint, part, dtype, self.device) if part else {})}
            self.pipeline = load_pipeline(checkpoint, dtypes, self.device, given)
            parts = {name: getattr(self.pipeline, name, None) for name in checkpoint.components}
            modules = self.modules = {name: m for name, m in parts.items() if isinstance(m, torch.nn.Module)}
            self.held = {name: m for name, m in modules.items() if not part or holds(part, name, type(m))}
            for transform in TRANSFORMS:
                transform.apply(self)
        self.denoisers: list[Any] = [m for name, m in modules.items() if role_of(name, type(m)) == "denoiser"]
        self.text_encoders: dict[str, Any] = {  # of text: the encoders, and language models that rewrite a prompt
            name: m for name, m in modules.items() if role_of(name, type(m)) == "text encoder" or hasattr(m, "generate")
        }
        self.embeddings = Embeddings(options.embedding_cache_mb)
        self.attention_layers = [m for d in self.denoisers for m in d.modules() if "processor" in vars(m)]
        path = options.upsampler_path
        self.upsampler = load_upsampler(path, DTYPES[self.precision], self.device) if path else None
        self._siblings = {checkpoint.pipeline_class: self.pipeline}

        record = {field: getattr(options, field) for field in RECORDED}
        record["base_model"] = checkpoint.base if checkpoint.is_file else None
        record |= {"dit_precision": self.precision, "vae_precision": self.vae_precision if vaes else None}
        self.record: dict[str, Any] = {key: value for key, value in record.items() if value and value != "manual"}

    def held_in_role(self, role: Role) -> dict[str, Any]:
        """The components of a role whose weights this process holds, by name."""
        return {name: module for name, module in self.held.items() if role_of(name, type(module)) == role}

    def pipeline_as(self, pipeline_class: Any) -> Any:
        """The same weights in the pipeline for another task."""
        if pipeline_class not in self._siblings:
            # from_pipe would cast the shared weights to one dtype.
            parts = dict(self.pipeline.config) | self.pipeline.components
            parameters = inspect.signature(pipeline_class).parameters.values()
            arguments = {p.name: parts.get(p.name) for p in parameters if p.name in parts or p.default is p.empty}
            self._siblings[pipeline_class] = pipeline_class(**arguments)
        return self._siblings[pipeline_class]

    def sleep(self) -> Sleep:
        self.offload.release()
        if self.speed:
            self.speed.release()
        asleep = Sleep([*self.held.values(), *filter(None, [self.upsampler])], self.device)
        release_memory(self.device)
        return asleep
