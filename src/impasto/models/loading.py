"""Loading a pipeline. Components that are quantized or come from weight files are built here and passed to it."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import diffusers
import torch
import transformers

from impasto.errors import ImpastoWarning, ModelError, one_line
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import class_of, role_of, skeleton
from impasto.models.devices import release_memory
from impasto.models.formats.files import TensorFile, open_file
from impasto.models.formats.matching import Match, match
from impasto.models.formats.stored import stored_weights
from impasto.models.transforms.quantization import method_for
from impasto.models.transforms.weight_files import check_formats


def load_pipeline(
    checkpoint: Checkpoint, dtypes: Mapping[str, torch.dtype], device: torch.device, given: Mapping[str, object]
) -> diffusers.DiffusionPipeline:
    """Load all components but the `given` ones. `dtypes` has a "default", and entries for components that differ."""
    check_formats(checkpoint)
    components = dict(given) | ({checkpoint.left_out: None} if checkpoint.left_out else {})
    with _parallel_loading(checkpoint.options.performance_mode == "speed"):
        for name in checkpoint.components:
            if name not in given and (
                built := _build_component(checkpoint, name, dtypes.get(name, dtypes["default"]), device)
            ):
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
        return _from_folder(checkpoint, name, dtype, quantization_config=method.config(dtype))
    if (found := found or (_match_folder_weights(checkpoint, name) if method else None)) is None:
        return None
    from impasto.models.formats.loader import empty_model, fill  # comfy-kitchen is imported only when it is needed

    if found.missing:
        model = _from_folder(checkpoint, name, dtype)
    else:
        model = empty_model(model_class, checkpoint.config_of(name) or checkpoint.config_of(""), dtype)
    if (settings := checkpoint.folder_of(name) / "generation_config.json").is_file() and hasattr(model, "generate"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(settings.parent)
    source = (
        checkpoint.replacements.sources[name].source if name in checkpoint.replacements.sources else checkpoint.name
    )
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
    variant = (
        checkpoint.variant if any(f".{checkpoint.variant}" in f.name for f in checkpoint.weight_files(name)) else None
    )
    return class_of(checkpoint, name).from_pretrained(
        str(checkpoint.folder_of(name)), dtype=dtype, variant=variant, **options
    )


@contextmanager
def _parallel_loading(enabled: bool) -> Iterator[None]:
    """Have diffusers read shards in threads, unless the user has set the variable, which it reads only on import."""
    from diffusers.models import modeling_utils

    before = modeling_utils.HF_ENABLE_PARALLEL_LOADING
    if enabled and "HF_ENABLE_PARALLEL_LOADING" not in os.environ:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = True
    try:
        yield
    finally:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = before
