"""Changes to a traced graph that keep its arithmetic and give the compiler faster kernels. They know no model."""

import torch
from torch.fx import GraphModule

from impasto.compilation.rewrites import products, rotary

BY_DEVICE = {
    "cpu": [products.gelu_by_sigmoid, products.bias_apart],
    "cuda": [rotary.in_one_kernel, rotary.by_flipping, products.in_pieces, products.gelu_in_the_product],
}


def rewrite(module: GraphModule) -> None:
    for device, rules in BY_DEVICE.items():
        for rule in rules:
            for node in list(module.graph.nodes):
                value = node.meta.get("example_value")
                if isinstance(value, torch.Tensor) and value.device.type == device:
                    rule(node)
    module.recompile()
