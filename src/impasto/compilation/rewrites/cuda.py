"""The rewrites for CUDA."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn.functional import layer_norm, linear, rms_norm

from impasto.compilation.rewrites.choice import Kernel, replace_by_fastest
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


def fuse_rope(node: Node) -> None:
    """Choose a kernel for RoPE, with the QK RMS norm and the concatenation of text and image tokens before it."""
    if not (found := _rotation(node)):
        return
    x, cos, sin = found
    if not all(_is_rope_table(table, x) for table in (cos, sin)):
        return
    norms = concatenated(x, 1) or [x]
    if not all(map(_is_head_norm, norms)):
        replace_by_fastest(node, "RoPE", _from_kitchen("rotate"), x, cos, sin, rules=[stack_as_flip])
        return
    kernels = _from_kitchen("norm_and_rotate")
    if len(norms) > 1 and int(example(x).shape[-1]).bit_count() == 1:  # only ours concatenates as it writes
        from impasto.compilation.triton_kernels import norm_and_rotate

        kernels["Triton"] = norm_and_rotate
    columns = [(norm.args[0], argument(norm, 2, "weight"), argument(norm, 3, "eps")) for norm in norms]
    pieces, weights, eps = map(list, zip(*columns, strict=True))
    replace_by_fastest(node, "QK norm and RoPE", kernels, pieces, weights, eps, cos, sin, rules=[stack_as_flip])


def fuse_modulated_norm(node: Node) -> None:
    """Choose a kernel for adaptive layer norm: norm(x) * (1 + scale) + shift, where the norm has no weights."""
    product, shift = arguments(node, operator.add) or (None, None)
    for norm, factor in itertools.permutations(arguments(product, operator.mul), 2):
        one, scale = arguments(factor, operator.add) or (None, None)
        if one == 1 and (found := _plain_norm(norm)):
            kernel, x, eps = found
            if _have_dtype_of(x, scale, shift, norm) and statically_known_true(
                sym_eq(example(node).shape, example(x).shape)
            ):
                replace_by_fastest(node, "adaptive norm", _from_kitchen(kernel), x, scale, shift, eps)
            return


def _from_kitchen(name: str) -> dict[str, Kernel]:
    from impasto.compilation import kitchen_kernels

    return {"comfy-kitchen": getattr(kitchen_kernels, name)} if kitchen_kernels.has_gpu_kernels() else {}


def _plain_norm(node: Node) -> tuple[str, Node, float] | None:
    """Return (kernel, x, eps) if `node` normalizes the last axis of x without weights, for one user."""
    if arguments(node, torch.layer_norm, layer_norm):
        kernel, bias, eps = "adaln", argument(node, 3, "bias"), argument(node, 4, "eps", 1e-5)
    elif arguments(node, torch.rms_norm, rms_norm):
        kernel, bias, eps = "rms_adaln", None, argument(node, 3, "eps")
    else:
        return None
    axes = argument(node, 1, "normalized_shape")
    is_plain = argument(node, 2, "weight") is None and bias is None and isinstance(axes, Sequence) and len(axes) == 1
    fits = is_plain and isinstance(eps, float) and len(node.users) == 1
    return (kernel, node.all_input_nodes[0], eps) if fits else None


def _have_dtype_of(x: Node, *others: object) -> bool:
    values = [other.meta.get("example_value") if isinstance(other, Node) else None for other in others]
    return all(isinstance(value, Tensor) and value.dtype == example(x).dtype for value in values)


def stack_as_flip(node: Node) -> None:
    """Write RoPE's stack([-b, a]) as a flip. Inductor gives a stack its own kernel and buffer, and fuses a flip."""

    def flipped(pairs: Any, device: torch.device) -> Any:
        first = pairs.tracer.create_proxy("call_function", torch.arange, (2,), {"device": device}) == 0
        return torch.where(first, -pairs.flip(-1), pairs.flip(-1))

    if pairs := _rotate_half(node):
        replace(node, flipped, pairs, example(node).device)


def _rotation(node: Node) -> tuple[Node, Node, Node] | None:
    """Return (x, cos, sin) if `node` is (x * cos + rotated * sin).to(x.dtype), in float32 or wider, for a 4D x."""
    try:
        total, dtype = arguments(node, "to")
        (straight, cos), (across, sin) = (arguments(term, operator.mul) for term in arguments(total, operator.add))
        # diffusers 0.43 calls float() on both, and later versions leave that to type promotion.
        (x,), (rotated,) = (arguments(factor, "float") or (factor,) for factor in (straight, across))
        stacked, start = arguments(rotated, "flatten")
        source, *_ = arguments(_rotate_half(stacked), "reshape", "view", "unflatten")
    except ValueError:
        return None
    same = source is x and start in (3, -2) and example(stacked).ndim == 5 and dtype == example(x).dtype
    is_wide = all(example(term).dtype.itemsize >= 4 for term in total.all_input_nodes)
    return (x, cos, sin) if same and is_wide and example(stacked).shape[:3] == example(x).shape[:-1] else None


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
    if not arguments(node, torch.rms_norm, rms_norm):
        return False
    weight, eps = argument(node, 2, "weight"), argument(node, 3, "eps")
    if not (isinstance(weight, Node) and isinstance(eps, float)):
        return False
    return bool(example(weight).ndim == 1 and example(node.all_input_nodes[0]).dtype == example(node).dtype)


RULES = [fuse_rope, stack_as_flip, fuse_modulated_norm, split_concatenated_input, fuse_gelu]
