"""Matching and replacing patterns in an FX graph."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.nn.functional import gelu, linear
from torch.utils._pytree import tree_leaves, tree_map_only

_IN_PLACE = re.compile(r"[^_].*_(\.\w+)?|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)")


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


def traced_sizes(sizes: Any) -> Any:
    """Return a size, or a tuple of them, as it was in the traced call. `int` would fix it for all calls."""
    if isinstance(sizes, tuple):
        return tuple(map(traced_sizes, sizes))
    return sizes.node.hint if isinstance(sizes, torch.SymInt) else sizes


def concatenated(node: Node, dim: int) -> list[Node]:
    """Return the inputs if `node` concatenates tensors of one dtype along `dim`, else []."""
    if not arguments(node, torch.cat) or (argument(node, 1, "dim", 0) - dim) % example(node).ndim:
        return []
    pieces = list(argument(node, 0, "tensors"))
    return pieces if all(example(piece).dtype == example(node).dtype for piece in pieces) else []


def is_tanh_gelu(node: Node) -> bool:
    return bool(arguments(node, gelu) and node.kwargs.get("approximate") == "tanh")


def linear_arguments(node: Node) -> tuple[Node, ...]:
    """Return (input, weight, bias) if `node` is a biased linear layer, neither quantized nor autocast, else ()."""
    found = arguments(node, linear)
    if len(found) != 3 or not all(isinstance(part, Node) and "example_value" in part.meta for part in found):
        return ()
    values = [example(part) for part in (node, *found)]
    plain = not any(hasattr(value, "__tensor_flatten__") for value in values)
    return found if plain and len({value.dtype for value in values}) == 1 and values[0].ndim > 1 else ()


def replace(node: Node, function: Callable[..., Any], *args: object) -> None:
    """Replace `node` by the trace of `function(*args)`, unless an in-place write in between could change the inputs."""
    inner = nodes_between(node, {arg for arg in tree_leaves(args) if isinstance(arg, Node)})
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


def nodes_between(node: Node, inputs: set[Node]) -> list[Node] | None:
    """Return the nodes that lead from `inputs` to `node`, last first, or None if an in-place op lies among them."""
    found, wanted = [], {node}
    while wanted:
        if _is_in_place(node):
            return None
        if node in wanted:
            found.append(node)
            sources = (source for source in node.all_input_nodes if source.op.startswith("call"))
            wanted |= {source for source in sources if not _is_size(source)} - inputs
            wanted.remove(node)
        node = node.prev
    return found


def is_written_between(tensor: Node, start: Node, end: Node) -> bool:
    """Whether an in-place op between `start` and `end` takes `tensor` or one of its views."""
    storage = example(tensor).untyped_storage()
    while (start := start.next) is not end:
        values = (source.meta.get("example_value") for source in start.all_input_nodes)
        if _is_in_place(start) and any(torch.is_tensor(v) and v.untyped_storage() is storage for v in values):
            return True
    return False


def move_before(node: Node, user: Node) -> None:
    """Move `node`, and what it is computed from, ahead of `user` unless they are there already."""
    if node > user:
        for source in node.all_input_nodes:
            move_before(source, user)
        user.prepend(node)


def _is_in_place(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    by_argument = node.kwargs.get("inplace") or node.kwargs.get("out")
    return node.op.startswith("call") and bool(_IN_PLACE.fullmatch(name) or by_argument)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.Size)
