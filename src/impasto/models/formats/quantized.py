"""Weights that stay quantized in memory, and the layers that compute with them. comfy-kitchen does the arithmetic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import torch
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedTensor, get_layout_class, register_layout_class
from torch.nn import functional

from impasto.compilation.int8 import packed
from impasto.compilation.int8.linear import NO_ROTATION, PACKED, Kernels, int8_linear
from impasto.models.formats.stored import FORMATS, GGUF, INPUT_PARTS, INT8, Format, Part, StoredWeight
from impasto.utils.kitchen import comfy_kitchen

ROTATION_GROUPS = (256, 64, 16, 4)  # the sizes of a regular Hadamard matrix, the best first
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# These formats multiply in low precision only if the input is quantized too, which needs a recent NVIDIA GPU.
_TAKE_QUANTIZED_INPUT = ("float8_e4m3fn", "nvfp4", "mxfp8")
_WEIGHT_ONLY = ("float8_e5m2", GGUF)


class _GGUFLayout:
    """A comfy-kitchen layout for GGUF blocks. It unpacks them with diffusers' code, which runs on any device."""

    @dataclass(frozen=True)
    class Params(BaseLayoutParams):  # type: ignore[misc]
        """The settings of one GGUF weight."""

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
            indices = functional.pad(indices, (0, -count % block))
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


class _QuantizedLayer(torch.nn.Module):
    """A layer that holds a quantized weight as plain parameters, which offload, sleep and torch.compile can handle.

    The parameters are viewed as integers, so that casting the module to another dtype leaves them alone.
    """

    format: str
    settings: Mapping[str, object]
    weight_only: bool
    _shape: tuple[int, ...]
    _dtypes: dict[str, torch.dtype]  # of the codes and of each part

    @property
    def quantized(self) -> Quantized:
        return self._stored

    @property
    def _stored(self) -> Quantized:
        parts = {name: getattr(self, name).view(dtype) for name, dtype in self._dtypes.items()}
        return Quantized(self.format, self._shape, parts.pop("codes"), parts, self.settings, self.weight_only)

    @property
    def quantizes_input(self) -> bool:
        """Whether the layer may quantize its input. For some formats, the device decides whether it does."""
        return isinstance(self, torch.nn.Linear) and not self.weight_only and self.format not in _WEIGHT_ONLY

    @property
    def dtype(self) -> torch.dtype:
        return self.get_parameter("dtype_marker").dtype

    @property
    def weight(self) -> torch.Tensor:
        """The weight for code that reads it directly. It has the layer's shape and dtype, and dequantizes on use."""
        weight = self.quantized
        return weight.dequantize(self.dtype) if "pre_quant_scale" in weight.parts else weight.tensor(self.dtype)


class QuantizedLinear(_QuantizedLayer, torch.nn.Linear):  # type: ignore[override]
    """A linear layer that multiplies in its weight's format where the device can, and else dequantizes at each call."""

    kernels = Kernels()  # of an int8 layer

    @property
    def quantized(self) -> Quantized:
        weight = self._stored
        if self.kernels.matmul != PACKED:
            return weight
        return replace(weight, codes=packed.unpack_matrix(weight.codes, *weight.shape))

    @property
    def rotation_group(self) -> int:
        """The number of inputs that an int8 layer rotates together."""
        size = (
            self.settings.get("convrot_groupsize", ROTATION_GROUPS[0]) if self.settings.get("convrot") else NO_ROTATION
        )
        return cast(int, size)

    def use_kernels(self, kernels: Kernels) -> None:
        """Set the kernels of an int8 layer. Packing replaces its codes, and cannot be undone."""
        if kernels.matmul == PACKED:
            self.codes = frozen(packed.pack_matrix(self._stored.codes, self))
            self._dtypes = self._dtypes | {"codes": self.codes.dtype}
        self.kernels = kernels

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self._stored
        if "pre_quant_scale" in weight.parts:
            input = input * weight.parts["pre_quant_scale"].to(input.dtype)
        bias = None if self.bias is None else self.bias.to(input.dtype)
        if not self.quantizes_input or input.device.type == "mps" or not input.numel():
            return _dequantized_linear(input, self.quantized, bias)
        if self.format == INT8:
            return int8_linear(input, weight.codes, weight.parts["scale"], bias, self.rotation_group, self.kernels)
        if self.format not in _TAKE_QUANTIZED_INPUT:
            return functional.linear(input, weight.tensor(input.dtype), bias)
        # The input's scale must be static: a dynamic one would make a request's output depend on its batch.
        has_scale = self.format == "mxfp8" or "input_scale" in weight.parts
        if not (has_scale and input.is_cuda and weight.layout.supports_fast_matmul()):
            return _dequantized_linear(input, weight, bias)
        rows = input.reshape(-1, self.in_features)
        rows = QuantizedTensor.from_float(rows, weight.layout.__name__, scale=weight.parts.get("input_scale"))
        return functional.linear(rows, weight.tensor(input.dtype), bias).reshape(*input.shape[:-1], -1)


class QuantizedEmbedding(_QuantizedLayer, torch.nn.Embedding):  # type: ignore[override]
    """An embedding table that dequantizes only the rows that are looked up."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.quantized.rows(input.flatten()).dequantize(self.dtype).reshape(*input.shape, self.embedding_dim)


_CLASSES: dict[type, type[_QuantizedLayer]] = {torch.nn.Linear: QuantizedLinear, torch.nn.Embedding: QuantizedEmbedding}


def set_quantized(layers: Sequence[Any], weight: Quantized, dtype: torch.dtype) -> None:
    """Turn layers that share one weight into quantized layers, in place. The weight is copied to host memory."""
    tensors = {"codes": weight.codes, **weight.parts}
    parameters = {name: frozen(t.view(_INTEGERS[t.itemsize]).to("cpu", copy=True)) for name, t in tensors.items()}
    for layer in layers:
        layer.__class__ = _CLASSES[type(layer)]
        del layer._parameters["weight"]
        # An empty first parameter, for code that takes a module's dtype or device from its first parameter.
        marker = {"dtype_marker": frozen(torch.empty(0, dtype=dtype))}
        layer._parameters = marker | layer._parameters | parameters
        layer._dtypes, layer._shape = {name: tensor.dtype for name, tensor in tensors.items()}, weight.shape
        layer.format, layer.settings, layer.weight_only = weight.format, weight.settings, weight.weight_only


def frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


def _dequantized_linear(input: torch.Tensor, weight: Quantized, bias: torch.Tensor | None) -> torch.Tensor:
    values = weight.layout.dequantize(weight.codes, weight.params(input.dtype))
    return functional.linear(input, values[: weight.shape[0], : weight.shape[1]], bias)
