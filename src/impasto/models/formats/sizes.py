"""The memory that a component's weights take once loaded, worked out without loading them."""

import os

import torch

from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.transforms.quantization import method_of
from impasto.options import ModelOptions


def loaded_sizes(
    checkpoint: Checkpoint, options: ModelOptions, name: str, skeleton: torch.nn.Module, dtype: torch.dtype
) -> dict[str, int]:
    """The bytes of each parameter of a component, by the parameter's name, counting quantization and weight files."""
    values = {key: weight.numel() for key, weight in skeleton.named_parameters()}
    widths: dict[str, float] = dict.fromkeys(values, dtype.itemsize)
    denoisers = list(parts_for(checkpoint, "denoiser"))
    if name in denoisers and (method := method_of(options)):
        linears = [path for path, layer in skeleton.named_modules() if isinstance(layer, torch.nn.Linear)]
        widths |= {f"{path}.weight": method.width for path in linears}
    elif name in denoisers and options.transformer_weights_path:
        file = os.path.expanduser(options.transformer_weights_path[denoisers.index(name)])
        if file.endswith(".gguf") and os.path.isfile(file):
            widths = dict.fromkeys(values, os.path.getsize(file) / sum(values.values()))
    return {key: int(count * widths[key]) for key, count in values.items()}
