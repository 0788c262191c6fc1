"""The ways in which autotuning times a call."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from impasto.utils.tensors import synchronize

_HEAD_START_CYCLES = 4_000_000  # of a GPU, so about 2 ms; launching one candidate's kernels takes well under 1 ms
_THREAD = threading.local()


class Timed(NamedTuple):
    """A call's output, and the time that it took."""

    output: object
    seconds: float


def timed(function: Callable[[], object], device: torch.device) -> Timed:
    synchronize(device)
    started = _clock()
    output = function()
    synchronize(device)
    return Timed(output, _clock() - started)


def time_call(function: Callable[[], object], device: torch.device) -> float:
    return timed(function, device).seconds


def time_cuda_kernels(function: Callable[[], object], device: torch.device) -> float:
    """Time a call's kernels without their launch, which takes the host longer than a short kernel runs.

    Inside a model the host is ahead of the GPU, so here the GPU is kept waiting until the kernels are queued.
    """
    with torch.cuda.device(device):  # in the background compiler's process, the current GPU is the first
        torch.cuda._sleep(_HEAD_START_CYCLES)
    return _time_in_stream(function, device)


def time_cuda_loop(function: Callable[[], object], device: torch.device) -> float:
    """Time the second of two calls in a row, as a denoising loop makes them.

    A GPU under full load lowers its clock, so a single call is faster after a candidate that left the GPU partly idle.
    """
    function()
    return _time_in_stream(function, device)


@contextmanager
def untimed() -> Iterator[None]:
    """Leave work that is done only once, such as compiling, out of the times that `timed` measures around it."""
    started = _clock()
    try:
        yield
    finally:
        _THREAD.untimed = time.perf_counter() - started


def _time_in_stream(function: Callable[[], object], device: torch.device) -> float:
    stream = torch.cuda.current_stream(device)
    start = stream.record_event(torch.cuda.Event(enable_timing=True))
    function()
    end = stream.record_event(torch.cuda.Event(enable_timing=True))
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _clock() -> float:
    return time.perf_counter() - float(getattr(_THREAD, "untimed", 0))
