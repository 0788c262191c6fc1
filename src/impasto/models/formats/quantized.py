"""Quantized matrices in memory: reading, quantizing and slicing them. comfy-kitchen does the arithmetic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import comfy_kitchen
import torch
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedTensor, get_layout_class, register_layout_class

from impasto.models.formats.stored import FORMATS, GGUF, INPUT_PARTS, INT8, Format, Part, StoredWeight

ROTATION_GROUPS = (256, 64, 16, 4)  # the sizes of a regular Hadamard matrix, the best first

# Use the kernels that ComfyUI uses, which are the well-tested ones: no Triton, and CUDA kernels only with CUDA 13.
comfy_kitchen.registry.disable("triton")
if int((torch.version.cuda or "0").partition(".")[0]) < 13:
    comfy_kitchen.registry.disable("cuda")


class _GGUFLayout:
    """A comfy-kitchen layout for GGUF blocks. It unpacks them with diffusers' code, which runs on any device."""

    @dataclass(frozen=True)
    class Params(BaseLayoutParams):  # type: ignore[misc]
        gguf_type: str

        def _tensor_fields(self) -> list[str]:
            return []

    @staticmethod
    def dequantize(codes: torch.Tensor, params: Params) -> torch.Tensor:
        import gguf
        from diffusers.quantizers.gguf.utils import dequantize_functions

        kind = gguf.GGMLQuantizationType[params.gguf_type]
        if kind not in dequantize_functions:
            raise ValueError(f"diffusers cannot unpack the GGUF type {kind.name}")
        values, size = gguf.GGML_QUANT_SIZES[kind]
        wide = torch.float32 if params.orig_dtype == torch.float32 else None  # None computes in the scales' float16
        unpacked: torch.Tensor = dequantize_functions[kind](codes.reshape(-1, size), values, size, wide)
        return unpacked.reshape(params.orig_shape).to(params.orig_dtype)


_FORMATS = FORMATS | {GGUF: Format("ImpastoGGUFLayout", torch.uint8, 0, ())}
register_layout_class(_FORMATS[GGUF].layout, _GGUFLayout)


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix: its codes (the low-precision values), and the scales and settings that decode them."""

    format: str
    shape: tuple[int, ...]
    codes: torch.Tensor
    parts: Mapping[str, torch.Tensor]  # by `Part.field`
    settings: Mapping[str, object] = field(default_factory=dict)
    weight_only: bool = False  # the layer's input is never quantized

    @classmethod
    def read(cls, stored: StoredWeight, dtype: torch.dtype) -> Self:
        """Read and validate a stored weight. `dtype` is the layer's compute dtype."""
        assert stored.format is not None
        layout = _FORMATS[stored.format]
        codes = stored.data.read().view(layout.codes)
        parts = {
            part.field: _validated(part, stored.parts[part.field].read(), stored, dtype)
            for part in (*layout.parts, *INPUT_PARTS)
            if part.field in stored.parts
        }
        return cls(stored.format, stored.shape, codes, parts, stored.settings, stored.weight_only)

    @classmethod
    def of(cls, weight: torch.Tensor, method: str) -> Self:
        """Quantize by one of the methods int8-matmul, int8 and fp8, on the weight's device."""
        values, shape = weight.float(), tuple(weight.shape)
        if method == "fp8":
            scale = values.abs().amax().clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
            codes = comfy_kitchen.quantize_per_tensor_fp8(values, scale)
            return cls("float8_e4m3fn", shape, codes, {"scale": scale}, weight_only=True)
        if method == "int8":
            codes, scale = torch.ops.comfy_kitchen.quantize_int8_rowwise(values)
            return cls(INT8, shape, codes, {"scale": scale}, weight_only=True)
        group = next(size for size in ROTATION_GROUPS if shape[1] % size == 0)
        codes, scale = torch.ops.comfy_kitchen.quantize_int8_convrot_weight(values, group)
        return cls(INT8, shape, codes, {"scale": scale}, {"convrot": True, "convrot_groupsize": group})

    @property
    def layout(self) -> Any:
        return get_layout_class(_FORMATS[self.format].layout)

    @property
    def has_rows(self) -> bool:
        """Whether the codes can be sliced by row. A GGUF tensor may have been flattened before it was quantized."""
        return len(self.shape) == 2 and (self.format != GGUF or self.codes.shape[0] == self.shape[0])

    def params(self, dtype: torch.dtype) -> BaseLayoutParams:
        parts = {part.field: self.parts.get(part.field) for part in _FORMATS[self.format].parts}
        return self.layout.Params(**{"scale": None} | parts, **self.settings, orig_dtype=dtype, orig_shape=self.shape)

    def tensor(self, dtype: torch.dtype) -> torch.Tensor:
        """Wrap this matrix in comfy-kitchen's tensor subclass, without copying."""
        tensor: torch.Tensor = QuantizedTensor(self.codes, _FORMATS[self.format].layout, self.params(dtype))
        return tensor

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        values: torch.Tensor = self.tensor(dtype).dequantize()
        return values * self.parts["pre_quant_scale"].to(dtype) if "pre_quant_scale" in self.parts else values

    def rows(self, indices: torch.Tensor) -> Self:
        """Return a copy of these rows, still quantized."""
        layout, parts, count = _FORMATS[self.format], dict(self.parts), len(indices)
        if block := max((part.block for part in layout.parts), default=0):  # these kernels take whole blocks of rows
            indices = torch.nn.functional.pad(indices, (0, -count % block))
        for part in layout.parts:
            if part.block:
                blocks = self.codes.shape[1] * 8 // layout.bits // part.block
                plain = comfy_kitchen.from_blocked(parts[part.field].view(torch.uint8), len(self.codes), blocks)
                parts[part.field] = comfy_kitchen.to_blocked(plain[indices], flatten=False).view(part.dtype)
            elif part.row_axis is not None and part.field in parts and parts[part.field].ndim:
                parts[part.field] = _select(parts[part.field], part.row_axis, indices)
        return replace(self, shape=(count, self.shape[1]), codes=_select(self.codes, 0, indices), parts=parts)


def _select(tensor: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
    raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # torch cannot index every 8-bit float
    return raw.index_select(axis, indices).view(tensor.dtype)


def _validated(part: Part, tensor: torch.Tensor, stored: StoredWeight, dtype: torch.dtype) -> torch.Tensor:
    """Validate a part, and convert it to the layout's dtype and shape. Kernels would read past a short one's end."""
    wanted = part.dtype or dtype
    if tensor.dtype == torch.uint8 and wanted.itemsize == 1:
        tensor = tensor.view(wanted)
    elif wanted.itemsize > 1:
        tensor = tensor.to(wanted, copy=True)
    name, rows, columns = part.names[0], stored.data.shape[0], stored.shape[-1]
    if not tensor.float().isfinite().all():
        raise ValueError(f"its {name} is not finite")
    if part.block:
        fits = tensor.numel() == math.ceil(rows / 128) * 128 * math.ceil(columns / part.block / 4) * 4
    elif stored.format == INT8 and part.field == "scale":
        fits = tensor.numel() == 1 or tensor.shape in ((rows,), (rows, 1))
        tensor = tensor.reshape(-1, 1).expand(rows, 1).contiguous() if fits else tensor
    elif part.row_axis is not None:
        fits = tensor.ndim > part.row_axis and tensor.shape[part.row_axis] == rows
    elif part.field in ("scale", "input_scale"):
        fits = tensor.numel() == 1
        tensor = tensor.reshape(()) if fits else tensor
    else:
        fits = part.field == "codebook" or len(tensor) == columns
    if not fits:
        raise ValueError(f"its {name} has the shape {list(tensor.shape)}, which {stored.format} does not take")
    return tensor
