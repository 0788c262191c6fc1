"""Loads a pipeline. Components that come from weight files, or that are quantized, are built here and handed to it."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
import transformers

from impasto.errors import ImpastoWarning, ModelError, one_line
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import class_of, role_of, skeleton
from impasto.models.devices import release_memory
from impasto.models.formats.files import TensorFile, open_file
from impasto.models.formats.matching import Match, match
from impasto.models.formats.pruned import prune_like
from impasto.models.formats.stored import stored_weights
from impasto.models.transforms.quantization import method_for
from impasto.models.transforms.weight_files import check_formats


def load_pipeline(
    checkpoint: Checkpoint, dtypes: Mapping[str, torch.dtype], device: torch.device, given: Mapping[str, Any]
) -> Any:
    """`dtypes` has a "default", and entries for components that differ. `given` are components that are not loaded."""
    check_formats(checkpoint)
    components = dict(given) | ({checkpoint.left_out: None} if checkpoint.left_out else {})
    with _shards_in_threads(checkpoint.options.performance_mode == "speed"):
        for name in checkpoint.components:
            if name not in given and (built := _build(checkpoint, name, dtypes.get(name, dtypes["default"]), device)):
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


def _build(checkpoint: Checkpoint, name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """None for a component that the pipeline can load as it is."""
    model_class, found = class_of(checkpoint, name), checkpoint.replacements.components.get(name)
    method = method_for(checkpoint.options, role_of(name, model_class))
    if found is None and method and method.config:
        return _from_folder(checkpoint, name, dtype, quantization_config=method.config(dtype))
    if (found := found or (_own_weights(checkpoint, name) if method else None)) is None:
        return None
    from impasto.models.formats.loader import empty_model, fill  # comfy-kitchen is imported only when it is needed

    if found.missing:
        model = _from_folder(checkpoint, name, dtype)
    else:
        model = empty_model(model_class, checkpoint.config_of(name) or checkpoint.config_of(""), dtype)
        prune_like(model, found.weights)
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


def _own_weights(checkpoint: Checkpoint, name: str) -> Match | None:
    """The folder's weights, to be read a tensor at a time. None if only its library can read them, and so whole."""
    files, shape = checkpoint.weight_files(name), skeleton(checkpoint, name)
    if not files or shape is None:
        return None
    tensors = {key: tensor for file in files for key, tensor in open_file(file).tensors.items()}
    found = match(shape, stored_weights(TensorFile(tensors, {})), {})
    return None if found.problems or found.absent else found


def _from_folder(checkpoint: Checkpoint, name: str, dtype: torch.dtype, **options: Any) -> diffusers.ModelMixin:
    variant = (
        checkpoint.variant if any(f".{checkpoint.variant}" in f.name for f in checkpoint.weight_files(name)) else None
    )
    return class_of(checkpoint, name).from_pretrained(
        str(checkpoint.folder_of(name)), dtype=dtype, variant=variant, **options
    )


@contextmanager
def _shards_in_threads(wanted: bool) -> Iterator[None]:
    """Diffusers reads its switch from the environment on import. A value that the user put there stands."""
    from diffusers.models import modeling_utils

    before = modeling_utils.HF_ENABLE_PARALLEL_LOADING
    if wanted and "HF_ENABLE_PARALLEL_LOADING" not in os.environ:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = True
    try:
        yield
    finally:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = before
