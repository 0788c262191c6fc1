"""The description of the machine at the head of a report."""

import platform

import psutil
import torch

from impasto.models.devices import driver_cuda_version
from impasto.runtime.host import cpu_name, usable_cores
from impasto.utils.extras import version_of
from impasto.version import __version__

_LIBRARIES = ("diffusers", "transformers", "comfy-kitchen", "torchao", "bitsandbytes", "triton")


def describe(device: torch.device, precision: str) -> list[str]:
    versions = [f"{name} {found}" for name in _LIBRARIES if (found := version_of(name))]
    host_memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB of host memory"
    return [
        f"Impasto {__version__}, Python {platform.python_version()}, {platform.platform()}, {host_memory}",
        f"{device}: {_hardware(device)}; in {precision}",
        ", ".join([f"torch {torch.__version__}", *versions]),
    ]


def _hardware(device: torch.device) -> str:
    if device.type == "mps":
        return "Apple's GPU"
    if device.type == "cpu":
        threads = f"{usable_cores()} cores, {torch.get_num_threads()} in use"
        return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()}), {threads}"
    gpu = torch.cuda.get_device_properties(device)
    facts = [gpu.name, f"{gpu.total_memory / 2**30:.0f} GiB", f"capability {gpu.major}.{gpu.minor}"]
    if driver := driver_cuda_version():
        facts.append("driver for CUDA {}.{}".format(*driver))
    return ", ".join(facts)
