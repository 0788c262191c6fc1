"""The memory that a component's weights take once loaded, worked out without loading or downloading them."""

import math
import os

import huggingface_hub as hub
import torch

from impasto.models.checkpoint import Checkpoint
from impasto.models.components import role_of
from impasto.models.formats.matching import Match, dtype_of, keeps_quantized, tied_names
from impasto.models.formats.replacements import WeightSource, weight_sources
from impasto.models.sources import hub_file
from impasto.models.transforms.quantization import method_for
from impasto.options import ModelOptions


def loaded_sizes(
    checkpoint: Checkpoint, options: ModelOptions, name: str, skeleton: torch.nn.Module, dtype: torch.dtype
) -> dict[str, int]:
    """The bytes of each parameter of a component, by the parameter's name, counting quantization and weight files."""
    values = {key: weight.numel() for key, weight in skeleton.named_parameters()}
    widths: dict[str, float] = {key: dtype_of(skeleton, key, dtype).itemsize for key in values}
    sources = weight_sources(checkpoint)
    if all(source.is_here for source in sources):
        if found := checkpoint.replacements.components.get(name):
            widths |= _stored_widths(skeleton, found)
    elif source := next((source for source in sources if source.component == name), None):
        widths = dict.fromkeys(values, min(dtype.itemsize, _file_bytes(checkpoint, source) / sum(values.values())))
    if method := method_for(options, role_of(name, type(skeleton))):
        widths |= {f"{path}.weight": method.width for path in method.layers(skeleton)}
    return {key: int(count * widths[key]) for key, count in values.items()}


def _stored_widths(skeleton: torch.nn.Module, found: Match) -> dict[str, float]:
    """The bytes of a value, for the parameters that stay quantized or are left out."""
    ties = tied_names(skeleton)
    widths: dict[str, float] = {}
    for key, recipe in found.recipes.items():
        stored = [found.weights[source] for source in recipe.sources]
        if len(stored) == 1 and stored[0].format and keeps_quantized(skeleton, ties[key]):
            widths |= dict.fromkeys(ties[key], stored[0].nbytes / math.prod(stored[0].shape))
    return widths | {key: 0 for key in ties if key.startswith(tuple(f"{path}." for path in found.absent))}


def _file_bytes(checkpoint: Checkpoint, source: WeightSource) -> int:
    if (place := hub_file(source.source)) is None:
        return os.path.getsize(source.fetch())
    with checkpoint.loading():
        return hub.get_hf_file_metadata(hub.hf_hub_url(*place)).size or 0
