"""Autotuning an int8 linear layer's kernels, for the shape of its weight."""

import functools

import torch

from impasto.compilation.autotune import AutotuneResult, Candidates, autotune_once
from impasto.compilation.int8 import native, packed
from impasto.compilation.int8.linear import (
    CPU_MATMUL,
    FUSED,
    INT_MM,
    PACKED,
    Kernels,
    int8_linear,
    matmul,
    quantize_rows,
)

KITCHEN, NATIVE = "comfy-kitchen", "C++"

_CPU = torch.device("cpu")
_CPU_TOKENS, _GPU_TOKENS = 256, 4096  # enough to be bound by arithmetic, beyond which the ranking holds
_MIN_GAIN_OF_PACKING = 1.1  # packing takes about 3 s for a billion weights, at every start


def autotune_quantizer(width: int, group: int, dtype: torch.dtype) -> AutotuneResult:
    """Choose what quantizes a layer's input on a CPU: KITCHEN or NATIVE."""

    def candidates() -> Candidates:
        input = _random(_CPU_TOKENS, width).to(dtype)
        return {
            KITCHEN: lambda: torch.mul(*quantize_rows(input, group)),
            NATIVE: lambda: torch.mul(*native.quantize_rows(input, group)),
        }

    return autotune_once(f"quantizing {width} channels to int8", candidates, _CPU, (group, dtype), quantized=True)


def autotune_cpu_matmul(outputs: int, inputs: int) -> AutotuneResult:
    """Choose between the default matmul and PACKED, which also serves a CPU that has VNNI but no AVX-512."""

    def candidates() -> Candidates:
        codes, weight = _random_codes(_CPU_TOKENS, inputs), _random_codes(outputs, inputs)
        handle = functools.cache(lambda: packed.pack_matrix(weight, owner=weight))
        return {
            CPU_MATMUL: lambda: matmul(CPU_MATMUL, codes, weight, outputs),
            PACKED: lambda: matmul(PACKED, codes, handle(), outputs),
        }

    result = autotune_once(f"int8 matmul of {inputs} to {outputs} channels", candidates, _CPU)
    result.require_gain(_MIN_GAIN_OF_PACKING)
    return result


def autotune_gpu_matmul(
    outputs: int, inputs: int, group: int, dtype: torch.dtype, device: torch.device
) -> AutotuneResult:
    """Choose between torch's matmul and comfy-kitchen's whole layer, which is checked against it."""

    def candidates() -> Candidates:
        input, weight = _random(_GPU_TOKENS, inputs).to(device, dtype), _random_codes(outputs, inputs).to(device)
        scales, bias = (_random(outputs, 1).abs() / inputs).to(device), _random(outputs).to(device, dtype)
        layer = functools.partial(int8_linear, input, weight, scales, bias, group)
        return {kernel: functools.partial(layer, Kernels(kernel)) for kernel in (INT_MM, FUSED)}

    label = f"int8 layer of {inputs} to {outputs} channels"
    return autotune_once(label, candidates, device, (group, dtype), quantized=True)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _random_codes(*shape: int) -> torch.Tensor:
    # The full range, at which a kernel whose 16-bit sums saturate gives a wrong result.
    return torch.randint(-127, 128, shape, dtype=torch.int8, generator=torch.Generator().manual_seed(0))
