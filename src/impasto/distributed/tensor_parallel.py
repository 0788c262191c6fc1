"""Tensor parallelism, by the plans of diffusers: each rank holds a slice of the blocks' weights."""

from typing import Any
from unittest.mock import patch


def obstacle(denoiser: Any, degree: int) -> str | None:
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


def slice_weights(denoiser: Any, mesh: Any) -> None:
    """Before they go to the device, which then never holds more than its slice."""
    from diffusers import TensorParallelConfig
    from diffusers.hooks import tensor_parallel

    config = TensorParallelConfig(mesh.size(), mesh)
    config.setup(mesh.get_local_rank(), mesh.size(), None, mesh)
    # diffusers lists no CPU, though torch's own layers, which do the work, run there.
    with patch.object(tensor_parallel, "_SUPPORTED_TP_DEVICES", (mesh.device_type,)):
        tensor_parallel.apply_tensor_parallel(denoiser, config, denoiser._tp_plan)
