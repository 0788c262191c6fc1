"""The rewrites for CUDA."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import linear

from impasto.compilation.rewrites.fx import (
    argument,
    arguments,
    concatenated,
    example,
    is_tanh_gelu,
    linear_arguments,
    replace,
)

_ALIGNMENT = 8  # in elements; a GPU's fast matmuls need rows that are aligned to 16 bytes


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

    layer = linear_arguments(node)
    pieces = concatenated(layer[0], -1) if layer and len(layer[0].users) == 1 else []
    if any(map(_linear_before_gelu, pieces)):
        widths = [int(example(piece).shape[-1]) for piece in pieces]
        if not any(width % _ALIGNMENT for width in widths):
            replace(node, sum_of_matmuls, pieces, *layer[1:])


def _linear_before_gelu(node: Node) -> tuple[Node, ...]:
    is_only_user = is_tanh_gelu(node) and len(node.all_input_nodes[0].users) == 1
    return linear_arguments(node.all_input_nodes[0]) if is_only_user else ()


def fuse_norm_and_rope(node: Node) -> None:
    """Fuse QK RMS norm, the concatenation of text and image tokens, and RoPE into one Triton kernel."""
    if not (found := _rotation(node)):
        return
    x, cos, sin = found
    norms = concatenated(x, 1) or [x]
    width = int(example(x).shape[-1])
    fits = all(_is_rope_table(table, x) for table in (cos, sin)) and width.bit_count() == 1
    if fits and all(map(_is_head_norm, norms)):
        from impasto.compilation.triton_kernels import norm_and_rotate

        columns = [(norm.args[0], argument(norm, 2, "weight"), argument(norm, 3, "eps")) for norm in norms]
        replace(node, norm_and_rotate, *map(list, zip(*columns, strict=True)), cos, sin)


def stack_as_flip(node: Node) -> None:
    """Write RoPE's stack([-b, a]) as a flip. Inductor gives a stack its own kernel and buffer, and fuses a flip."""

    def flipped(pairs: Any, device: torch.device) -> Any:
        first = pairs.tracer.create_proxy("call_function", torch.arange, (2,), {"device": device}) == 0
        return torch.where(first, -pairs.flip(-1), pairs.flip(-1))

    if pairs := _rotate_half(node):
        replace(node, flipped, pairs, example(node).device)


def _rotation(node: Node) -> tuple[Node, Node, Node] | None:
    """Return (x, cos, sin) if `node` is (x.float() * cos + rotated.float() * sin).to(x.dtype) for a 4D x."""
    try:
        total, dtype = arguments(node, "to")
        (straight, cos), (across, sin) = (arguments(term, operator.mul) for term in arguments(total, operator.add))
        (x,), (rotated,) = arguments(straight, "float"), arguments(across, "float")
        stacked, start = arguments(rotated, "flatten")
        source, *_ = arguments(_rotate_half(stacked), "reshape", "view", "unflatten")
    except ValueError:
        return None
    same = source is x and start in (3, -2) and example(stacked).ndim == 5 and dtype == example(x).dtype
    return (x, cos, sin) if same and example(stacked).shape[:3] == example(x).shape[:-1] else None


def _rotate_half(node: Node) -> Node | None:
    """Return the tensor of pairs (a, b) if `node` restacks them as (-b, a)."""
    try:
        (minus_b, a), *_ = arguments(node, torch.stack)
        (b,) = arguments(minus_b, operator.neg)
        (halves, first), (others, second) = arguments(a, operator.getitem), arguments(b, operator.getitem)
        pairs, dim = arguments(halves, "unbind")
    except ValueError:
        return None
    plain = halves is others and (first, second, dim, argument(node, 1, "dim")) == (0, 1, -1, -1)
    return pairs if plain and len(example(halves)) == 2 else None


def _is_rope_table(table: object, x: Node) -> bool:
    _, tokens, _, width = example(x).shape
    return isinstance(table, Node) and getattr(example(table), "shape", ()) == (1, tokens, 1, width)


def _is_head_norm(node: Node) -> bool:
    if not arguments(node, torch.rms_norm, torch.nn.functional.rms_norm):
        return False
    weight, eps = argument(node, 2, "weight"), argument(node, 3, "eps")
    if not (isinstance(weight, Node) and isinstance(eps, float)):
        return False
    return bool(example(weight).ndim == 1 and example(node.all_input_nodes[0]).dtype == example(node).dtype)


RULES = [fuse_norm_and_rope, stack_as_flip, split_concatenated_input, fuse_gelu]
