"""Rewrites of traced FX graphs that keep the arithmetic and lead to faster kernels. None is specific to a model."""

import torch
from torch.fx import GraphModule

from impasto.compilation.rewrites import linear, rotary

BY_DEVICE = {
    "cpu": [linear.gelu_as_sigmoid, linear.unfuse_bias],
    "cuda": [rotary.fuse_norm_and_rope, rotary.stack_as_flip, linear.split_concatenated_input, linear.fuse_gelu],
}


def rewrite(module: GraphModule) -> None:
    for device, rules in BY_DEVICE.items():
        for rule in rules:
            for node in list(module.graph.nodes):
                value = node.meta.get("example_value")
                if isinstance(value, torch.Tensor) and value.device.type == device:
                    rule(node)
    module.recompile()
