"""Reading and replacing the nodes of a graph as dynamo traced it."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.utils._pytree import tree_leaves, tree_map_only

_WRITES = re.compile(r"[^_].*_(\.\w+)?|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)")


def arguments(node: Any, *targets: Any) -> tuple[Any, ...]:
    """Those given by position, if `node` calls one of `targets`, where a string names a method. Otherwise none."""
    calls = isinstance(node, Node) and node.op in ("call_function", "call_method")
    return tuple(node.args) if calls and node.target in targets else ()


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def example(node: Node) -> Any:
    """A tensor with the node's shape and no values."""
    return node.meta["example_value"]


def joined(node: Any, dim: int) -> list[Node]:
    """The pieces, if `node` joins tensors of one type along `dim`."""
    if not arguments(node, torch.cat) or (argument(node, 1, "dim", 0) - dim) % example(node).ndim:
        return []
    pieces = list(node.args[0])
    return pieces if all(example(piece).dtype == example(node).dtype for piece in pieces) else []


def replace(node: Node, function: Callable[..., Any], *args: Any) -> None:
    """Put what `function` does with `args` in a node's place, unless it might then read other values."""
    inner = _inner(node, {arg for arg in tree_leaves(args) if isinstance(arg, Node)})
    if inner is None:
        return
    graph = node.graph
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(node):
        new = function(*tree_map_only(Node, lambda arg: Proxy(arg, tracer), args)).node
    new.meta["example_value"] = example(node)
    node.replace_all_uses_with(new)
    for old in inner:  # not eliminate_dead_code, which takes a write in place for dead too
        if not old.users:
            graph.erase_node(old)


def _inner(node: Node, inputs: set[Node]) -> list[Node] | None:
    """The nodes that lead from `inputs` to `node`, last first. None if something is written in place meanwhile."""
    found, wanted = [], {node}
    while wanted:
        if node.op.startswith("call") and _WRITES.fullmatch(getattr(node.target, "__name__", str(node.target))):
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
