"""Choosing among the kernels for a pattern, by checking and timing them on the shapes of the graph being compiled."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from impasto.compilation.autotune import Candidates, autotune_once
from impasto.compilation.rewrites.fx import example, nodes_between, replace, traced_sizes

STOCK, INDUCTOR = "stock", "Inductor"
_MIN_GAIN = 1.1  # over Inductor, which can also fuse the pattern with its neighbours

Kernel = Callable[..., Tensor]


def replace_by_fastest(
    node: Node, name: str, kernels: Mapping[str, Kernel], *args: object, rules: Sequence[Callable[[Node], None]] = ()
) -> None:
    """Replace `node` by `kernel(*args)` for the fastest correct kernel, unless Inductor's own code is as fast.

    The reference is the graph's own nodes between `args` and `node`. `rules` are those that they get if they stay.
    """
    inputs = list(dict.fromkeys(leaf for leaf in tree_leaves(args) if isinstance(leaf, Node)))
    if not kernels or (pattern := nodes_between(node, set(inputs))) is None:
        return
    layouts = [(traced_sizes(value.shape), traced_sizes(value.stride()), value.dtype) for value in map(example, inputs)]
    if any(size is None for shape, *_ in layouts for size in shape):  # it depends on a tensor's values
        return
    device = example(node).device

    def on_inputs(kernel: Kernel) -> Kernel:
        return lambda *tensors: kernel(*tree_map_only(Node, lambda arg: tensors[inputs.index(arg)], args))

    def candidates() -> Candidates:
        generator = torch.Generator(device).manual_seed(0)
        tensors = [_random(*layout, generator) for layout in layouts]
        functions = {INDUCTOR: _extract(pattern, inputs, rules)} | {key: on_inputs(k) for key, k in kernels.items()}
        stock = functools.partial(_extract(pattern, inputs, ()), *tensors)
        return {STOCK: stock} | {key: _compiled_call(function, tensors) for key, function in functions.items()}

    label = f"{name} on {' x '.join(map(str, traced_sizes(example(node).shape)))}"
    operations = [getattr(each.target, "__name__", each.target) for each in pattern]
    with _outside_compilation():
        result = autotune_once(label, candidates, device, (operations, layouts, list(kernels)))
    if INDUCTOR in result.seconds:  # nodes that stay are compiled, so stock is only the reference
        limit = result.seconds[INDUCTOR] / _MIN_GAIN
        result.excluded = {STOCK, *(key for key in kernels if result.seconds.get(key, 0) > limit)}
    if result.chosen in kernels:
        replace(node, kernels[result.chosen], *args)


def _extract(pattern: list[Node], inputs: list[Node], rules: Sequence[Callable[[Node], None]]) -> Kernel:
    """Copy a pattern, whose last node comes first, into a function of `inputs`. Sizes become constants."""
    graph = Graph()
    copies: dict[Node, Any] = {node: graph.placeholder(node.name) for node in inputs}
    for node in reversed(pattern):
        copies[node] = graph.node_copy(node, lambda arg: copies[arg] if arg in copies else traced_sizes(example(arg)))
    graph.output(copies[pattern[0]])
    for rule in rules:
        for node in list(graph.nodes):
            rule(node)
    return GraphModule({}, graph)


def _random(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size)
    return torch.randn(extent, generator=generator, dtype=dtype, device=generator.device).as_strided(shape, strides)


def _compiled_call(function: Kernel, tensors: list[Tensor]) -> Callable[[], object]:
    """Compile at the first call, where the autotuner records a failure."""
    compiled = functools.cache(lambda: _compile(make_fx(lambda *given: (function(*given),))(*tensors), tensors))
    return lambda: compiled()(*tensors)


def _compile(graph: GraphModule, tensors: list[Tensor]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, tensors)


@contextmanager
def _outside_compilation() -> Iterator[None]:
    """Hide the graph that is being compiled, whose fake tensors and symbolic sizes Inductor would otherwise adopt."""
    with torch._guards.tracing(None), unset_fake_temporarily(), torch.no_grad():
        yield
