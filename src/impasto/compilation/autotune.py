"""Timing several ways to compute one thing, and dropping those that compute something else."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from impasto.errors import one_line
from impasto.utils.tensors import errors, synchronize, tensors_in

_LEAST_GAIN = 1.01  # below which the simpler way stays
_ROUNDS = range(2, 16)
_SECONDS = 3  # for each entrant
_ONE_IS_ENOUGH = 1  # seconds


@dataclass
class AutotuneResult:
    """The first entrant is the stock way, and the others follow from the simplest on."""

    what: str
    seconds: dict[str, float] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    barred: set[str] = field(default_factory=set)  # by the user's choice

    @property
    def winner(self) -> str:
        best, *others = (name for name in self.seconds if name not in self.barred)
        for name in others:
            if self.beats(name, best):
                best = name
        return best

    def beats(self, name: str, other: str) -> bool:
        return name in self.seconds and self.seconds[name] * _LEAST_GAIN < self.seconds[other]

    def __str__(self) -> str:
        times = ", ".join(f"{name} {seconds * 1000:.3g} ms" for name, seconds in self.seconds.items())
        return f"{self.what}: {self.winner} ({times})"

    def report(self) -> dict[str, Any]:
        times = {name: round(seconds * 1000, 3) for name, seconds in self.seconds.items()}
        return {"what": self.what, "chosen": self.winner, "ms": times, "failed": self.faults}


def race(
    what: str,
    entrants: Mapping[str, Callable[[], Any]],
    device: torch.device,
    slack: float = 1,
    quantized: bool = False,
) -> AutotuneResult:
    """An error in the stock way is raised. `slack` and `quantized` activations widen what counts as rounding."""
    result, (stock, *others) = AutotuneResult(what), entrants
    expected = entrants[stock]()
    for name in others:
        try:
            if not all(error <= slack for error in errors(entrants[name](), expected, quantized)):
                result.faults[name] = "its output differs by more than rounding"
        except Exception as error:
            result.faults[name] = one_line(error, 200)
    del expected
    result.seconds = {name: math.inf for name in entrants if name not in result.faults}
    # In turns, and the best of each, since whatever else the machine does can only slow one down.
    for finished in range(_ROUNDS.stop):
        if finished and finished * result.seconds[stock] > (_SECONDS if finished in _ROUNDS else _ONE_IS_ENOUGH):
            break
        for name, best in result.seconds.items():
            result.seconds[name] = min(best, timed(entrants[name], device))
    return result


def size_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Of a call's first sample, to name its race."""
    return " x ".join(map(str, next((t.shape for t in tensors_in((args, kwargs)) if t.ndim > 1), ())))


def timed(function: Callable[[], Any], device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - started
