"""The arithmetic of a call, and how fast the device does it."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import torch

from impasto.utils.tensors import synchronize

_LONG_ENOUGH = 0.003  # seconds: far above a call's overhead, and too short to be interrupted every time
_REPEATS = 3
_MARGIN = 1.5  # a host whose cores are all busy times about this much slower, even by a thread's own clock
_SCALES = 1, 2, 4, 8, 16, 32
_WIDEST_PRODUCT, _WIDEST_CONVOLUTION = 2048, 256  # wider layers are no faster, and would take long to time
_HEADS = 4
_MOVED_VALUES = 2**21
PROBE_BYTES = 2 * 4 * _SCALES[-1] * _MOVED_VALUES  # about the most that timing takes, if so much is free

_Shape = TypeVar("_Shape")
_Probe = tuple[Callable[[], object], int]  # a call, and how much work it is


@dataclass(frozen=True)
class Work:
    """The work of a call, or what the device does in a second."""

    linear: float = 0  # floating-point operations of matrix products and convolutions
    attention: float = 0  # and those of attention
    moved: float = 0  # values that norms, activations and copies write

    def seconds_at(self, speed: Self) -> float:
        return self.linear / speed.linear + self.attention / speed.attention + self.moved / speed.moved


class Layer(NamedTuple):
    """The shape of a convolution or, with no kernel, of a matrix product."""

    inputs: int
    outputs: int
    kernel: tuple[int, ...] = ()


class Shapes:
    """How a network's operations divide among shapes. Narrow layers and small heads reach far less of a peak speed."""

    def __init__(self) -> None:
        self.layers = Counter[Layer]()
        self.head_sizes = Counter[int]()


def measure_speed(shapes: Shapes, device: torch.device, dtype: torch.dtype) -> Work:
    """Time the layer and the attention that do most of the work, each at the smallest size that fills the device."""
    filled = functools.partial(torch.full, fill_value=0.01, device=device, dtype=dtype)

    def layer(shape: Layer, scale: int) -> _Probe:
        kernel = shape.kernel
        inputs, outputs = (min(width, _WIDEST_CONVOLUTION if kernel else _WIDEST_PRODUCT) for width in shape[:2])
        weight = filled((outputs, inputs, *kernel))
        positions = scale**2 * max(64, 2**16 // max(inputs, outputs) // (4 if kernel else 1))
        if not kernel:
            rows = filled((positions, inputs))
            return lambda: torch.nn.functional.linear(rows, weight), 2 * positions * weight.numel()
        sides = [1, positions // (8 * scale), 8 * scale][-len(kernel) :] if len(kernel) > 1 else [positions]
        states = filled((1, inputs, *(side + size - 1 for side, size in zip(sides, kernel, strict=True))))
        convolve = getattr(torch.nn.functional, f"conv{len(kernel)}d")
        return lambda: convolve(states, weight), 2 * math.prod(sides) * weight.numel()

    def attention(head_size: int, scale: int) -> _Probe:
        states = filled((1, _HEADS, tokens := 256 * scale, head_size))
        attend = torch.nn.functional.scaled_dot_product_attention
        return lambda: attend(states, states, states), 4 * states.numel() * tokens

    def movement(scale: int) -> _Probe:
        values = filled((scale * _MOVED_VALUES,))
        return lambda: torch.nn.functional.silu(values), values.numel()

    def speed(prepare: Callable[[_Shape, int], _Probe], counts: Counter[_Shape]) -> float:
        return _best_speed(functools.partial(prepare, counts.most_common(1)[0][0]), device) if counts else math.inf

    return Work(speed(layer, shapes.layers), speed(attention, shapes.head_sizes), _best_speed(movement, device))


def _best_speed(prepare: Callable[[int], _Probe], device: torch.device) -> float:
    best = 0.0
    for scale in _SCALES:
        try:
            call, work = prepare(scale)
            seconds = min(_seconds(call, device) for _ in range(_REPEATS))
        except RuntimeError:  # as for a lack of memory; what could not be timed is no ground for a refusal
            return math.inf
        best = max(best, work / max(seconds, 1e-9))
        if seconds > _LONG_ENOUGH and scale > 1:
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
