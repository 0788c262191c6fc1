"""The kernels of an int8 linear layer, which quantizes each row of its input, multiplies integers and scales the sums.

The sums are exact, so the choice of a matmul does not change the output.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from comfy_kitchen.backends.eager.quantization import DTYPE_TO_CODE
from torch import Tensor
from torch.nn import functional

from impasto.compilation.int8 import native
from impasto.compilation.int8.packed import packed_matmul
from impasto.utils.kitchen import comfy_kitchen

# The matmuls. FUSED also quantizes and scales, and PACKED takes a handle in place of the weight's codes.
FUSED, INT_MM, PACKED, FLOAT32 = "comfy-kitchen", "torch._int_mm", "oneDNN, packed", "float32"
NO_ROTATION = 1  # the size of the group

# Without AVX-512 VNNI, torch multiplies int8 in a plain loop, some 30 times slower than float32.
CPU_MATMUL = INT_MM if torch.cpu._is_vnni_supported() else FLOAT32


class Kernels(NamedTuple):
    """The kernels that a layer uses. The defaults work everywhere, and need no compiler."""

    matmul: str | None = None  # None is FUSED on a GPU, and CPU_MATMUL on a CPU
    native: bool = False  # whether `rows.cpp` quantizes and scales


def int8_linear(
    input: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, group: int, kernels: Kernels
) -> Tensor:
    """Compute a layer whose `weight` is int8, rotated in groups of `group` inputs, with a column of `scales`."""
    # On a CPU, comfy-kitchen's whole layer copies the weight at every call.
    kernel = kernels.matmul or (CPU_MATMUL if input.is_cpu else FUSED)
    if kernel == FUSED:
        compute = _fused_operator if torch.compiler.is_compiling() else _fused_linear  # an operator's call is slower
        output: Tensor = compute(input, [weight], [scales], [bias], group)
        return output
    codes, row_scales = native.quantize_rows(input, group) if kernels.native else quantize_rows(input, group)
    sums = matmul(kernel, codes, weight, len(scales))
    if kernels.native and kernel == INT_MM and not torch.compiler.is_compiling():  # or the next kernel does the scaling
        output = native.scale_sums(sums, row_scales, scales, bias)
    else:
        output = sums.float().mul_(row_scales).mul_(scales.T)
        output = output if bias is None else output.add_(bias)
    return output.to(input.dtype).reshape(*input.shape[:-1], -1)


@torch.library.custom_op("impasto::quantize_rows_by_kitchen", mutates_args=())
def quantize_rows(input: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Do what `native.quantize_rows` does, on any device."""
    ops, rows = torch.ops.comfy_kitchen, input.reshape(-1, input.shape[-1]).contiguous()
    codes, scales = (
        ops.quantize_int8_rowwise(rows) if group == NO_ROTATION else ops.quantize_int8_convrot_weight(rows, group)
    )
    return codes, scales


quantize_rows.register_fake(native.empty_rows)


def matmul(kernel: str, codes: Tensor, weight: Tensor, width: int) -> Tensor:
    """Return the sums of the products of the input's `codes` with each of the weight's `width` rows."""
    if kernel == FLOAT32:
        return functional.linear(codes.float(), weight.float())  # exact up to 2 ** 24
    sums: Tensor = packed_matmul(codes, weight, width) if kernel == PACKED else comfy_kitchen.mm_int8(codes, weight.T)
    return sums


def _fused_linear(
    input: Tensor, weights: list[Tensor], scales: list[Tensor], biases: list[Tensor | None], group: int
) -> Tensor:
    """Compute layers that share an input with one call of comfy-kitchen, and return their outputs side by side."""
    given = [bias for bias in biases if bias is not None]
    weight, scale, bias = (_concatenate(parts) if parts else None for parts in (weights, scales, given))
    output: Tensor = torch.ops.comfy_kitchen.int8_linear(
        input.contiguous(), weight, scale, bias, DTYPE_TO_CODE[input.dtype], group != NO_ROTATION, group
    )
    return output.contiguous()


_fused_operator = torch.library.custom_op("impasto::fused_int8_linear", _fused_linear, mutates_args=())
_fused_operator.register_fake(
    lambda input, weights, *_: input.new_empty(*input.shape[:-1], sum(weight.shape[0] for weight in weights))
)


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but with no copy of parts that follow one another in one storage."""
    first = parts[0]
    if len(parts) == 1:
        return first
    is_one_storage = all(part.is_contiguous() and _storage(part) == _storage(first) for part in parts)
    if is_one_storage and all(a.storage_offset() + a.numel() == b.storage_offset() for a, b in pairwise(parts)):
        return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())
    return torch.cat(list(parts))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
