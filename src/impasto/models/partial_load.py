"""Loading one part of a pipeline, for a process that runs only its encode, denoise or decode stage.

The other parts' components become placeholders with shapes and no weights, so that the pipeline's code still runs.
"""

import re
from typing import Literal

import torch

from impasto.models.checkpoint import Checkpoint
from impasto.models.components import class_of, role_of, skeleton

Part = Literal["encode", "denoise", "decode"]


def part_of(name: str, component_class: type | None) -> Part | None:
    """Return the part that runs a component, or None for a VAE, which is shared by encode and decode."""
    role = role_of(name, component_class)
    if role == "VAE":
        return None
    if role == "denoiser" or re.search("controlnet|motion_adapter", name):
        return "denoise"
    return "decode" if re.search("vocoder|safety|decoder|sound_tokenizer", name) else "encode"


def holds(part: Part, name: str, component_class: type | None) -> bool:
    """Whether a process that runs `part` needs this component's weights."""
    owner = part_of(name, component_class)
    return owner == part or (owner is None and part != "denoise")


def placeholders(
    checkpoint: Checkpoint, part: Part, dtype: torch.dtype, device: torch.device
) -> dict[str, torch.nn.Module]:
    """Build placeholders for the other parts' large components, whose files then need not be read."""
    found = {}
    for name in checkpoint.components:
        component_class = class_of(checkpoint, name)
        large = role_of(name, component_class) not in (None, "VAE")
        if large and not holds(part, name, component_class) and (module := skeleton(checkpoint, name)) is not None:
            found[name] = torch.nn.Module.to(module, dtype).eval()  # diffusers' own `to` warns of every cast
            _drop_weights(module, device)
    return found


def keep_part(modules: dict[str, torch.nn.Module], part: Part, device: torch.device) -> None:
    """Drop the loaded weights that `part` does not need. Buffers stay, since pipelines read them."""
    for name, module in modules.items():
        if not holds(part, name, type(module)):
            _drop_weights(module, device)
        elif part_of(name, type(module)) is None:
            half = getattr(module, "decoder" if part == "encode" else "encoder", None)
            if isinstance(half, torch.nn.Module):
                _drop_weights(half, None)


def _drop_weights(root: torch.nn.Module, device: torch.device | None) -> None:
    for module in root.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                module._parameters[name] = torch.nn.Parameter(_placeholder(weight, device), requires_grad=False)
        for name, buffer in module._buffers.items():
            if buffer is not None and device is not None:
                module._buffers[name] = _placeholder(buffer, device) if buffer.is_meta else buffer.to(device)


def _placeholder(like: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Return a tensor that takes no memory. It is NaN, so that code which does compute with it fails visibly."""
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=device or like.device).expand(like.shape)
