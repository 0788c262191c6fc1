"""The arguments of one call of a pipeline, which it may write into without changing the request's."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch

from impasto.models.sampling.media_arguments import media_arguments
from impasto.models.sampling.resolve import ResolvedRequest


def run_arguments(
    resolved: ResolvedRequest, device: torch.device, dtype: torch.dtype, vae_dtype: torch.dtype
) -> dict[str, Any]:
    """Copy a request's arguments. Tensors from files go to the model's device, where a Python caller would put them."""
    media, arguments = media_arguments(resolved.signature), {}
    for name, value in resolved.arguments.items():
        if name not in media:
            arguments[name] = value.copy() if type(value) in (dict, list) else value
        elif name in resolved.read_tensors:
            # Latents keep their precision, as many pipelines hold them in fp32 for a denoiser that is not.
            wanted = vae_dtype if media[name].form.on_vae else dtype if "embed" in name else None
            arguments[name] = _copied(value, device, wanted)
        else:
            arguments[name] = _copied(value)
    return arguments


def _copied(value: Any, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype if value.is_floating_point() else None, copy=True)
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if type(value) in (list, tuple):
        return type(value)(_copied(item, device, dtype) for item in value)
    if type(value) is dict:
        return {key: _copied(item, device, dtype) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        vars(condition := copy.copy(value)).update(_copied(vars(value)))
        return condition
    return value
