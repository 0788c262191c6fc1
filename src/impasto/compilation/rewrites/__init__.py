"""Rewrites of traced FX graphs that keep the arithmetic and lead to faster kernels. None is specific to a model."""

import torch
from torch.fx import GraphModule

from impasto.compilation.rewrites import cpu, cuda, int8, matmul

BY_DEVICE = {"cpu": [*int8.RULES, matmul.choose_library, *cpu.RULES], "cuda": [*int8.RULES, *cuda.RULES]}


def rewrite(module: GraphModule) -> None:
    for device, rules in BY_DEVICE.items():
        for rule in rules:
            for node in list(module.graph.nodes):
                value = node.meta.get("example_value")
                if isinstance(value, torch.Tensor) and value.device.type == device:
                    rule(node)
    module.recompile()
