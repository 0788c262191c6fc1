"""The rewrites for int8 layers that share an input, as the projections of queries, keys and values do."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from impasto.compilation.rewrites.fx import example, is_written_between, move_before

# By name, since the operators exist only once a quantized model has been loaded.
_QUANTIZERS = ("impasto.quantize_rows.default", "impasto.quantize_rows_by_kitchen.default")
_FUSED_LINEAR = "impasto.fused_int8_linear.default"


def quantize_once(node: Node) -> None:
    """Let all the layers that quantize the tensor `node` share the first one's codes."""
    for first, *others in _alike_users(node, _QUANTIZERS, lambda user: user.args[1]):
        for other in others:
            other.replace_all_uses_with(first)
            node.graph.erase_node(other)


def fuse_sibling_layers(node: Node) -> None:
    """Compute the layers that one module applies to the tensor `node` with one quantization and one matmul."""

    def kind(user: Node) -> object:
        *_, biases, group = user.args
        return _parent_module(user), biases == [None], group

    for layers in _alike_users(node, (_FUSED_LINEAR,), kind):
        if len(layers) > 1:
            _fuse(layers)


def _fuse(layers: list[Any]) -> None:
    first, graph = layers[0], layers[0].graph
    input, *_, group = first.args
    weights, scales, biases = ([part for layer in layers for part in layer.args[index]] for index in (1, 2, 3))
    for part in filter(None, (*weights, *scales, *biases)):
        move_before(part, first)
    with graph.inserting_before(first):
        whole = graph.call_function(first.target, (input, weights, scales, biases, group))
        outputs = graph.call_function(torch.split, (whole, [int(example(layer).shape[-1]) for layer in layers], -1))
        for index, layer in enumerate(layers):
            # Models view these outputs. The kernel that reads them next absorbs the copy.
            output = graph.call_method("contiguous", (graph.call_function(operator.getitem, (outputs, index)),))
            layer.replace_all_uses_with(output, propagate_meta=True)
    for layer in layers:
        graph.erase_node(layer)


def _alike_users(node: Node, operators: tuple[str, ...], kind: Callable[[Node], object]) -> list[list[Node]]:
    """Group the calls of `operators` on `node` by `kind`, in the graph's order. An in-place write ends a group."""
    groups: list[list[Node]] = []
    for user in sorted(user for user in node.users if str(user.target) in operators and user.args[0] is node):
        alike = (group for group in groups if (group[0].target, kind(group[0])) == (user.target, kind(user)))
        if found := next((group for group in alike if not is_written_between(node, group[0], user)), None):
            found.append(user)
        else:
            groups.append([user])
    return groups


def _parent_module(node: Node) -> object:
    return list(node.meta.get("nn_module_stack", ()))[:-1]


RULES = [quantize_once, fuse_sibling_layers]
