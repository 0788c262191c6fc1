"""What the adapters of language models that denoise have in common."""

import copy
from collections.abc import Collection
from typing import Any

import torch

from impasto.errors import RequestError


class OneField(torch.nn.Module):
    """A model as a denoiser: of its output it returns one tensor, and leaves the KV cache with the caller."""

    def __init__(self, model: torch.nn.Module, field: str) -> None:
        super().__init__()
        self.model = model
        self._field = field

    def forward(self, **inputs: Any) -> Any:
        return getattr(self.model(**inputs), self._field)


def altered(original: Any, **attributes: Any) -> Any:
    """A shallow copy with other attributes or methods. A module's own `setattr` would write into the original."""
    mine = copy.copy(original)
    vars(mine).update(attributes)
    return mine


def require_cuda(device: torch.device, name: str) -> None:
    try:
        torch.cuda.set_device(device)
    except ValueError:
        raise RequestError(f"is {device}, and the code of {name} runs only on CUDA; use a GPU", "device") from None


def refuse_unless(applies: bool, condition: str, **arguments: Any) -> None:
    for key, value in arguments.items():
        if value is not None and not applies:
            raise RequestError(f"{key} has no effect unless {condition}", "diffusers_kwargs")


def check_choice(key: str, value: Any, choices: Collection[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise RequestError(f"{key} should be one of {', '.join(map(str, choices))}", "diffusers_kwargs")


def check_number(key: str, value: Any, least: float, most: float, whole: bool = False) -> None:
    if type(value) not in ((int,) if whole else (int, float)) or not least <= value <= most:
        kind = "a whole number" if whole else "a number"
        raise RequestError(f"{key} should be {kind} from {least:g} to {most:g}", "diffusers_kwargs")
