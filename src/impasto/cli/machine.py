"""`impasto info` with no model, which lists this machine's devices, libraries and extras."""

import platform
import sys
from collections.abc import Iterator

import psutil
import torch
from packaging.requirements import Requirement
from rich.filesize import decimal

from impasto.cli.terminal import table
from impasto.errors import RequestError
from impasto.models.devices import choose_device, cuda_fault
from impasto.runtime.host import usable_cores
from impasto.utils.extras import EXTRAS, install_hint, version_of
from impasto.version import __version__

_LIBRARIES = ("torch", "diffusers", "transformers", "accelerate", "peft", "av", "triton")


def run_machine() -> None:
    print(f"Impasto {__version__}, with Python {platform.python_version()} ({sys.executable}) on {platform.platform()}")
    sections: dict[str, list[tuple[str, ...]]] = {
        f"Devices (--device auto picks {_automatic_device()})": list(_devices()),
        "Libraries": [(name, version_of(name) or "missing") for name in _LIBRARIES],
        "Extras": list(_extras()),
    }
    for title, rows in sections.items():
        print(f"\n{title}:", *table(rows), sep="\n")
    for index in range(torch.cuda.device_count()):
        if fault := cuda_fault(index):
            print(f"\ncuda:{index} cannot be used: {fault}, or use --device cpu.")


def _automatic_device() -> str:
    try:
        return str(choose_device("auto"))
    except RequestError:
        return "none, as the GPU cannot be used"


def _devices() -> Iterator[tuple[str, ...]]:
    for index in range(torch.cuda.device_count()):
        if cuda_fault(index):
            continue
        gpu = torch.cuda.get_device_properties(index)  # reading free memory would create a CUDA context on each GPU
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        yield f"cuda:{index}", f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {runtime}", decimal(gpu.total_memory)
    if torch.backends.mps.is_available():
        yield "mps", "Apple's GPU", "shares the CPU's memory"
    memory, vectors = psutil.virtual_memory(), torch.backends.cpu.get_cpu_capability()
    free = f"{decimal(memory.total)}, {decimal(memory.available)} free"
    yield "cpu", f"{platform.machine()} ({vectors}), {usable_cores()} cores", free


def _extras() -> Iterator[tuple[str, ...]]:
    for extra, needs in EXTRAS.items():
        if hint := install_hint(extra):
            yield extra, "missing", hint
        else:
            names = [Requirement(line).name for line in needs.values()]
            yield extra, "installed", ", ".join(f"{name} {version_of(name) or '(another build)'}" for name in names)
