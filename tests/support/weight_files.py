"""Writes weight files as ComfyUI's users have them, and dequantizes them without the code under test."""

import contextlib
import functools
import io
import json
import math
from unittest import mock

import convert_to_quant
import gguf
import numpy as np
import safetensors.torch
import torch

import tiny
from helpers import stock

# Arguments of convert-to-quant, the tool that the published files are made with.
LAYOUTS = {
    "fp8": dict(input_scale=True),
    "int8": dict(int8=True, scaling_mode="tensor"),
    "rotated-int8": dict(int8=True, scaling_mode="row", convrot=True, convrot_group_size=16),
    "nvfp4": dict(nvfp4=True),
    "mxfp8": dict(mxfp8=True),
}
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def output_of(pipe, family, **more):
    if family not in tiny.MODULAR_CALLS:
        return stock(pipe, 1, **tiny.CALLS[family], **more)
    state = pipe(generator=torch.Generator().manual_seed(1), output_type="pil", **tiny.ALL_CALLS[family], **more)
    return [np.asarray(state.get(name)[0]) for name in ("images", "videos", "audio") if state.get(name) is not None]


def bytes_of(module):
    return sum(weight.nbytes for weight in module.parameters())


def retrained(module):
    """Perturb a module's weights and return its state dict, so that a test notices if its file is ignored."""
    torch.manual_seed(1)
    for weight in module.parameters():
        weight.data = weight.data + 0.05 * torch.randn_like(weight)
    return module.state_dict()


def write(file, state, prefix="", metadata=None):
    safetensors.torch.save_file({prefix + k: t.contiguous().clone() for k, t in state.items()}, file, metadata)
    return file


def read(file, prefix=""):
    return {key.removeprefix(prefix): t.clone() for key, t in safetensors.torch.load_file(file).items()}


def write_quantized(file, state, layout, prefix="", **settings):
    plain = write(file.with_name(f"plain-{file.name}"), state, prefix)
    settings = dict(simple=True, device="cpu", calib_samples=8, manual_seed=0) | LAYOUTS[layout] | settings
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    no_gpu = mock.patch("torch.cuda.is_available", return_value=False)  # for nvfp4 and mxfp8, it ignores `device`
    with quiet[0], quiet[1], no_gpu, mock.patch("gc.collect"):  # convert-to-quant calls gc.collect for each tensor
        convert_to_quant.quantize(str(plain), str(file), comfy_quant=True, **settings)
    plain.unlink()
    return file


def described(**description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def dequantized(stored):
    """Return the state dict in float32, following the published definition of each format."""
    state = dict(stored)
    for layer in [key.removesuffix(".comfy_quant") for key in stored if key.endswith(".comfy_quant")]:
        description = json.loads(bytes(state.pop(f"{layer}.comfy_quant").tolist()))
        codes, scale = state[f"{layer}.weight"], state.pop(f"{layer}.weight_scale")
        state.pop(f"{layer}.input_scale", None)
        if description["format"] == "nvfp4":
            values = _FP4_VALUES[torch.stack([codes >> 4, codes & 15], dim=-1).flatten(1).long()]
            weight = values * _block_scales(scale.float(), values, 16) * state.pop(f"{layer}.weight_scale_2")
        elif description["format"] == "mxfp8":
            weight = codes.float() * _block_scales(2 ** (scale.float() - 127), codes, 32)
        else:
            weight = codes.float() * scale
        if description.get("convrot"):
            size = description["convrot_groupsize"]
            weight = (weight.unflatten(1, (-1, size)) @ hadamard(size)).flatten(1)
        rows, columns = description.get("orig_shape", weight.shape)
        state[f"{layer}.weight"] = weight[:rows, :columns]
    return state


def hadamard(size):
    """The regular Hadamard matrix of ConvRot, which is its own inverse."""
    smallest = (1 - 2 * torch.eye(4).flip(0)) / 2
    return functools.reduce(torch.kron, [smallest] * round(math.log(size, 4)))


def _block_scales(tiled, values, block):
    """Return a scale for each value. cuBLAS keeps them in tiles of 128 rows and 4 columns."""
    row, column = torch.arange(values.shape[0])[:, None], torch.arange(values.shape[1]) // block
    tile = row // 128 * math.ceil(values.shape[1] / block / 4) + column // 4
    return tiled.flatten()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4]


def write_gguf(file, architecture, state, kind="Q8_0"):
    """Write a GGUF file. Return the values that it holds, as the gguf package unpacks them."""
    writer, kind, values = gguf.GGUFWriter(file, architecture), gguf.GGMLQuantizationType[kind], dict(state)
    for name, weight in state.items():
        if weight.ndim == 2 and weight.shape[1] % 32 == 0:
            packed = gguf.quantize(weight.numpy(), kind)
            writer.add_tensor(name, packed, raw_dtype=kind)
            values[name] = torch.from_numpy(gguf.dequantize(packed, kind))
        else:
            writer.add_tensor(name, weight.numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return values
