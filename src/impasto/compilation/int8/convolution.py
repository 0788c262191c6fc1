"""int8 convolutions on a CPU, through oneDNN. Weights have a scale for each output, and inputs one for each sample."""

import functools
from typing import Any

import torch
from torch import Tensor

from impasto.compilation.autotune import AutotuneResult, Candidates, autotune_once
from impasto.compilation.int8 import packed

STOCK, INT8 = "stock", "int8"

Convolution = torch.nn.Conv2d | torch.nn.Conv3d

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SIDE_TIMES_CHANNELS = 2**13  # of the input that is timed: networks halve their channels as they double the side
_MIN_SIDE, _MAX_SIDE = 16, 128


def quantize_convolution(layer: Any) -> None:
    """Make a convolution compute in int8. It keeps its weight, for calls in which a LoRA changes it."""
    weight = layer._parameters["weight"].detach().float()
    scales = scales_of_weight(weight)
    codes = (weight / scales).round().to(torch.int8).contiguous()
    geometry = list(layer.stride), list(layer.padding), list(layer.dilation)
    blocked = torch.ops.onednn.qconv_prepack(codes, scales.flatten(), 1.0, packed.ZERO_POINT, *geometry, 1, None)
    layer.register_buffer("int8_handle", packed.register(blocked, owner=layer), persistent=False)
    # As integers, so that casting the module leaves them alone.
    layer.register_buffer("int8_scales", scales.flatten().view(torch.int32), persistent=False)
    # Below `forward`, where a subclass such as a causal convolution has already padded its input.
    layer._conv_forward = functools.partial(_convolve, layer)
    layer.quantizes_input = True


def scales_of_weight(weight: Tensor) -> Tensor:
    """Return the value of one int8 step for each output channel."""
    return _per_item(weight.abs(), torch.amax).float().clamp(min=1e-30) / 127


def scales_of_input(input: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value of one int8 step for each sample, and the sample's zero point."""
    # The range includes zero, which the padding needs. It is asymmetric, as inputs mostly come from a SiLU or a ReLU.
    low, high = _per_item(input, torch.amin).float().clamp(max=0), _per_item(input, torch.amax).float().clamp(min=0)
    scales = ((high - low) / 254).clamp(min=1e-30)
    return scales, (-low / scales).floor() + 1  # never 0, for which oneDNN would pack the weight anew


def autotune_convolution(layer: Convolution) -> AutotuneResult:
    """Check INT8 against STOCK, and time both, for convolutions like this one."""
    weight, geometry = layer.weight, (layer.stride, layer.padding, layer.dilation)
    side = min(max(_SIDE_TIMES_CHANNELS // layer.out_channels, _MIN_SIDE), _MAX_SIDE)
    size = (side, side) if weight.ndim == 4 else (4, side // 2, side // 2)

    def candidates() -> Candidates:
        # Uniform values, at which a kernel whose 16-bit sums saturate gives a wrong result.
        generator = torch.Generator().manual_seed(0)
        input = torch.empty(1, layer.in_channels, *size).uniform_(-1, 1, generator=generator)
        input = input.to(weight.dtype, memory_format=_CHANNELS_LAST[weight.ndim])
        kind: Any = torch.nn.Conv2d if weight.ndim == 4 else torch.nn.Conv3d
        stock, quantized = (
            kind(layer.in_channels, layer.out_channels, layer.kernel_size, *geometry, bias=False, device="meta")
            for _ in range(2)
        )
        values = torch.empty_like(weight).uniform_(-1, 1, generator=generator)
        stock.weight = quantized.weight = torch.nn.Parameter(values, requires_grad=False)
        quantize_convolution(quantized)
        return {STOCK: lambda: stock(input), INT8: lambda: quantized(input)}

    label = f"convolution of {' x '.join(map(str, weight.shape))}"
    return autotune_once(label, candidates, weight.device, (weight.dtype, geometry), quantized=True)


def _convolve(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight is not layer._parameters["weight"] or input.ndim != weight.ndim:
        output: Tensor = type(layer)._conv_forward(layer, input, weight, bias)
        return output
    scales, zero_points = scales_of_input(input)
    # Converting truncates, so the half rounds to the nearest.
    codes = torch.addcmul(zero_points + 0.5, input, 1 / scales).to(
        torch.uint8, memory_format=_CHANNELS_LAST[input.ndim]
    )
    geometry = list(layer.stride), list(layer.padding), list(layer.dilation)
    weights = layer.int8_handle, layer.int8_scales.view(torch.float32), list(weight.shape)
    output = _packed_convolution(codes, scales, zero_points, *weights, bias, *geometry, input.dtype)
    return output


# Written out, since torch 2.5, which an external model's environment may have, cannot infer it from `list[int]`.
_SCHEMA = (
    "(Tensor codes, Tensor scales, Tensor zero_points, Tensor handle, Tensor weight_scales, SymInt[] weight_shape,"
    " Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, ScalarType dtype) -> Tensor"
)


@torch.library.custom_op("impasto::packed_convolution", mutates_args=(), device_types="cpu", schema=_SCHEMA)
def _packed_convolution(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    handle: Tensor,
    weight_scales: Tensor,
    weight_shape: list[int],
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """Convolve each sample apart, since oneDNN takes one scale for its whole input."""
    weights = packed.look_up(handle), weight_scales, torch.zeros(len(weight_scales), dtype=torch.int64)
    settings = None if bias is None else bias.float(), stride, padding, dilation, 1, 1.0, 0
    computed = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    outputs = [
        torch.ops.onednn.qconv_pointwise(sample, float(scale), int(zero), *weights, *settings, computed, "none", [], "")
        for sample, scale, zero in zip(codes.split(1), scales, zero_points.nan_to_num(), strict=True)
    ]
    output: Tensor = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output.to(dtype).contiguous(memory_format=_CHANNELS_LAST[codes.ndim])


def _empty_output(codes: Tensor, *arguments: Any) -> Tensor:
    *_, weight_shape, _, stride, padding, dilation, dtype = arguments
    axes = zip(codes.shape[2:], weight_shape[2:], stride, padding, dilation, strict=True)
    size = [(length + 2 * pad - spacing * (kernel - 1) - 1) // step + 1 for length, kernel, step, pad, spacing in axes]
    shape = codes.shape[0], weight_shape[0], *size
    return torch.empty(shape, dtype=dtype, device=codes.device, memory_format=_CHANNELS_LAST[codes.ndim])


_packed_convolution.register_fake(_empty_output)


def _per_item(tensor: Tensor, reduce: Any) -> Tensor:
    """Reduce over all axes but the first."""
    reduced: Tensor = reduce(tensor, tuple(range(1, tensor.ndim)), keepdim=True)
    return reduced
