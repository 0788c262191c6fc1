"""Parses the quantization formats of weight files, and groups each weight's codes with its scales."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from impasto.models.formats.files import E8M0, FileTensor, TensorFile

_FP8 = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
_DESCRIPTION = "comfy_quant"
_HEADER_DESCRIPTIONS = "_quantization_metadata"
_OLD_MARKER = "scaled_fp8"
_DENOISER_PREFIX = "model.diffusion_model."  # layer names in the header's descriptions may omit it
_OLD_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
# Keys that any format's description (ComfyUI's JSON for a layer) may have. They do not affect what the codes mean.
_COMMON_KEYS = ("format", "orig_dtype", "orig_shape", "per_row", "full_precision_matrix_mult")


@dataclass(frozen=True)
class Part:
    """An auxiliary tensor of a quantization format, such as a scale or a zero point."""

    field: str  # its name in the `Params` of comfy-kitchen's layout
    names: tuple[str, ...]  # its key suffixes in files
    row_axis: int | None = None  # the axis that has an entry for each row of the weight
    dtype: torch.dtype | None = torch.float32  # None for the layer's compute dtype
    required: bool = True
    block: int = 0  # how many columns share an entry, if the entries are in cuBLAS's tiled order


@dataclass(frozen=True)
class Format:
    """One of ComfyUI's quantization formats, and the comfy-kitchen layout that computes with it."""

    layout: str
    codes: torch.dtype
    bits: int
    parts: tuple[Part, ...]
    settings: tuple[str, ...] = ()  # keys of the description that are parameters of the layout
    fixed: Mapping[str, object] = field(default_factory=dict)  # optional keys, and the only value allowed


_SCALE, _ROW_SCALE = Part("scale", ("weight_scale",)), Part("scale", ("weight_scale",), row_axis=0)
_GROUP_SCALE = Part("scale", ("weight_scale",), row_axis=1, dtype=None)
_GROUPED = (
    Part("scale", ("weight_s_rel",), row_axis=0, dtype=torch.float8_e4m3fn),
    Part("s_channel", ("weight_s_channel",), row_axis=0),
    Part("correction", ("weight_correction",), row_axis=1, required=False),
    Part("codebook", ("weight_codebook",), required=False),
)
_NVFP4 = (Part("scale", ("weight_scale_2",)), Part("block_scale", ("weight_scale",), 0, torch.float8_e4m3fn, block=16))
_MXFP8 = (Part("scale", ("weight_scale",), 0, E8M0, block=32),)
_AWQ = (_GROUP_SCALE, Part("zeros", ("weight_zeros", "weight_zero"), row_axis=1, dtype=None))
_SVDQUANT = (
    _GROUP_SCALE,
    Part("proj_down", ("weight_proj_down", "proj_down"), dtype=None),
    Part("proj_up", ("weight_proj_up", "proj_up"), row_axis=0, dtype=None),
    Part("smooth_factor", ("weight_smooth_factor", "smooth_factor"), dtype=None),
)
_ROTATED = {"convrot": True}

INT8, GGUF = "int8_tensorwise", "gguf"
FORMATS = {
    **{name: Format("TensorCoreFP8Layout", dtype, 8, (_SCALE,)) for dtype, name in _FP8.items()},
    INT8: Format("TensorWiseINT8Layout", torch.int8, 8, (_ROW_SCALE,), ("convrot", "convrot_groupsize")),
    "nvfp4": Format("TensorCoreNVFP4Layout", torch.uint8, 4, _NVFP4, fixed={"group_size": 16}),
    "mxfp8": Format("TensorCoreMXFP8Layout", torch.float8_e4m3fn, 8, _MXFP8, fixed={"group_size": 32}),
    "convrot_w4a4": Format(
        "TensorCoreConvRotW4A4Layout",
        torch.int8,
        4,
        (_ROW_SCALE,),
        ("convrot_groupsize", "quant_group_size", "linear_dtype"),
        _ROTATED,
    ),
    **{
        name: Format("AsymW4A8Int8Layout", torch.int8, bits, _GROUPED, ("group_size", "convrot_groupsize"), _ROTATED)
        for name, bits in (("asym_w4a8_int8", 4), ("w6a8_int8", 6))
    },
    "awq_w4a16": Format("TensorCoreAWQW4A16Layout", torch.int8, 4, _AWQ, ("group_size",)),
    "svdquant_w4a4": Format("TensorCoreSVDQuantW4A4Layout", torch.int8, 4, _SVDQUANT, ("act_unsigned",)),
}
# Optional in every format: the scale at which to quantize the layer's input, and a factor for each input channel.
INPUT_PARTS = (
    Part("input_scale", ("input_scale",), required=False),
    Part("pre_quant_scale", ("pre_quant_scale",), dtype=None, required=False),
)


@dataclass(frozen=True)
class StoredWeight:
    """A tensor of a model as a file stores it, quantized or not."""

    shape: tuple[int, ...]  # once it is dequantized
    data: FileTensor
    format: str | None = None
    parts: Mapping[str, FileTensor] = field(default_factory=dict)  # by `Part.field`
    settings: Mapping[str, object] = field(default_factory=dict)
    weight_only: bool = False  # the file asks that the layer's input is not quantized

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + sum(part.nbytes for part in self.parts.values())


def stored_weights(file: TensorFile) -> dict[str, StoredWeight]:
    """Group all the file's tensors into weights. Raise ValueError for an unsupported format."""
    tensors = {_current_name(key): tensor for key, tensor in file.tensors.items()}
    descriptions = _descriptions(tensors, file.metadata)
    markers = [tensors.pop(key) for key in list(tensors) if key.rpartition(".")[2] == _OLD_MARKER]
    weight_only = any(marker.shape == (2,) for marker in markers)  # how ComfyUI's older fp8 layout says so
    weights = {}
    for key in [key for key in tensors if key.endswith(".weight")]:
        layer, data = key.removesuffix(".weight"), tensors[key]
        if layer in descriptions:
            weights[key] = _quantized(layer, tensors, descriptions.pop(layer))
        elif data.dtype in _FP8 and f"{layer}.weight_scale" in tensors:
            description = {"format": _FP8[data.dtype], "full_precision_matrix_mult": weight_only}
            weights[key] = _quantized(layer, tensors, description)
        elif data.dtype.is_floating_point and (markers or data.dtype in _FP8):
            tensors.pop(f"{layer}.input_scale", None)  # unused, as this layer's input is not quantized
            if scale := tensors.pop(f"{layer}.weight_scale", None):
                weights[key] = StoredWeight(data.shape, _scaled(layer, tensors.pop(key), scale))
        elif not (data.dtype.is_floating_point or data.gguf_type):
            raise ValueError(f"{key} is {_name(data.dtype)}, and no {_DESCRIPTION} says how it was quantized")
    if descriptions:
        raise ValueError(f"it describes the quantization of {next(iter(descriptions))}, and has no such weight")
    return weights | {key: _plain(data) for key, data in tensors.items()}


def _plain(data: FileTensor) -> StoredWeight:
    if data.gguf_type:
        return StoredWeight(data.shape, data, GGUF, settings={"gguf_type": data.gguf_type})
    if data.dtype in _FP8 and len(data.shape) == 2:
        one = FileTensor((), torch.float32, lambda: torch.ones(()))
        return StoredWeight(data.shape, data, _FP8[data.dtype], {"scale": one})
    return StoredWeight(data.shape, data)


def _scaled(layer: str, data: FileTensor, scale: FileTensor) -> FileTensor:
    """Return a tensor that is multiplied by its scale when read, for a weight that does not stay quantized."""
    if math.prod(scale.shape) != 1:
        raise ValueError(f"the scale of {layer} has the shape {list(scale.shape)}, where one number is expected")
    return FileTensor(data.shape, torch.float32, lambda: data.read().float() * scale.read().float().reshape(()))


def _quantized(layer: str, tensors: dict[str, FileTensor], description: dict[str, Any]) -> StoredWeight:
    """Validate a layer against its description, and move its tensors out of `tensors` into a weight."""
    name, data = description.get("format"), tensors.pop(f"{layer}.weight")
    if not isinstance(name, str) or (layout := FORMATS.get(name)) is None:
        raise ValueError(f"{layer} is in the format {name}, and the supported ones are {', '.join(FORMATS)}")
    for key, value in description.items():
        if key not in (*_COMMON_KEYS, *layout.settings) and value != layout.fixed.get(key, False):
            raise ValueError(f"{layer} has {key}: {json.dumps(value)}, which is not understood for {name}")
    if data.dtype in _FP8 and len(data.shape) != 2 and (scale := tensors.pop(f"{layer}.weight_scale", None)):
        tensors.pop(f"{layer}.input_scale", None)
        return StoredWeight(data.shape, _scaled(layer, data, scale))  # such as a convolution's
    if data.dtype not in (layout.codes, torch.uint8) or len(data.shape) != 2:
        raise ValueError(f"{layer}.weight is {_name(data.dtype)} of the shape {list(data.shape)}, which is not {name}")
    parts = {}
    for part in (*layout.parts, *INPUT_PARTS):
        if found := next((key for suffix in part.names if (key := f"{layer}.{suffix}") in tensors), None):
            parts[part.field] = tensors.pop(found)
        elif part.required:
            raise ValueError(f"{layer} is {name}, and has no {part.names[0]}")
    shape = tuple(description.get("orig_shape") or (data.shape[0], data.shape[1] * 8 // layout.bits))
    settings = {key: description[key] for key in layout.settings if key in description}
    return StoredWeight(shape, data, name, parts, settings, bool(description.get("full_precision_matrix_mult")))


def _descriptions(tensors: dict[str, FileTensor], metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Return each quantized layer's description, from the header or from a tensor, which is popped from `tensors`."""
    found = {}
    for layer, entry in _json_object(metadata.get(_HEADER_DESCRIPTIONS, "{}"), "its header").get("layers", {}).items():
        layer = layer if f"{layer}.weight" in tensors else _DENOISER_PREFIX + layer
        found[layer] = entry if isinstance(entry, dict) else {"format": entry}
    for key in [key for key in tensors if key.endswith(f".{_DESCRIPTION}")]:
        text = tensors.pop(key).read().view(torch.uint8).numpy().tobytes()
        found[key.rpartition(".")[0]] = _json_object(text, key)
    return {layer: entry.pop("params", {}) | entry for layer, entry in found.items()}


def _json_object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError(f"the description of the quantization in {where} is not a JSON object") from None


def _current_name(key: str) -> str:
    layer, dot, name = key.rpartition(".")
    return layer + dot + _OLD_NAMES.get(name, name)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
