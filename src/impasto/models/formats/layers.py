"""Linear and embedding layers whose weights stay quantized."""

from collections.abc import Mapping, Sequence
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen.backends.eager.quantization import DTYPE_TO_CODE
from comfy_kitchen.tensor import QuantizedTensor
from torch.nn import functional

from impasto.models.formats.quantized import Quantized
from impasto.models.formats.stored import GGUF, INT8

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# These formats multiply in low precision only if the input is quantized too, which needs a recent NVIDIA GPU.
_TAKE_QUANTIZED_INPUT = ("float8_e4m3fn", "nvfp4", "mxfp8")
_WEIGHT_ONLY = ("float8_e5m2", GGUF)
# Without AVX-512 VNNI, torch multiplies int8 in a plain loop, some 30 times slower than float32.
_CPU_MULTIPLIES_INT8 = torch.cpu._is_vnni_supported()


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

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.quantized
        if "pre_quant_scale" in weight.parts:
            input = input * weight.parts["pre_quant_scale"].to(input.dtype)
        bias = None if self.bias is None else self.bias.to(input.dtype)
        if self.weight_only or self.format in _WEIGHT_ONLY or input.device.type == "mps" or not input.numel():
            return _dequantized_linear(input, weight, bias)
        if self.format == INT8:
            return _int8_linear(input, weight, bias)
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


def _int8_linear(input: torch.Tensor, weight: Quantized, bias: torch.Tensor | None) -> torch.Tensor:
    rotated, group = weight.settings.get("convrot", False), weight.settings.get("convrot_groupsize", 256)
    kitchen, scale = torch.ops.comfy_kitchen, weight.parts["scale"]
    if not input.is_cpu:
        dtype = DTYPE_TO_CODE[input.dtype]
        output: torch.Tensor = kitchen.int8_linear(input.contiguous(), weight.codes, scale, bias, dtype, rotated, group)
        return output
    # The same arithmetic step by step, because on a CPU int8_linear copies the weight per call and always uses int8.
    rows = input.reshape(-1, input.shape[-1])
    codes, scales = (
        kitchen.quantize_int8_convrot_weight(rows, group) if rotated else kitchen.quantize_int8_rowwise(rows)
    )
    if _CPU_MULTIPLIES_INT8:
        sums = comfy_kitchen.mm_int8(codes, weight.codes.T).float()
    else:
        sums = functional.linear(codes.float(), weight.codes.float())  # exact up to 2 ** 24
    output = sums.mul_(scales).mul_(scale.T).to(input.dtype).reshape(*input.shape[:-1], -1)
    return output if bias is None else output.add_(bias)
