"""Graph rewrites for rotary position embeddings (RoPE), which rotate each pair of adjacent values by an angle."""

import operator
from typing import Any

import torch
from torch.fx import Node

from impasto.compilation.rewrites.nodes import argument, arguments, concatenated, example, replace


def fuse_norm_and_rope(node: Node) -> None:
    """Fuse QK RMS norm, the concatenation of text and image tokens, and RoPE into one Triton kernel."""
    if not (found := _rotation(node)):
        return
    x, cos, sin = found
    norms = concatenated(x, 1) or [x]
    width = int(example(x).shape[-1])
    fits = all(_is_rope_table(table, x) for table in (cos, sin)) and width.bit_count() == 1
    if fits and all(map(_is_head_norm, norms)):
        from impasto.compilation.rewrites.kernels import norm_and_rotate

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
