"""The simulated GPU's memory use and counters."""

import os
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch

CAPACITY_VARIABLE = "IMPASTO_SIMULATED_GPU_BYTES"  # sets the capacity of a process that a test starts

_OWN_FOLDERS = os.path.dirname(__file__), os.path.dirname(torch.__file__)


@dataclass
class State:
    """The simulated GPU's state. Sizes are in bytes, and `syncs` is keyed by the `file:line` that caused each."""

    capacity: int = int(os.environ.get(CAPACITY_VARIABLE, 24 * 2**30))
    capability: tuple[int, int] = (8, 9)
    has_float64: bool = True  # MPS has not
    seed_mask: int = 0x5A5A5A5A  # flips bits of the GPU's seeds; with 0, it draws the CPU's numbers
    used: int = 0
    peak: int = 0
    uploaded: int = 0
    downloaded: int = 0
    syncs: Counter = field(default_factory=Counter)  # times that the host waited for the device

    installed: bool = False
    fraction: float = 1.0  # of the capacity, that this process may take
    sync_is_error: bool = False
    broken: bool = False  # by a device-side assert, after which every call fails
    pinned: dict[int, int] = field(default_factory=dict)  # the sizes of page-locked ranges, by their addresses

    def reset_counts(self):
        self.peak, self.uploaded, self.downloaded = self.used, 0, 0
        self.syncs.clear()

    def allocate(self, size):
        if self.used + size > self.capacity * self.fraction:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes, with {self.used} in use")
        self.used += size
        self.peak = max(self.peak, self.used)

    def free(self, size):
        self.used -= size

    def synchronize(self):
        self.check_context()
        if self.sync_is_error:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.syncs[call_site()] += 1

    def count_copy(self, size, to_gpu, non_blocking=False):
        if to_gpu:
            self.uploaded += size
        else:
            self.downloaded += size
        if non_blocking:
            self.check_context()
        else:
            self.synchronize()

    def check_context(self):
        if self.broken:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def call_site():
    """Return the innermost `file:line` that is neither torch's nor the simulator's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(tuple(folder + os.sep for folder in _OWN_FOLDERS)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.split('site-packages/')[-1].split('/src/')[-1]}:{frame.f_lineno}"


state = State()
