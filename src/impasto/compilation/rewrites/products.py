"""Rules for linear layers and their activations."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.nn.functional import gelu, linear

from impasto.compilation.rewrites.nodes import arguments, example, joined, replace

_ALIGNMENT = 8  # values; a GPU's fast products need rows that start on 16 bytes


def gelu_by_sigmoid(node: Node) -> None:
    """The same function: a CPU's tanh takes several times as long as its exponential."""

    def by_sigmoid(x: Any, dtype: torch.dtype) -> Any:
        x = x.float()
        return (x * torch.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))).to(dtype)

    if _is_tanh_gelu(node):
        replace(node, by_sigmoid, node.args[0], example(node).dtype)


def bias_apart(node: Node) -> None:
    """The next kernel then adds it for nothing, where the product would first copy it into every row."""
    if layer := _layer(node):
        replace(node, lambda x, weight, bias: linear(x, weight) + bias, *layer)


def gelu_in_the_product(node: Node) -> None:
    """cuBLAS applies it before it writes, which saves a pass over a block's widest tensor."""

    def together(x: Any, weight: Any, bias: Any) -> Any:
        rows = torch.ops.aten._addmm_activation.default(bias, x.flatten(0, -2), weight.t(), use_gelu=True)
        return rows.unflatten(0, x.shape[:-1])

    if layer := _activated_layer(node):
        replace(node, together, *layer)


def in_pieces(node: Node) -> None:
    """A layer that reads an activation joined to something else reads each piece where it lies."""

    def apart(pieces: list[Any], weight: Any, bias: Any) -> Any:
        total, start = bias, 0
        for piece, width in zip(pieces, widths, strict=True):
            total, start = total + linear(piece, weight[:, start : start + width]), start + width
        return total

    layer = _layer(node)
    pieces = joined(layer[0], -1) if layer and len(layer[0].users) == 1 else []
    if any(map(_activated_layer, pieces)):
        widths = [int(example(piece).shape[-1]) for piece in pieces]
        if not any(width % _ALIGNMENT for width in widths):
            replace(node, apart, pieces, *layer[1:])


def _is_tanh_gelu(node: Node) -> bool:
    return bool(arguments(node, gelu) and node.kwargs.get("approximate") == "tanh")


def _layer(node: Any) -> tuple[Node, ...]:
    """The input, weight and bias of a linear layer that has a bias, and is neither quantized nor under autocast."""
    found = arguments(node, linear)
    if len(found) != 3 or not all(isinstance(part, Node) and "example_value" in part.meta for part in found):
        return ()
    values = [example(part) for part in (node, *found)]
    plain = not any(hasattr(value, "__tensor_flatten__") for value in values)
    return found if plain and len({value.dtype for value in values}) == 1 and values[0].ndim > 1 else ()


def _activated_layer(node: Node) -> tuple[Node, ...]:
    return _layer(node.args[0]) if _is_tanh_gelu(node) and len(node.all_input_nodes[0].users) == 1 else ()
