"""A model of which one process holds only a part. The rest keeps its shapes, so that the pipeline's code still runs."""

import re
from typing import Any, Literal

import torch

from impasto.models.checkpoint import Checkpoint
from impasto.models.components import class_of, role_of, skeleton

Part = Literal["encode", "denoise", "decode"]


def part_of(name: str, part_class: Any) -> Part | None:
    """None for a VAE, which has a half at each end."""
    role = role_of(name, part_class)
    if role == "VAE":
        return None
    if role == "denoiser" or re.search("controlnet|motion_adapter", name):
        return "denoise"
    return "decode" if re.search("vocoder|safety|decoder|sound_tokenizer", name) else "encode"


def holds(part: Part, name: str, part_class: Any) -> bool:
    home = part_of(name, part_class)
    return home == part or (home is None and part != "denoise")


def unloaded(checkpoint: Checkpoint, part: Part, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Stand-ins for the large components of the other parts, whose files then need not be read."""
    found = {}
    for name in checkpoint.components:
        part_class = class_of(checkpoint, name)
        large = role_of(name, part_class) not in (None, "VAE")
        if large and not holds(part, name, part_class) and (shape := skeleton(checkpoint, name)) is not None:
            found[name] = torch.nn.Module.to(shape, dtype).eval()  # diffusers' own `to` warns of every cast
            _hollow(shape, device)
    return found


def keep_part(modules: dict[str, Any], part: Part, device: torch.device) -> None:
    """Drop the weights that were loaded only for their shapes. Buffers stay, since pipelines read them."""
    for name, module in modules.items():
        if not holds(part, name, type(module)):
            _hollow(module, device)
        elif part_of(name, type(module)) is None:
            half = getattr(module, "decoder" if part == "encode" else "encoder", None)
            if isinstance(half, torch.nn.Module):
                _hollow(half, None)


def _hollow(root: torch.nn.Module, device: torch.device | None) -> None:
    for module in root.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                module._parameters[name] = torch.nn.Parameter(_blank(weight, device), requires_grad=False)
        for name, buffer in module._buffers.items():
            if buffer is not None and device is not None:
                module._buffers[name] = _blank(buffer, device) if buffer.is_meta else buffer.to(device)


def _blank(like: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """It takes no memory. It is NaN, so that code which computes with it after all fails and does not mislead."""
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=device or like.device).expand(like.shape)
