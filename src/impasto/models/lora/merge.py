"""Merges a LoRA into the weights of the linear layers where that is faithful.

A merge is made once and never undone. For a request with another scale, the layer adds the update times the difference
to its output, so nothing drifts and no second copy of the weights is needed.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch.nn import Module

from impasto.models.lora.layers import Change, adds_to_output

MERGED = "merged"

_MIN_SURVIVING_SHARE = 0.99  # of an update, after the sum is rounded to the weight's precision
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def own_weights(modules: Mapping[str, Module], names: Iterable[str]) -> set[int]:
    """Return the ids of the named components' parameters, except those that several layers share."""
    layers = {layer for root in modules.values() for layer in root.modules()}
    users = Counter(id(weight) for layer in layers for weight in layer._parameters.values())
    return {id(weight) for name in names for weight in modules[name].parameters() if users[id(weight)] == 1}


@torch.inference_mode(False)
@torch.no_grad()
def merge(layer: Module, parameter: str, change: Change, scale: float, writable: set[int]) -> str:
    """Add a change to a parameter in place. Return MERGED, or else what rules that out, as words for such layers."""
    if not adds_to_output(layer, parameter):
        return "not linear"
    if change.gain is not None:
        return "DoRA"  # its update is a function of the base weight
    weight = layer._parameters.get(parameter)
    if weight is None and parameter == "bias":
        return "without a bias"
    if type(weight) is not torch.nn.Parameter or weight.dtype not in _FLOATS:
        return "quantized"  # quantizing again would add an error as large as the first, to the base model too
    if id(weight) not in writable:
        return "with shared weights"
    base = weight.float()
    update = copy.deepcopy(change.update).float().matrix().reshape(weight.shape) * scale
    exact = base + update
    rounded = exact.to(weight.dtype)
    error = rounded - exact
    # An update below half a unit in the last place is rounded away, so the error points against it.
    if not -(error * update).sum() <= (1 - _MIN_SURVIVING_SHARE) * update.square().sum():
        return "where rounding would lose the update"
    if not error.norm() <= torch.finfo(weight.dtype).eps * base.norm():
        return "where rounding would lose the base weight"
    weight.copy_(rounded)
    return MERGED
