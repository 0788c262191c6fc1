"""A pipeline's components: what each is for, and its shape before any weights are loaded."""

import inspect
import re
from typing import Any, Literal

import diffusers
import torch
import transformers

from impasto.models.checkpoint import VAE_NAMES, Checkpoint

Role = Literal["denoiser", "text encoder", "image encoder", "VAE"]


def role_of(name: str, part_class: Any) -> Role | None:
    """`part_class` is None where it is not known yet."""
    if part_class is not None and not issubclass(part_class, torch.nn.Module):
        return None
    if name in VAE_NAMES or "vae" in name:
        return "VAE"
    if "encoder" in name:
        return "image encoder" if "image" in name else "text encoder" if re.search("text|language", name) else None
    if "controlnet" in name:
        return None
    parameters = inspect.signature(part_class.forward).parameters if part_class else ()
    takes_time = any(re.fullmatch("t|timestep.*", parameter) for parameter in parameters)
    return "denoiser" if takes_time or re.search("transformer|unet|denoiser", name) else None


def class_of(checkpoint: Checkpoint, name: str) -> Any:
    """None for a class that the model brings itself."""
    library, class_name = checkpoint.components[name]
    home = {"diffusers": diffusers, "transformers": transformers}.get(library)
    return getattr(home or getattr(diffusers.pipelines, library, None), class_name, None)


def parts_for(checkpoint: Checkpoint, role: Role) -> dict[str, Any]:
    """The names and classes of the components in a role."""
    classes = {name: class_of(checkpoint, name) for name in checkpoint.components}
    return {name: found for name, found in classes.items() if role_of(name, found) == role}


def skeleton(checkpoint: Checkpoint, name: str) -> Any:
    """The component with shapes and no values, or None if it cannot be built from its configuration alone."""
    found = class_of(checkpoint, name)
    if found is None or not issubclass(found, diffusers.ModelMixin | transformers.PreTrainedModel):
        return None
    config = checkpoint.config_of(name) or checkpoint.config_of("")  # old checkpoints have no subfolders
    if not config:
        return None
    try:
        with torch.device("meta"):
            if issubclass(found, diffusers.ModelMixin):
                return found.from_config(config)
            return found(found.config_class.from_dict(config))
    except Exception:  # such as one that reads a tensor's values while it is built; loading reports a bad config
        return None
