"""The rewrite that chooses the library for each large matmul and convolution on a CPU.

torch gives float32 to MKL, which is slow on CPUs other than Intel's. It gives 16-bit floats to oneDNN, which emulates
them at a fifth of float32's speed on a CPU that lacks their instructions.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import conv2d, conv3d, linear
from torch.utils._pytree import tree_leaves

from impasto.compilation.autotune import Candidates, autotune_once
from impasto.compilation.rewrites.fx import argument, arguments, example, replace, traced_sizes

STOCK, ONEDNN, FLOAT32 = "stock", "oneDNN", "through float32"

_MIN_WEIGHTS = 2**17  # with fewer, the time goes to calling the kernel
_MIN_GAIN = 1.1  # the stock call has other rewrites, and a fused bias
_MAX_ROWS, _MAX_SIDE = 256, 16  # of the input that is timed; the ranking holds for larger ones


def choose_library(node: Node) -> None:
    found = arguments(node, linear, conv2d, conv3d)
    if len(found) < 3 or not all(_is_plain(part, node) for part in found[:3] if part is not None):
        return
    (input, weight), settings = map(example, found[:2]), found[3:]
    if node.kwargs or any(isinstance(setting, Node) for setting in tree_leaves(settings)):
        return  # the kernels take only constant settings, by position
    if weight.numel() < _MIN_WEIGHTS or (node.target is not linear and input.ndim != weight.ndim):
        return
    kernels = _kernels(node.target, weight.dtype)
    if len(kernels) == 1:
        return
    shape, weight_shape = _timed_shape(node, input, weight), tuple(map(int, weight.shape))

    def candidates() -> Candidates:
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randn(size, generator=generator).to(weight.dtype) for size in (shape, weight_shape)]
        return {name: functools.partial(kernel, *tensors, None, *settings) for name, kernel in kernels.items()}

    label = f"{str(weight.dtype).removeprefix('torch.')} product of {list(shape)} and {list(weight_shape)}"
    result = autotune_once(label, candidates, weight.device, settings)
    result.require_gain(_MIN_GAIN)
    if result.chosen != STOCK:
        replace(node, kernels[result.chosen], *found)


def _kernels(function: Any, dtype: torch.dtype) -> dict[str, Callable[..., Tensor]]:
    def through_float32(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: object) -> Any:
        return function(input.float(), weight.float(), None if bias is None else bias.float(), *settings).to(dtype)

    if dtype.itemsize == 2:
        return {STOCK: function, FLOAT32: through_float32}
    has_choice = function is linear and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    return {STOCK: function, ONEDNN: torch.ops.impasto.onednn_linear.default} if has_choice else {STOCK: function}


@torch.library.custom_op("impasto::onednn_linear", mutates_args=(), device_types="cpu")
def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An operator of our own, as Inductor takes torch's only with a weight that is frozen into the graph."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input.contiguous(), weight.contiguous(), bias, "none", [], "")
    return output


_onednn_linear.register_fake(lambda input, weight, bias: input.new_empty(*input.shape[:-1], weight.shape[0]))


def _timed_shape(node: Node, input: Tensor, weight: Tensor) -> tuple[int, ...]:
    """Return a shape like the input's, no larger than timing needs. A symbolic size counts as its traced value."""
    sizes: tuple[int, ...] = traced_sizes(input.shape)
    if node.target is linear:
        return min(1 << (torch.Size(sizes[:-1]).numel() - 1).bit_length(), _MAX_ROWS), sizes[-1]
    kernel_side = max(map(int, weight.shape[2:])) * max(tree_leaves(argument(node, 5, "dilation", 1)))
    return 1, sizes[1], *(min(size, max(_MAX_SIDE, kernel_side)) for size in sizes[2:])


def _is_plain(part: object, node: Node) -> bool:
    """Whether an argument is a tensor of the result's dtype, so neither quantized nor autocast."""
    value = part.meta.get("example_value") if isinstance(part, Node) else None
    return torch.is_tensor(value) and value.dtype == example(node).dtype and not hasattr(value, "__tensor_flatten__")
