"""Estimates the memory of a component's loaded weights, without loading or downloading them."""

import math

import torch

from impasto.models.checkpoint import Checkpoint
from impasto.models.components import role_of
from impasto.models.formats.matching import Match, dtype_of, keeps_quantized, tied_names
from impasto.models.formats.replacements import local_matches, weight_sources
from impasto.models.sources import file_size
from impasto.models.transforms.quantization import method_for
from impasto.options import ModelOptions


def loaded_sizes(
    checkpoint: Checkpoint, options: ModelOptions, name: str, skeleton: torch.nn.Module, dtype: torch.dtype
) -> dict[str, int]:
    """Return the size in bytes of each parameter by name, allowing for quantization and weight files."""
    values = {key: weight.numel() for key, weight in skeleton.named_parameters()}
    widths: dict[str, float] = {key: dtype_of(skeleton, key, dtype).itemsize for key in values}
    if (matches := local_matches(checkpoint)) is not None:
        widths |= _stored_widths(skeleton, matches[name]) if name in matches else {}
    elif source := next((source for source in weight_sources(checkpoint) if source.component == name), None):
        widths = dict.fromkeys(values, min(dtype.itemsize, file_size(source.source) / sum(values.values())))
    if method := method_for(options, role_of(name, type(skeleton))):
        widths |= {key: method.width for path in method.layers(skeleton) if widths.get(key := f"{path}.weight")}
    return {key: int(count * widths[key]) for key, count in values.items()}


def _stored_widths(skeleton: torch.nn.Module, found: Match) -> dict[str, float]:
    """Return the bytes per element of the parameters that stay quantized, and 0 for those that the file omits."""
    ties = tied_names(skeleton)
    widths: dict[str, float] = {}
    for key, recipe in found.recipes.items():
        stored = [found.weights[source] for source in recipe.sources]
        if len(stored) == 1 and stored[0].format and keeps_quantized(skeleton, ties[key]):
            widths |= dict.fromkeys(ties[key], stored[0].nbytes / math.prod(stored[0].shape))
    return widths | {key: 0 for key in ties if key.startswith(tuple(f"{path}." for path in found.absent))}
