"""Writes the bundled model's denoiser as a quantized file in ComfyUI's format, and a LoRA for it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

# Takes a weight and the largest magnitude in its layer's input. Gives the layer's description, and its tensors.
Quantizer = Callable[[torch.Tensor, float], tuple[dict[str, Any], dict[str, torch.Tensor]]]

_LARGEST_FP8, _LARGEST_FP4 = 448.0, 6.0
_ROTATION_GROUP = 16
_LORA_RANK, _LORA_SIZE = 4, 0.12


def block_layers(denoiser: Any) -> dict[str, Any]:
    """The linear layers of attention and feed-forward, which are those that published files quantize."""
    return {
        path: layer
        for path, layer in denoiser.named_modules()
        if isinstance(layer, torch.nn.Linear) and "blocks." in path and "norm" not in path
    }


def write_quantized(file: Path, denoiser: Any, quantize: Quantizer, input_peaks: dict[str, float]) -> None:
    """Quantize the layers that `input_peaks` names."""
    state = {key: tensor.float().cpu() for key, tensor in denoiser.state_dict().items()}
    for path, peak in input_peaks.items():
        description, tensors = quantize(state[f"{path}.weight"], peak)
        tensors["comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
        state |= {f"{path}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(state, file)


def rotated_int8(weight: torch.Tensor, peak: float) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    small = _by_kitchen(
        weight, "TensorWiseINT8Layout", per_channel=True, convrot=True, convrot_groupsize=_ROTATION_GROUP
    )
    return {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": _ROTATION_GROUP}, small


def scaled_fp8(weight: torch.Tensor, peak: float) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    input_scale = torch.tensor(peak / _LARGEST_FP8)
    return {"format": "float8_e4m3fn"}, _by_kitchen(weight, "TensorCoreFP8Layout") | {"input_scale": input_scale}


def nvfp4(weight: torch.Tensor, peak: float) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    input_scale = torch.tensor(peak / (_LARGEST_FP8 * _LARGEST_FP4))
    return {"format": "nvfp4"}, _by_kitchen(weight, "TensorCoreNVFP4Layout") | {"input_scale": input_scale}


def _by_kitchen(weight: torch.Tensor, layout: str, **settings: Any) -> dict[str, torch.Tensor]:
    from comfy_kitchen.tensor import QuantizedTensor

    return dict(QuantizedTensor.from_float(weight, layout, **settings).state_dict("weight"))


def write_and_merge_lora(file: Path, denoiser: Any) -> None:
    """Write a random LoRA, and add its product to the denoiser's weights."""
    generator = torch.Generator().manual_seed(0)
    state: dict[str, torch.Tensor] = {}
    for path, layer in block_layers(denoiser).items():
        if path.endswith(("to_q", "to_v")):
            down = _LORA_SIZE * torch.randn(_LORA_RANK, layer.in_features, generator=generator)
            up = _LORA_SIZE * torch.randn(layer.out_features, _LORA_RANK, generator=generator)
            state |= {f"transformer.{path}.lora_A.weight": down, f"transformer.{path}.lora_B.weight": up}
            layer.weight.data = (layer.weight.data.float().cpu() + up @ down).to(layer.weight)
    safetensors.torch.save_file(state, file)
