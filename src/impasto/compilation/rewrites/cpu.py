"""The rewrites for a CPU."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.functional import conv1d, conv2d, conv3d, linear

from impasto.compilation.rewrites.fx import arguments, example, is_tanh_gelu, linear_arguments, replace

_MAX_MULTIPLICATIONS = 2**26  # of a convolution; with more, the time to set it up no longer counts
_EVEN, _ODD = (..., slice(0, None, 2)), (..., slice(1, None, 2))


def gelu_as_sigmoid(node: Node) -> None:
    """Write tanh-GELU as the equal sigmoid form: on a CPU, tanh takes several times as long as exp."""

    def by_sigmoid(x: Tensor, dtype: torch.dtype) -> Tensor:
        x = x.float()
        return (x * torch.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))).to(dtype)

    if is_tanh_gelu(node):
        replace(node, by_sigmoid, node.args[0], example(node).dtype)


def unfuse_bias(node: Node) -> None:
    """Add the bias after the matmul, where the next kernel absorbs it. addmm would first copy it into every row."""
    if layer := linear_arguments(node):
        replace(node, lambda x, weight, bias: linear(x, weight) + bias, *layer)


def patch_convolution_as_matmul(node: Node) -> None:
    """Write a small convolution whose windows tile its input, as 1x1 ones and patch embeddings do, as one matmul.

    oneDNN would set up a kernel and reorder the weights at every call.
    """
    if len(found := arguments(node, conv1d, conv2d, conv3d)) != 7 or not _is_plain_float32(node, *found[:2]):
        return
    x, weight, bias, stride, padding, dilation, groups = found
    window = tuple(example(weight).shape[2:])
    axes = len(window)
    multiplications = example(node).numel() * math.prod(example(weight).shape[1:])
    # Comparing a symbolic size would tie the graph to a range of sizes.
    if type(multiplications) is not int or multiplications > _MAX_MULTIPLICATIONS:
        return
    if example(x).ndim != axes + 2 or (stride, padding, dilation, groups) != (window, (0,) * axes, (1,) * axes, 1):
        return

    def by_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for axis, size in enumerate(window, 2):
            x = x.unfold(axis, size, size)
        output = linear(x.movedim(1, 1 + axes).flatten(1 + axes), weight.flatten(1))
        return (output if bias is None else output + bias).movedim(-1, 1)

    if layout := _layout(example(node)):
        replace(node, lambda *inputs: by_matmul(*inputs).contiguous(memory_format=layout), x, weight, bias)


def interleave_by_stacking(node: Node) -> None:
    """Stack the values that fill an empty tensor's even and odd columns, as some rotary embeddings do.

    Inductor compiles the two strided writes to a scalar loop that branches at each element.
    """
    if not arguments(node, torch.empty_like) or not example(node).is_contiguous():
        return
    writes = sorted(node.users)[:2]
    if [arguments(write, operator.setitem)[:2] for write in writes] != [(node, _EVEN), (node, _ODD)]:
        return
    values: list[Any] = [write.args[2] for write in writes]
    has_pairs = statically_known_true(example(node).shape[-1] % 2 == 0)
    if not has_pairs or not all(isinstance(v, Node) and torch.is_tensor(v.meta.get("example_value")) for v in values):
        return
    graph, halves = node.graph, []
    later_users = set(node.users) - set(writes)
    proxies: list[Any] = [Proxy(each, GraphAppendingTracer(graph)) for each in (node, *values)]
    empty, *sources = proxies
    for write, source in zip(writes, sources, strict=True):
        with graph.inserting_before(write):
            halves.append(empty[_EVEN].clone().copy_(source))  # which casts and broadcasts as the write does
    with graph.inserting_before(writes[1]):
        filled: Any = torch.stack(halves, -1).flatten(-2)
    for write in writes:
        graph.erase_node(write)
    node.replace_all_uses_with(filled.node, later_users.__contains__, propagate_meta=True)


def _is_plain_float32(*nodes: Node) -> bool:
    values = [node.meta.get("example_value") for node in nodes]
    return all(getattr(v, "dtype", None) == torch.float32 and not hasattr(v, "__tensor_flatten__") for v in values)


def _layout(tensor: Tensor) -> torch.memory_format | None:
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return next((each for each in formats if tensor.is_contiguous(memory_format=each)), None)


RULES = [gelu_as_sigmoid, unfuse_bias, patch_convolution_as_matmul, interleave_by_stacking]
