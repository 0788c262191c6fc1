"""The rewrites for a CPU."""

import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import linear

from impasto.compilation.rewrites.fx import example, is_tanh_gelu, linear_arguments, replace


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


RULES = [gelu_as_sigmoid, unfuse_bias]
