"""Graph rewrites for linear layers and their activations."""

import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import gelu, linear

from impasto.compilation.rewrites.nodes import arguments, concatenated, example, replace

_ALIGNMENT = 8  # in elements; a GPU's fast matmuls need rows that are aligned to 16 bytes


def gelu_as_sigmoid(node: Node) -> None:
    """Write tanh-GELU as the equal sigmoid form: on a CPU, tanh takes several times as long as exp."""

    def by_sigmoid(x: Tensor, dtype: torch.dtype) -> Tensor:
        x = x.float()
        return (x * torch.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))).to(dtype)

    if _is_tanh_gelu(node):
        replace(node, by_sigmoid, node.args[0], example(node).dtype)


def unfuse_bias(node: Node) -> None:
    """Add the bias after the matmul, where the next kernel absorbs it. addmm would first copy it into every row."""
    if layer := _linear_arguments(node):
        replace(node, lambda x, weight, bias: linear(x, weight) + bias, *layer)


def fuse_gelu(node: Node) -> None:
    """Run GELU in cuBLAS's matmul epilogue, which saves a pass over a block's widest tensor."""

    def fused(x: Tensor, weight: Tensor, bias: Tensor) -> object:
        rows = torch.ops.aten._addmm_activation.default(bias, x.flatten(0, -2), weight.t(), use_gelu=True)
        return rows.unflatten(0, x.shape[:-1])

    if layer := _linear_before_gelu(node):
        replace(node, fused, *layer)


def split_concatenated_input(node: Node) -> None:
    """Turn linear(cat(pieces)) into a sum of matmuls where a piece is a GELU's output, which avoids the copy."""

    def sum_of_matmuls(pieces: list[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
        total, start = bias, 0
        for piece, width in zip(pieces, widths, strict=True):
            total, start = total + linear(piece, weight[:, start : start + width]), start + width
        return total

    layer = _linear_arguments(node)
    pieces = concatenated(layer[0], -1) if layer and len(layer[0].users) == 1 else []
    if any(map(_linear_before_gelu, pieces)):
        widths = [int(example(piece).shape[-1]) for piece in pieces]
        if not any(width % _ALIGNMENT for width in widths):
            replace(node, sum_of_matmuls, pieces, *layer[1:])


def _is_tanh_gelu(node: Node) -> bool:
    return bool(arguments(node, gelu) and node.kwargs.get("approximate") == "tanh")


def _linear_arguments(node: Node) -> tuple[Node, ...]:
    """Return (input, weight, bias) if `node` is a biased linear layer, neither quantized nor autocast, else ()."""
    found = arguments(node, linear)
    if len(found) != 3 or not all(isinstance(part, Node) and "example_value" in part.meta for part in found):
        return ()
    values = [example(part) for part in (node, *found)]
    plain = not any(hasattr(value, "__tensor_flatten__") for value in values)
    return found if plain and len({value.dtype for value in values}) == 1 and values[0].ndim > 1 else ()


def _linear_before_gelu(node: Node) -> tuple[Node, ...]:
    is_only_user = _is_tanh_gelu(node) and len(node.all_input_nodes[0].users) == 1
    return _linear_arguments(node.all_input_nodes[0]) if is_only_user else ()
