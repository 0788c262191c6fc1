"""A loaded pipeline on its device, and the ordered list of transforms that the load options apply to it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import diffusers
import torch

from impasto.models.checkpoint import Checkpoint
from impasto.models.components import Role, role_of
from impasto.models.devices import DTYPES, choose_device, release_memory
from impasto.models.embeddings import Embeddings
from impasto.models.loading import load_pipeline
from impasto.models.lora.adapters import Adapters
from impasto.models.lora.registry import Lora
from impasto.models.memory.offload import Offload, Sleep
from impasto.models.partial_load import Part, holds, placeholders
from impasto.models.transforms.attention import AttentionBackend
from impasto.models.transforms.base import ModelTransform
from impasto.models.transforms.compile import Compile
from impasto.models.transforms.lora import PreloadLoras
from impasto.models.transforms.placement import Placement
from impasto.models.transforms.precision import ChoosePrecision
from impasto.models.transforms.quantization import Quantization
from impasto.models.transforms.speed import Autotuner, SpeedMode
from impasto.models.transforms.vae import VaeOptions, VaeWrapper
from impasto.models.transforms.weight_files import WeightFiles
from impasto.models.two_stage import LoadUpsampler
from impasto.options import RECORDED, Precision

# The order matters: weights get their final format, then their device, and compiling follows all that changes a layer.
TRANSFORMS: tuple[ModelTransform, ...] = (
    ChoosePrecision(),
    Quantization(),
    Placement(),
    WeightFiles(),
    VaeOptions(),
    PreloadLoras(),
    AttentionBackend(),
    Compile(),
    SpeedMode(),
    LoadUpsampler(),
)


def check_options(checkpoint: Checkpoint) -> None:
    """Refuse the load options that this model cannot take, as far as its configuration tells."""
    for transform in TRANSFORMS:
        transform.check(checkpoint)


class Model:
    """A pipeline with its weights loaded and every transform applied."""

    # Set by the transforms.
    precision: Precision
    vae_precision: Precision
    offload: Offload
    adapters: Adapters

    def __init__(
        self,
        checkpoint: Checkpoint,
        loras: Sequence[Lora],
        part: Part | None,
        components: Mapping[str, object],
        shard: Callable[[torch.nn.Module], None] | None = None,
    ) -> None:
        """Load the model, using the given `components` in place of the checkpoint's.

        With a `part`, only that part's weights are kept. `shard` slices each denoiser for tensor parallelism.
        """
        self.checkpoint = checkpoint
        self.options = checkpoint.options
        self.initial_loras, self.part, self.shard = loras, part, shard
        self.device = choose_device(checkpoint.options.device)
        self.vaes: dict[str, VaeWrapper] = {}
        self.speed: Autotuner | None = None
        self.upsampler: torch.nn.Module | None = None
        self._load(components)

    def _load(self, components: Mapping[str, object]) -> None:
        checkpoint, options, part, vaes = self.checkpoint, self.options, self.part, self.checkpoint.vae_names
        with checkpoint.loading():
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # creates the CUDA context, which can run out of VRAM
            for transform in TRANSFORMS:
                transform.prepare(self)
            dtypes = {"default": DTYPES[self.precision]} | dict.fromkeys(vaes, DTYPES[self.vae_precision])
            given = {**components, **(placeholders(checkpoint, part, dtypes["default"], self.device) if part else {})}
            self.pipeline = load_pipeline(checkpoint, dtypes, self.device, given)
            loaded = {name: getattr(self.pipeline, name, None) for name in checkpoint.components}
            modules = self.modules = {name: m for name, m in loaded.items() if isinstance(m, torch.nn.Module)}
            self.held = {name: m for name, m in modules.items() if not part or holds(part, name, type(m))}
            for transform in TRANSFORMS:
                transform.apply(self)
        self.denoisers: list[Any] = [m for name, m in modules.items() if role_of(name, type(m)) == "denoiser"]
        self.text_encoders: dict[str, Any] = {  # including language models that rewrite the prompt
            name: m for name, m in modules.items() if role_of(name, type(m)) == "text encoder" or hasattr(m, "generate")
        }
        self.embeddings = Embeddings(options.embedding_cache_mb)
        self.attention_layers = [m for d in self.denoisers for m in d.modules() if "processor" in vars(m)]
        self._siblings = {checkpoint.pipeline_class: self.pipeline}  # pipelines for other tasks, by class

        record = {field: getattr(options, field) for field in RECORDED}  # stored in each output file's metadata
        record["base_model"] = checkpoint.base if checkpoint.is_file else None
        record |= {"dit_precision": self.precision, "vae_precision": self.vae_precision if vaes else None}
        self.record = {key: value for key, value in record.items() if value and value != "manual"}

    def held_in_role(self, role: Role) -> dict[str, torch.nn.Module]:
        """Return the components of a role whose weights this process holds, by name."""
        return {name: module for name, module in self.held.items() if role_of(name, type(module)) == role}

    def pipeline_as(self, pipeline_class: type[diffusers.DiffusionPipeline]) -> diffusers.DiffusionPipeline:
        """Return a pipeline for another task, such as image-to-image, that shares this one's weights."""
        if pipeline_class not in self._siblings:
            # from_pipe would cast the shared weights to one dtype.
            known = dict(self.pipeline.config) | self.pipeline.components
            parameters = inspect.signature(pipeline_class).parameters.values()
            arguments = {p.name: known.get(p.name) for p in parameters if p.name in known or p.default is p.empty}
            self._siblings[pipeline_class] = pipeline_class(**arguments)
        return self._siblings[pipeline_class]

    def sleep(self) -> Sleep:
        """Move all weights to host memory and free their VRAM. Call `wake` on the result to move them back."""
        self.offload.release()
        if self.speed:
            self.speed.release_graphs()
        asleep = Sleep([*self.held.values(), *filter(None, [self.upsampler])], self.device)
        release_memory(self.device)
        return asleep
