"""Notices that another thread is calling the user's pipeline with a LoRA scale.

Diffusers multiplies the scale into the LoRA layers for the length of a module's call. Nothing on the layers tells that
from a setting of the user's, so only the other thread's stack can.
"""

from collections.abc import Collection
from types import FrameType

from torch.nn import Module

from impasto.utils.stacks import locals_of, other_stacks


def is_in_scaled_call(modules: Collection[Module]) -> bool:
    """Whether another thread has scaled the LoRAs of one of these modules, and will scale them back."""
    owned = set(map(id, modules))
    return any(_scales(frame, owned) for stack in other_stacks().values() for frame in stack)


def lora_scales(module: Module) -> list[dict[str, float]]:
    return [scales.copy() for layer in module.modules() if isinstance(scales := vars(layer).get("scaling"), dict)]


def _scales(frame: FrameType, owned: set[int]) -> bool:
    code = frame.f_code
    # A pipeline's `__call__` only passes the scale on.
    if "lora_scale" not in code.co_varnames or code.co_name == "__call__":
        return False
    if not frame.f_globals.get("__name__", "").startswith("diffusers."):
        return False
    names = locals_of(frame)
    owner = names.get("self", names.get("components"))  # a module, or a pipeline that is encoding a prompt
    parts = owner, *getattr(owner, "__dict__", {}).copy().values()
    return names.get("lora_scale") not in (None, 1) and not owned.isdisjoint(map(id, parts))
