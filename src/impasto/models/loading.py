"""Loading a diffusers pipeline, and applying the ordered list of transforms to it."""

import warnings
from collections.abc import Mapping

import diffusers
import torch
import transformers

from impasto.errors import ImpastoWarning, ModelError, one_line
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import class_of, role_of, skeleton
from impasto.models.devices import DTYPES, release_memory
from impasto.models.embeddings import EmbeddingCache
from impasto.models.formats.files import TensorFile, open_file
from impasto.models.formats.matching import Match, match
from impasto.models.formats.stored import stored_weights
from impasto.models.loader_patches import parallel_loading
from impasto.models.model import Model, ModelTransform
from impasto.models.partial_load import holds, placeholders
from impasto.models.transforms.attachments import AddTextualInversions, AttachControlNets, AttachIPAdapters
from impasto.models.transforms.attention import AttentionBackend
from impasto.models.transforms.compile import Compile
from impasto.models.transforms.convolutions import Int8Convolutions
from impasto.models.transforms.ignored_layers import IgnoredLayers
from impasto.models.transforms.int8_kernels import Int8Kernels
from impasto.models.transforms.lora import MergeLoneLora, PreloadLoras
from impasto.models.transforms.placement import DevicePlacement
from impasto.models.transforms.precision import ChoosePrecision
from impasto.models.transforms.quantization import Quantization, method_for
from impasto.models.transforms.speed import SpeedMode
from impasto.models.transforms.text_encoding import TrimTextEncoding
from impasto.models.transforms.tiny_decoder import LoadTinyDecoder
from impasto.models.transforms.vae import VaeOptions
from impasto.models.transforms.vae_hooks import HookVae
from impasto.models.transforms.weight_files import WeightFiles, check_formats
from impasto.models.two_stage import LoadUpsampler
from impasto.options import RECORDED

# The order matters: weights get their final format, then their device, and compiling follows all that changes a layer.
TRANSFORMS: tuple[ModelTransform, ...] = (
    ChoosePrecision(),
    AttachControlNets(),
    AttachIPAdapters(),
    AddTextualInversions(),
    Quantization(),
    DevicePlacement(),
    WeightFiles(),
    Int8Kernels(),
    Int8Convolutions(),
    IgnoredLayers(),
    VaeOptions(),
    LoadTinyDecoder(),
    PreloadLoras(),
    MergeLoneLora(),
    AttentionBackend(),
    Compile(),
    SpeedMode(),
    TrimTextEncoding(),
    LoadUpsampler(),
    HookVae(),
)


def check_options(checkpoint: Checkpoint) -> None:
    """Refuse the load options that this model cannot take, as far as its configuration tells."""
    checkpoint.check_own_options()
    for transform in TRANSFORMS:
        transform.check(checkpoint)


class DiffusersModel(Model):
    """A diffusers pipeline with its weights loaded and every transform applied."""

    def _load(self, components: Mapping[str, object]) -> None:
        checkpoint, options, part, vaes = self.checkpoint, self.options, self.part, self.checkpoint.vae_names
        self.embeddings = EmbeddingCache(options.embedding_cache_mb)
        with checkpoint.loading():
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # creates the CUDA context, which can run out of VRAM
            for transform in TRANSFORMS:
                transform.prepare(self)
            self.pipeline = self._load_pipeline(components)
            loaded = {name: getattr(self.pipeline, name, None) for name in checkpoint.components} | self.attached
            modules = self.modules = {name: m for name, m in loaded.items() if isinstance(m, torch.nn.Module)}
            self.held = {name: m for name, m in modules.items() if not part or holds(part, name, type(m))}
            for transform in TRANSFORMS:
                transform.apply(self)
        self.denoisers = [m for name, m in modules.items() if role_of(name, type(m)) == "denoiser"]
        self.text_encoders = {
            name: m for name, m in modules.items() if role_of(name, type(m)) == "text encoder" or hasattr(m, "generate")
        }
        self.attention_layers = [m for d in self.denoisers for m in d.modules() if "processor" in vars(m)]

        record = {field: getattr(options, field) for field in RECORDED}
        record["base_model"] = checkpoint.base if checkpoint.is_file else None
        record |= {"dit_precision": self.precision, "vae_precision": self.vae_precision if vaes else None}
        self.record = {key: value for key, value in record.items() if value and value != "manual"}

    def _load_pipeline(self, components: Mapping[str, object]) -> diffusers.DiffusionPipeline:
        checkpoint, part = self.checkpoint, self.part
        dtypes = {"default": DTYPES[self.precision]} | dict.fromkeys(checkpoint.vae_names, DTYPES[self.vae_precision])
        given = {**components, **(placeholders(checkpoint, part, dtypes["default"], self.device) if part else {})}
        return load_pipeline(checkpoint, dtypes, self.device, given | self.attached_to(checkpoint.pipeline_class))


def load_pipeline(
    checkpoint: Checkpoint, dtypes: Mapping[str, torch.dtype], device: torch.device, given: Mapping[str, object]
) -> diffusers.DiffusionPipeline:
    """Load all components but the `given` ones. `dtypes` has a "default", and entries for components that differ."""
    check_formats(checkpoint)
    components = dict(given) | ({checkpoint.left_out: None} if checkpoint.left_out else {})
    with parallel_loading(checkpoint.options.performance_mode == "speed"):
        for name in checkpoint.components:
            dtype = dtypes.get(name, dtypes["default"])
            if name not in given and (built := _build_component(checkpoint, name, dtype, device)):
                components[name] = built
        if checkpoint.makes_own_scheduler:
            components.setdefault("scheduler", None)
        pipeline = checkpoint.pipeline_class.from_pretrained(
            str(checkpoint.folder),
            dtype=dict(dtypes),
            variant=checkpoint.variant,
            trust_remote_code=checkpoint.options.trust_remote_code,
            **components,
        )
    if settings := checkpoint.replacements.scheduler_settings:
        pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, **settings)
    return pipeline


def _build_component(checkpoint: Checkpoint, name: str, dtype: torch.dtype, device: torch.device) -> object:
    """Build a component that is quantized or replaced. Return None for one that the pipeline can load itself."""
    model_class, found = class_of(checkpoint, name), checkpoint.replacements.components.get(name)
    method = method_for(checkpoint.options, role_of(name, model_class))
    if found is None and method and method.config:
        ignored = method.ignored_paths(skeleton(checkpoint, name)) if method.ignored else []
        return _from_folder(checkpoint, name, dtype, quantization_config=method.config(dtype, ignored))
    if (found := found or (_match_folder_weights(checkpoint, name) if method else None)) is None:
        return None
    from impasto.models.formats.loader import empty_model, fill  # comfy-kitchen is imported only when it is needed

    if found.missing:
        model = _from_folder(checkpoint, name, dtype)
    else:
        model = empty_model(model_class, checkpoint.config_of(name) or checkpoint.config_of(""), dtype)
    if (settings := checkpoint.folder_of(name) / "generation_config.json").is_file() and hasattr(model, "generate"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(settings.parent)
    files = checkpoint.replacements.sources
    source = files[name].source if name in files else checkpoint.name
    try:
        fill(model, found, dtype, method, device)
    except ValueError as error:
        raise ModelError(f"cannot load {source} as the {name} ({one_line(error, 300)}); give another file") from error
    if layers := [path for path in found.absent if ".layers." in f".{path}"]:
        cause = f"{source} leaves out the last {len(layers)} layers of the {name}"
        warnings.warn(f"{cause}; if the pipeline reads them, its output is not finite", ImpastoWarning, 1)
    release_memory(torch.device("cpu"))
    return model


def _match_folder_weights(checkpoint: Checkpoint, name: str) -> Match | None:
    """Match the folder's own weights, to read them tensor by tensor. Return None if only their library can."""
    files, module = checkpoint.weight_files(name), skeleton(checkpoint, name)
    if not files or module is None:
        return None
    tensors = {key: tensor for file in files for key, tensor in open_file(file).tensors.items()}
    found = match(module, stored_weights(TensorFile(tensors, {})), {})
    return None if found.problems or found.absent else found


def _from_folder(checkpoint: Checkpoint, name: str, dtype: torch.dtype, **options: object) -> diffusers.ModelMixin:
    has_variant = any(f".{checkpoint.variant}" in file.name for file in checkpoint.weight_files(name))
    folder, variant = str(checkpoint.folder_of(name)), checkpoint.variant if has_variant else None
    return class_of(checkpoint, name).from_pretrained(folder, dtype=dtype, variant=variant, **options)
