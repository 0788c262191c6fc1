"""Autotuning an int8 linear layer's kernels, for the shape of its weight."""

import functools

import torch

from impasto.compilation.autotune import AutotuneResult, Candidates, autotune_once
from impasto.compilation.compiler import compile_forward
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
from impasto.errors import ModelError

KITCHEN, NATIVE, UNQUANTIZED = "comfy-kitchen", "C++", "unquantized"

_CPU = torch.device("cpu")
_CPU_TOKENS, _GPU_TOKENS = 256, 4096  # enough to be bound by arithmetic, beyond which the ranking holds
_MIN_GAIN_OF_PACKING = 1.1  # packing takes about 3 s for a billion weights, at every start


def autotune_quantizer(width: int, group: int, dtype: torch.dtype) -> AutotuneResult:
    """Choose what quantizes a layer's input on a CPU: NATIVE if it builds and is correct, and else KITCHEN."""

    def candidates() -> Candidates:
        input = _random(_CPU_TOKENS, width).to(dtype)
        return {
            KITCHEN: lambda: torch.mul(*quantize_rows(input, group)),
            NATIVE: lambda: torch.mul(*native.quantize_rows(input, group)),
        }

    result = autotune_once(f"quantizing {width} channels to int8", candidates, _CPU, (group, dtype), quantized=True)
    if NATIVE in result.seconds:  # the two round differently, and an output should not depend on a timing
        result.excluded.add(KITCHEN)
    return result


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
    """Choose FUSED, or INT_MM with its scaling compiled. Both are checked against a layer that is not quantized."""

    def candidates() -> Candidates:
        input, weight, bias = (_random(*shape).to(device, dtype) for shape in shapes)
        codes, scales = quantize_rows(weight, group)
        layer = functools.partial(int8_linear, input, codes, scales, bias, group)
        compiled = compile_forward(lambda: layer(Kernels(INT_MM)), dynamic=False)
        return {
            UNQUANTIZED: lambda: torch.nn.functional.linear(input, weight, bias),
            FUSED: lambda: layer(Kernels(FUSED)),
            INT_MM: compiled,
        }

    shapes = (_GPU_TOKENS, inputs), (outputs, inputs), (outputs,)
    label = f"int8 layer of {inputs} to {outputs} channels"
    result = autotune_once(label, candidates, device, (group, dtype), quantized=True)
    if len(result.seconds) == 1:
        raise ModelError(f"no kernel computes an {label} on {device} ({result.failures[FUSED]}); run `impasto check`")
    result.excluded.add(UNQUANTIZED)
    return result


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _random_codes(*shape: int) -> torch.Tensor:
    # The full range, at which a kernel whose 16-bit sums saturate gives a wrong result.
    return torch.randint(-127, 128, shape, dtype=torch.int8, generator=torch.Generator().manual_seed(0))
