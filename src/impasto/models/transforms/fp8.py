"""Matrix products in 8-bit floats, through torchao: weights are converted once, and activations at every call."""

from typing import Any

import torch

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import layers_of
from impasto.models.precision import dit_precision

METHOD = "fp8-matmul"

_FIELD = "quantization"
_OLDEST_GPU = (8, 9)
_MULTIPLE = 16  # of a layer's sizes, for the kernels
_LEAST_SCALE = 1e-12  # a row of zeros would otherwise be divided by zero


def check(checkpoint: Checkpoint, device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        raise RequestError(f"{METHOD} needs an NVIDIA GPU from Ada or Hopper on, and {device} is none; use fp8", _FIELD)
    if (precision := dit_precision(checkpoint, checkpoint.options, device, weight_bytes=0)) != "bf16":
        raise RequestError(f"{METHOD} needs dit_precision bf16, not {precision}; set that, or use fp8", _FIELD)


def quantize(name: str, denoiser: Any, device: torch.device) -> None:
    """The layers that lead into the blocks and out of them stay, as they cost little and their errors weigh most."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    scheme = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), activation_value_lb=_LEAST_SCALE, set_inductor_config=False
    )
    layers: list[Any] = [layer for block in layers_of(denoiser) for layer in block.modules() if _suits(layer)]
    if not layers:
        raise RequestError(f"the {name} has no blocks with layers that {METHOD} applies to; use fp8", _FIELD)
    for layer in layers:
        home = layer.weight.device
        quantize_(layer.to(device), scheme)  # one at a time, so that a model which fits only afterwards does
        layer.to(home)


def _suits(layer: torch.nn.Module) -> bool:
    if not isinstance(layer, torch.nn.Linear) or layer.weight.dtype != torch.bfloat16:
        return False
    return not any(size % _MULTIPLE for size in layer.weight.shape)
