"""Rules for rotary position embeddings, which turn each pair of neighbouring values by an angle."""

import operator
from typing import Any

import torch
from torch.fx import Node

from impasto.compilation.rewrites.nodes import argument, arguments, example, joined, replace


def in_one_kernel(node: Node) -> None:
    """From the layer's output to attention's input in one pass: RMS norm, joining text to image, and rotation."""
    if not (found := _rotation(node)):
        return
    x, cos, sin = found
    norms = joined(x, 1) or [x]
    width = int(example(x).shape[-1])
    fits = all(_is_table(table, x) for table in (cos, sin)) and width.bit_count() == 1
    if fits and all(map(_is_head_norm, norms)):
        from impasto.compilation.rewrites.kernels import norm_and_rotate

        columns = [(norm.args[0], argument(norm, 2, "weight"), argument(norm, 3, "eps")) for norm in norms]
        replace(node, norm_and_rotate, *map(list, zip(*columns, strict=True)), cos, sin)


def by_flipping(node: Node) -> None:
    """The compiler gives a `stack` a kernel and a buffer of its own, and a flip neither."""

    def flipped(pairs: Any, device: torch.device) -> Any:
        first = pairs.tracer.create_proxy("call_function", torch.arange, (2,), {"device": device}) == 0
        return torch.where(first, -pairs.flip(-1), pairs.flip(-1))

    if pairs := _quarter_turn(node):
        replace(node, flipped, pairs, example(node).device)


def _rotation(node: Node) -> tuple[Node, Node, Node] | None:
    """x, cos and sin, if `node` is (x.float() * cos + turned.float() * sin).to(x.dtype), where x has four axes."""
    try:
        total, dtype = arguments(node, "to")
        (straight, cos), (across, sin) = (arguments(term, operator.mul) for term in arguments(total, operator.add))
        (x,), (turned,) = arguments(straight, "float"), arguments(across, "float")
        stacked, start = arguments(turned, "flatten")
        source, *_ = arguments(_quarter_turn(stacked), "reshape", "view", "unflatten")
    except ValueError:
        return None
    same = source is x and start in (3, -2) and example(stacked).ndim == 5 and dtype == example(x).dtype
    return (x, cos, sin) if same and _equal(example(stacked).shape[:3], example(x).shape[:-1]) else None


def _quarter_turn(node: Any) -> Node | None:
    """The pairs (a, b), if `node` stacks them again as (-b, a)."""
    try:
        (minus_b, a), *_ = arguments(node, torch.stack)
        (b,) = arguments(minus_b, operator.neg)
        (halves, first), (others, second) = arguments(a, operator.getitem), arguments(b, operator.getitem)
        pairs, dim = arguments(halves, "unbind")
    except ValueError:
        return None
    plain = halves is others and (first, second, dim, argument(node, 1, "dim")) == (0, 1, -1, -1)
    return pairs if plain and len(example(halves)) == 2 else None


def _is_table(table: Any, x: Node) -> bool:
    _, tokens, _, width = example(x).shape
    return isinstance(table, Node) and _equal(getattr(example(table), "shape", ()), (1, tokens, 1, width))


def _is_head_norm(node: Node) -> bool:
    if not arguments(node, torch.rms_norm, torch.nn.functional.rms_norm):
        return False
    weight, eps = argument(node, 2, "weight"), argument(node, 3, "eps")
    if not (isinstance(weight, Node) and isinstance(eps, float)):
        return False
    return bool(example(weight).ndim == 1 and example(node.all_input_nodes[0]).dtype == example(node).dtype)


def _equal(ours: Any, theirs: Any) -> bool:
    return tuple(ours) == tuple(theirs)
