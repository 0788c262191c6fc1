"""Tensor parallelism, by the plans of diffusers: each rank holds a shard of the blocks' weights."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from impasto.distributed.diffusers_patches import allow_tensor_parallel_on


def obstacle(denoiser: Any, degree: int) -> str | None:
    """Return the reason why the denoiser's weights cannot be sharded over `degree` ranks, if there is one."""
    name, heads = type(denoiser).__name__, denoiser.config.get("num_attention_heads")
    if not (plan := getattr(denoiser, "_tp_plan", None)):
        return f"diffusers has no tensor-parallel plan for {name}"
    if heads and heads % degree:
        return f"{degree} ranks cannot share {heads} attention heads evenly"
    from diffusers.hooks.tensor_parallel import resolve_tp_shard_specs

    try:
        resolve_tp_shard_specs(denoiser, plan, degree)
    except ValueError:
        return f"{degree} does not divide the widths of {name}'s layers"
    return None


def shard_weights(denoiser: torch.nn.Module, mesh: DeviceMesh) -> None:
    """Keep only this rank's shard. Call it before the weights go to the device, which then never holds more."""
    from diffusers import TensorParallelConfig
    from diffusers.hooks import tensor_parallel

    config = TensorParallelConfig(mesh.size(), mesh)
    config.setup(mesh.get_local_rank(), mesh.size(), None, mesh)
    with allow_tensor_parallel_on(mesh.device_type):
        tensor_parallel.apply_tensor_parallel(denoiser, config, denoiser._tp_plan)
