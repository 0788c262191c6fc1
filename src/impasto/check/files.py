"""Writes the bundled model's denoiser as a quantized file in ComfyUI's format, and a LoRA for it."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

_LARGEST_FP8, _LARGEST_FP4 = 448.0, 6.0
_ROTATION = {"convrot": True, "convrot_groupsize": 16}
# For each format: ComfyUI's description of a layer, comfy-kitchen's layout and its settings, and the value that
# the peak of the layer's input is scaled to, if the format has a static input scale.
_FORMATS: dict[str, tuple[Mapping[str, object], str, Mapping[str, object], float | None]] = {
    "int8": (
        {"format": "int8_tensorwise"} | _ROTATION,
        "TensorWiseINT8Layout",
        dict(_ROTATION, per_channel=True),
        None,
    ),
    "fp8": ({"format": "float8_e4m3fn"}, "TensorCoreFP8Layout", {}, _LARGEST_FP8),
    "nvfp4": ({"format": "nvfp4"}, "TensorCoreNVFP4Layout", {}, _LARGEST_FP8 * _LARGEST_FP4),
}
_LORA_RANK, _LORA_SIZE = 4, 0.12


def block_layers(denoiser: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """Return the attention and feed-forward linear layers by path. Published files quantize only these."""
    return {
        path: layer
        for path, layer in denoiser.named_modules()
        if isinstance(layer, torch.nn.Linear) and "blocks." in path and "norm" not in path
    }


def write_quantized(file: Path, denoiser: torch.nn.Module, file_format: str, input_peaks: dict[str, float]) -> None:
    """Write the denoiser's weights, quantizing each layer in `input_peaks`, which has its input's peak magnitude."""
    from comfy_kitchen.tensor import QuantizedTensor

    description, layout, settings, input_range = _FORMATS[file_format]
    state = {key: tensor.float().cpu() for key, tensor in denoiser.state_dict().items()}
    for path, peak in input_peaks.items():
        tensors = dict(QuantizedTensor.from_float(state[f"{path}.weight"], layout, **settings).state_dict("weight"))
        if input_range:
            tensors["input_scale"] = torch.tensor(peak / input_range)
        tensors["comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
        state |= {f"{path}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(state, file)


def write_and_merge_lora(file: Path, denoiser: torch.nn.Module) -> None:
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
