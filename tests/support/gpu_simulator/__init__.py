"""A simulated cuda:0 that computes on the CPU, so that the GPU tests run where there is no GPU.

It has real values, CUDA's rules against mixing devices, a capacity, and counts of copies and synchronizations. Code
sees `device.type == "cuda"` and takes its CUDA branches. That proves placement and memory, never speed or kernels:
see docs/internals/testing.md. `IMPASTO_TEST_DEVICE=simulated` turns it on, and the `simulated_gpu` fixture
gives its `State`.
"""

import os
from pathlib import Path

from gpu_simulator import cuda_api, libraries, placement
from gpu_simulator.state import CAPACITY_VARIABLE, State, state

__all__ = ["CAPACITY_VARIABLE", "State", "install", "install_in_children", "state"]


def install():
    """Install the simulated GPU in this process. It cannot be removed."""
    if not state.installed:
        state.installed = True
        cuda_api.install()
        placement.install()
        libraries.install()


def install_in_children():
    """Give each Python process that this one starts a device of its own, when it imports torch."""
    folder, paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, [folder, *paths])))
