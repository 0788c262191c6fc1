"""Rewrites of traced FX graphs that keep the arithmetic and lead to faster kernels. None is specific to a model."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, Proxy
from torch.nn.functional import gelu, linear
from torch.utils._pytree import tree_leaves, tree_map_only

_ALIGNMENT = 8  # in elements; a GPU's fast matmuls need rows that are aligned to 16 bytes
_IN_PLACE = re.compile(r"[^_].*_(\.\w+)?|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)")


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


def arguments(node: object, *targets: object) -> tuple[Any, ...]:
    """Return the positional arguments if `node` calls one of `targets`, else (). A string target names a method."""
    if isinstance(node, Node) and node.op in ("call_function", "call_method") and node.target in targets:
        return tuple(node.args)
    return ()


def argument(node: Node, position: int, name: str, default: object = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def example(node: Node) -> Any:
    """Return the node's fake tensor, which has its shape and dtype but no values."""
    return node.meta["example_value"]


def concatenated(node: Node, dim: int) -> list[Node]:
    """Return the inputs if `node` concatenates tensors of one dtype along `dim`, else []."""
    if not arguments(node, torch.cat) or (argument(node, 1, "dim", 0) - dim) % example(node).ndim:
        return []
    pieces = list(argument(node, 0, "tensors"))
    return pieces if all(example(piece).dtype == example(node).dtype for piece in pieces) else []


def replace(node: Node, function: Callable[..., Any], *args: object) -> None:
    """Replace `node` by the trace of `function(*args)`, unless an in-place write in between could change the inputs."""
    inner = _nodes_between(node, {arg for arg in tree_leaves(args) if isinstance(arg, Node)})
    if inner is None:
        return
    graph = node.graph
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(node):
        new = function(*tree_map_only(Node, lambda arg: Proxy(arg, tracer), args)).node
    new.meta["example_value"] = example(node)
    node.replace_all_uses_with(new)
    for old in inner:  # eliminate_dead_code would also remove in-place writes
        if not old.users:
            graph.erase_node(old)


def _nodes_between(node: Node, inputs: set[Node]) -> list[Node] | None:
    """Return the nodes that lead from `inputs` to `node`, last first, or None if an in-place op lies among them."""
    found, wanted = [], {node}
    while wanted:
        if node.op.startswith("call") and _IN_PLACE.fullmatch(getattr(node.target, "__name__", str(node.target))):
            return None
        if node in wanted:
            found.append(node)
            sources = (source for source in node.all_input_nodes if source.op.startswith("call"))
            wanted |= {source for source in sources if not _is_size(source)} - inputs
            wanted.remove(node)
        node = node.prev
    return found


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.Size)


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


BY_DEVICE = {
    "cpu": [gelu_as_sigmoid, unfuse_bias],
    "cuda": [fuse_norm_and_rope, stack_as_flip, split_concatenated_input, fuse_gelu],
}


def rewrite(module: GraphModule) -> None:
    for device, rules in BY_DEVICE.items():
        for rule in rules:
            for node in list(module.graph.nodes):
                value = node.meta.get("example_value")
                if isinstance(value, torch.Tensor) and value.device.type == device:
                    rule(node)
    module.recompile()
