"""The arithmetic of a call, and how fast the device does it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from impasto.models.devices import out_of_memory
from impasto.utils.tensors import synchronize

_LONG_ENOUGH = 0.003  # seconds: far above a call's overhead, and too short to be interrupted every time
_REPEATS = 4
_MARGIN = 1.5  # a host whose cores are all busy times about this much slower, even by a thread's own clock
_MATRIX_SIDES = 128, 256, 512, 1024, 2048, 4096
_TOKENS = 256, 512, 1024, 2048, 4096, 8192, 16384
_HEADS = 4


@dataclass(frozen=True)
class Work:
    """The floating-point operations of a call, or those that the device does in a second."""

    linear: float = 0  # of matrix products and convolutions
    attention: float = 0

    def seconds_at(self, speed: Self) -> float:
        return self.linear / speed.linear + self.attention / speed.attention


def measure_speed(device: torch.device, dtype: torch.dtype, head_size: int) -> Work:
    """Time a matrix product and an attention, each at the smallest size that keeps the device busy.

    A warm-up's own calls cannot tell this: small ones are mostly overhead, and the first are cold.
    """

    def product(side: int) -> tuple[Callable[[], object], int]:
        matrix = torch.full((side, side), 0.01, device=device, dtype=dtype)
        return lambda: torch.nn.functional.linear(matrix, matrix), 2 * side**3

    def attention(tokens: int) -> tuple[Callable[[], object], int]:
        states = torch.full((1, _HEADS, tokens, head_size), 0.01, device=device, dtype=dtype)
        attend = torch.nn.functional.scaled_dot_product_attention
        return lambda: attend(states, states, states), 4 * states.numel() * tokens

    return Work(_best_speed(product, _MATRIX_SIDES, device), _best_speed(attention, _TOKENS, device))


def _best_speed(
    prepare: Callable[[int], tuple[Callable[[], object], int]], sizes: tuple[int, ...], device: torch.device
) -> float:
    best = 0.0
    for size in sizes:
        try:
            call, operations = prepare(size)
            seconds = min(_seconds(call, device) for _ in range(_REPEATS))
        except RuntimeError as error:
            if not out_of_memory(error):
                raise
            return math.inf  # a size that was too small to tell is no ground for a refusal
        best = max(best, operations / max(seconds, 1e-9))
        if seconds > _LONG_ENOUGH and size > sizes[1]:
            break
    return _MARGIN * best


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    # A thread's CPU time leaves out what the other processes of a busy host take.
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    synchronize(device)
    started = clock()
    call()
    synchronize(device)
    return clock() - started
