"""A pipeline's components: the role of each, and its structure before any weights are loaded."""

import inspect
import re
from typing import Any, Literal

import diffusers
import torch
import transformers

from impasto.errors import RequestError
from impasto.models.checkpoint import VAE_NAMES, Checkpoint
from impasto.models.in_memory.copies import Copier

Role = Literal["denoiser", "text encoder", "image encoder", "VAE"]


def role_of(name: str, component_class: type | None) -> Role | None:
    """Infer a component's role from its name and its class, which is None where it is not known yet."""
    if component_class is not None and not issubclass(component_class, torch.nn.Module):
        return None
    if name in VAE_NAMES or "vae" in name:
        return "VAE"
    if "encoder" in name:
        return "image encoder" if "image" in name else "text encoder" if re.search("text|language", name) else None
    if "controlnet" in name:
        return None
    parameters = inspect.signature(component_class.forward).parameters if component_class else ()
    takes_time = any(re.fullmatch("t|timestep.*", parameter) for parameter in parameters)
    return "denoiser" if takes_time or re.search("transformer|unet|denoiser", name) else None


def class_of(checkpoint: Checkpoint, name: str) -> Any:
    """Return a component's class, or None if it is in the model's own code."""
    if name in checkpoint.objects:
        return type(checkpoint.objects[name])
    library, class_name = checkpoint.components[name]
    package = {"diffusers": diffusers, "transformers": transformers}.get(library)
    return getattr(package or getattr(diffusers.pipelines, library, None), class_name, None)


def parts_for(checkpoint: Checkpoint, role: Role) -> dict[str, type | None]:
    """Return the classes of the components in a role, by name."""
    classes = {name: class_of(checkpoint, name) for name in checkpoint.components}
    return {name: found for name, found in classes.items() if role_of(name, found) == role}


def require_role(checkpoint: Checkpoint, role: Role, field: str) -> dict[str, type | None]:
    """Return the components in a role, and refuse the load option `field` if the model has none."""
    is_attached = role == "image encoder" and checkpoint.options.ip_adapter_path
    if not (classes := parts_for(checkpoint, role)) and not is_attached:
        raise RequestError(f"{checkpoint.name} has no {role}; drop it", field)
    return classes


def skeleton(checkpoint: Checkpoint, name: str) -> Any:
    """Build a component on the meta device. Return None if it cannot be built from its configuration alone."""
    if isinstance(module := checkpoint.objects.get(name), torch.nn.Module):
        return Copier(on_meta=True)(module)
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
    except Exception:  # as when it reads a tensor's values while it is built; a bad config is reported by loading
        return None
