"""Helpers shared by the built-in adapters, whose denoisers are language models."""

import copy
from collections.abc import Collection
from typing import TypeVar

import torch

from impasto.errors import RequestError

T = TypeVar("T")


class Denoiser(torch.nn.Module):
    """Wraps a model as a denoiser that returns one tensor field of the output, and leaves out the KV cache."""

    def __init__(self, model: torch.nn.Module, field: str) -> None:
        super().__init__()
        self.model = model
        self._field = field

    def forward(self, **inputs: object) -> object:
        return getattr(self.model(**inputs), self._field)


def patched(original: T, **attributes: object) -> T:
    """Return a shallow copy with other attributes. It avoids a module's `setattr`, which would change the original."""
    clone = copy.copy(original)
    vars(clone).update(attributes)
    return clone


def require_cuda(device: torch.device, name: str) -> None:
    try:
        torch.cuda.set_device(device)
    except ValueError:
        raise RequestError(f"is {device}, and the code of {name} runs only on CUDA; use a GPU", "device") from None


def refuse_unless(applies: bool, condition: str, **arguments: object) -> None:
    for key, value in arguments.items():
        if value is not None and not applies:
            raise RequestError(f"{key} has no effect unless {condition}", "diffusers_kwargs")


def check_choice(key: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise RequestError(f"{key} should be one of {', '.join(map(str, choices))}", "diffusers_kwargs")


def check_number(key: str, value: float, least: float, most: float, whole: bool = False) -> None:
    if type(value) not in ((int,) if whole else (int, float)) or not least <= value <= most:
        kind = "a whole number" if whole else "a number"
        raise RequestError(f"{key} should be {kind} from {least:g} to {most:g}", "diffusers_kwargs")
