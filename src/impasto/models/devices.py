"""Choosing a device and a precision, and measuring memory."""

import ctypes
import gc
import platform
import sys

import psutil
import torch

from impasto.errors import RequestError
from impasto.options import Precision

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_LARGE_MODEL_BYTES = 2**30


def choose_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count)
    device = torch.device(name)
    if (device.index or 0) >= counts[device.type]:
        found = f"{counts[device.type]} {device.type} devices"
        raise RequestError(f"{name} is not available, as torch finds {found}; use auto or cpu", "device")
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver can run, as torch does not tell."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def default_precision(device: torch.device, weight_bytes: int) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if device.type == "mps":
        return "bf16" if torch.backends.mps.is_macos_or_newer(14, 0) else "fp16"
    # Emulated bfloat16 is up to 100 times slower, and a small model is not bound by arithmetic anyway.
    return "bf16" if weight_bytes >= _LARGE_MODEL_BYTES and torch.cpu._is_avx512_bf16_supported() else "fp32"


def out_of_memory(error: BaseException) -> bool:
    texts = ("can't allocate memory", "MPS backend out of memory")  # these allocators raise a plain RuntimeError
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in texts)


def release_memory(device: torch.device) -> None:
    """Hand the allocator's spare memory back to the system."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available)


def memory_mb(device: torch.device) -> dict[str, float]:
    """The CUDA allocator's figures, or elsewhere the process's resident memory. Peaks are since its start."""
    if device.type == "cuda":
        cuda = torch.cuda
        readers = (cuda.memory_allocated, cuda.memory_reserved, cuda.max_memory_allocated, cuda.max_memory_reserved)
        sizes = [read(device) for read in readers]
    else:
        now = psutil.Process().memory_info().rss
        peak = max(now, _peak_resident_bytes())
        sizes = [now, now, peak, peak]
    names = ("allocated_mb", "reserved_mb", "peak_allocated_mb", "peak_reserved_mb")
    return {name: round(size / 2**20, 2) for name, size in zip(names, sizes, strict=True)}


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
