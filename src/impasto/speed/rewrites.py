"""Changes to a traced graph that keep its arithmetic and give the compiler faster kernels. They know no model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node, Proxy
from torch.utils._pytree import tree_map_only


def rewrite(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        value = node.meta.get("example_value")
        if isinstance(value, torch.Tensor) and value.is_cpu:
            _for_cpu(node)
    module.graph.eliminate_dead_code()
    module.recompile()


def _for_cpu(node: Node) -> None:
    if node.target is torch._C._nn.gelu and node.kwargs.get("approximate") == "tanh":
        replace(node, _gelu_by_sigmoid, node.args[0], node.meta["example_value"].dtype)
    elif node.target is torch._C._nn.linear and len(node.args) == 3 and node.args[2] is not None:
        replace(node, _bias_apart, *node.args)


def _gelu_by_sigmoid(x: Any, dtype: torch.dtype) -> Any:
    """The same function: a CPU's tanh takes several times as long as its exponential."""
    x = x.float()
    return (x * torch.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))).to(dtype)


def _bias_apart(x: Any, weight: Any, bias: Any) -> Any:
    """The next kernel then adds it for nothing, where the product would first copy it into every row."""
    return torch.nn.functional.linear(x, weight) + bias


def replace(node: Node, function: Callable[..., Any], *args: Any) -> None:
    """Put what `function` does with `args` in a node's place."""
    graph = node.graph
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(node):
        new = function(*tree_map_only(Node, lambda arg: Proxy(arg, tracer), args)).node
    new.meta["example_value"] = node.meta["example_value"]
    node.replace_all_uses_with(new)
    graph.erase_node(node)
