"""Denoisers that are not loaded as the checkpoint has them: quantized, or from a file of their own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import huggingface_hub as hub
import torch

from impasto.errors import ModelError, RequestError, one_line
from impasto.extras import cure_for
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.sources import hub_file
from impasto.models.transforms.quantization import check_quantization, method_of

_FILES = "transformer_weights_path"


def check_weights(checkpoint: Checkpoint, device: torch.device) -> None:
    options = checkpoint.options
    if not (options.quantization or options.transformer_weights_path):
        return
    field = _FILES if options.transformer_weights_path else "quantization"
    if not (denoisers := parts_for(checkpoint, "denoiser")):
        raise RequestError(f"{checkpoint.name} has no denoiser; drop it", field)
    for name, found in denoisers.items():
        if found is None or not issubclass(found, diffusers.ModelMixin):
            raise RequestError(f"the {name} is not one of diffusers' own models; drop it", field)
        if checkpoint.is_modular and not checkpoint.config_of(name) and not (checkpoint.folder / name).is_dir():
            raise RequestError(f"the {name} lies in another repository than {checkpoint.name}; drop it", field)
    if options.transformer_weights_path:
        _check_files(checkpoint, options.transformer_weights_path, denoisers)
    check_quantization(checkpoint, denoisers, device)


def load_denoisers(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    """The components to give the pipeline in place of its own. Most often there are none."""
    options = checkpoint.options
    if sources := options.transformer_weights_path:
        pairs = zip(parts_for(checkpoint, "denoiser").items(), sources, strict=True)
        return {name: _from_file(checkpoint, name, found, source, dtype) for (name, found), source in pairs}
    if not ((method := method_of(options)) and method.while_loading):
        return {}
    return {
        name: found.from_pretrained(
            _folder(checkpoint, name),
            dtype=dtype,
            variant=options.variant,
            quantization_config=method.while_loading(dtype),
        )
        for name, found in parts_for(checkpoint, "denoiser").items()
    }


@contextmanager
def shards_in_threads(wanted: bool) -> Iterator[None]:
    """Diffusers reads its switch from the environment on import. A value that the user put there stands."""
    from diffusers.models import modeling_utils

    before = modeling_utils.HF_ENABLE_PARALLEL_LOADING
    if wanted and "HF_ENABLE_PARALLEL_LOADING" not in os.environ:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = True
    try:
        yield
    finally:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = before


def _check_files(checkpoint: Checkpoint, sources: list[str], denoisers: dict[str, Any]) -> None:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if len(sources) != len(denoisers):
        raise RequestError(f"names {len(sources)} of them; give a file for each of {', '.join(denoisers)}", _FILES)
    for found in denoisers.values():
        if not any(base.__name__ in SINGLE_FILE_LOADABLE_CLASSES for base in found.__mro__):
            raise RequestError(f"diffusers cannot read a {found.__name__} from a single file; drop it", _FILES)
    for source in sources:
        if not source.endswith((".safetensors", ".gguf")):
            raise RequestError(f"{source} is not a .safetensors or .gguf file; give one", _FILES)
        if not os.path.isfile(os.path.expanduser(source)) and not hub_file(source):
            raise RequestError(f"{source} is not a file; give one, or OWNER/REPOSITORY/FILE on the hub", _FILES)
        if source.endswith(".gguf"):
            if cure := cure_for("quant", "gguf"):
                raise RequestError(f"needs gguf; {cure}", _FILES)
            if checkpoint.options.quantization:
                raise RequestError("a GGUF file is quantized already; drop it", "quantization")


def _from_file(checkpoint: Checkpoint, name: str, found: Any, source: str, dtype: torch.dtype) -> Any:
    quantizer = diffusers.GGUFQuantizationConfig(compute_dtype=dtype) if source.endswith(".gguf") else None
    config = _folder(checkpoint, name)
    try:
        denoiser = found.from_single_file(_file(source), config=config, dtype=dtype, quantization_config=quantizer)
        if missing := [key for key, weight in denoiser.named_parameters() if weight.is_meta]:
            raise ValueError(f"it lacks {missing[0]}")
    except Exception as error:
        cure = f"give a file of weights for this model's {found.__name__}"
        raise ModelError(f"cannot load {source} as the {name} ({one_line(error, 200)}); {cure}") from error
    return denoiser


def _folder(checkpoint: Checkpoint, name: str) -> str:
    return str(checkpoint.folder / name if (checkpoint.folder / name).is_dir() else checkpoint.folder)


def _file(source: str) -> str:
    return str(hub.hf_hub_download(*place)) if (place := hub_file(source)) else os.path.expanduser(source)
