"""Reads and shifts the timestep in a denoiser call, whatever its scale and direction."""

import re
from dataclasses import replace

import torch

from impasto.accelerators.base import DenoiserInput
from impasto.accelerators.block_cache.stack import forward_parameters

_NAME = re.compile(r"t|sigma|(\w+_)?timesteps?")
Timestep = torch.Tensor | int | float


def timestep_of(call: DenoiserInput) -> float | None:
    """Return the timestep of a call, if it has one. Where each token has its own, that is the largest."""
    return next((float(torch.as_tensor(value).max()) for value in _timesteps(call).values()), None)


def with_timestep_shift(call: DenoiserInput, shift: float) -> DenoiserInput:
    """Return a call with `shift` added to its timestep. Tokens that have another, as an input image's do, keep it."""
    if (level := timestep_of(call)) is None:
        return call
    args, kwargs = list(call.args), dict(call.kwargs)
    for key, value in _timesteps(call).items():
        moved: Timestep
        if isinstance(value, torch.Tensor):
            moved = torch.where(value == level, value + (shift if value.is_floating_point() else round(shift)), value)
        else:
            moved = type(value)(value + shift) if value == level else value
        if isinstance(key, int):
            args[key] = moved
        else:
            kwargs[key] = moved
    return replace(call, args=tuple(args), kwargs=kwargs)


def _timesteps(call: DenoiserInput) -> dict[int | str, Timestep]:
    """Return the arguments that hold timesteps, by position or by keyword."""
    positional = zip(forward_parameters(call.denoiser), enumerate(call.args), strict=False)
    keywords = ((name, (name, value)) for name, value in call.kwargs.items())
    named: list[tuple[str, tuple[int | str, object]]] = [*positional, *keywords]
    return {key: value for name, (key, value) in named if _NAME.fullmatch(name) and isinstance(value, Timestep)}
