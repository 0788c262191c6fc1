"""Choosing a device and a precision, and measuring memory."""

import ctypes
import gc
import re
import sys

import psutil
import torch

from impasto.errors import RequestError, one_line
from impasto.options import Precision
from impasto.utils import malloc

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
WITHOUT_FLOAT64 = ("mps",)
CUDA_CONTEXT = 2**29  # roughly the VRAM that a process takes before it allocates any
_LARGE_MODEL_BYTES = 2**30
# Only CUDA's caching allocator raises OutOfMemoryError. These are the messages of CPU, MPS, driver and cuBLAS.
_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|MPS backend out of memory|Invalid buffer size: [\d.]+ [MGT]i?B"
    r"|(CUDA|HIP) error: out of memory|CUBLAS_STATUS_ALLOC_FAILED"
)


def choose_device(name: str) -> torch.device:
    """Resolve a device name. Even "auto" refuses an unusable GPU, since a large model on the CPU looks like a hang."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count)
    device = torch.device(name)
    if (device.index or 0) >= counts[device.type]:
        found = f"torch finds {counts[device.type]} {device.type} devices"
        if device.type == "cuda" and not torch.backends.cuda.is_built():
            found = "this torch is a build without CUDA"
        raise RequestError(f"{name} is not available, as {found}; use auto or cpu", "device")
    if device.type != "cuda":
        return device
    if fault := cuda_fault(device.index or 0):
        raise RequestError(f"{fault}, or use --device cpu", "device")
    return torch.device("cuda", device.index or 0)


def cuda_fault(index: int) -> str | None:
    """Return the cause and the remedy if torch counts this GPU but cannot use it. This creates no CUDA context."""
    try:
        torch.cuda.init()  # device_count asks only NVML, which works with any build of torch
        capability = torch.cuda.get_device_capability(index)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        if found := re.search(r"driver on your system is too old \(found version (\d+)\)", str(error)):
            driver = "CUDA {}.{}".format(*_version(int(found[1])))
            cause = f"the NVIDIA driver runs {driver} at most, and this torch needs CUDA {torch.version.cuda}"
            return f"{cause}; update the driver, install torch and torchvision as built for {driver} or older"
        return f"CUDA does not start ({one_line(error, 200)}); repair the driver until `nvidia-smi` and torch agree"
    if torch.version.hip or _has_kernels(torch.cuda.get_arch_list(), capability):
        return None
    (major, minor), gpu = capability, torch.cuda.get_device_name(index)
    cause = f"this torch has no kernels for the {gpu}, of capability {major}.{minor}"
    return f"{cause}; install torch and torchvision as built for a CUDA version that supports it"


def _has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Machine code (sm) runs on later GPUs of its own generation, and PTX (compute) on every later one."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    return not built or any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built
    )


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that NVIDIA's driver supports, which torch does not report."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return _version(version.value) if version.value else None


def _version(number: int) -> tuple[int, int]:
    return number // 1000, number % 1000 // 10


def default_precision(device: torch.device, weight_bytes: int) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if device.type == "mps":
        return "bf16" if torch.backends.mps.is_macos_or_newer(14, 0) else "fp16"
    # Emulated bfloat16 is up to 100 times slower, and a small model is not bound by arithmetic anyway.
    return "bf16" if weight_bytes >= _LARGE_MODEL_BYTES and torch.cpu._is_avx512_bf16_supported() else "fp32"


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def device_limit(error: BaseException) -> str | None:
    """Return the cause and the remedy if the error says that MPS lacks a dtype or an operator."""
    text = str(error)
    if re.search("MPS framework doesn't support float64|Double to the MPS backend", text):
        return "it computes in float64, which MPS lacks; use --device cpu, or a CUDA GPU"
    if found := re.search(r"operator '(\S+)' is not currently implemented for the MPS device", text):
        return f"MPS lacks the operator {found[1]}; set PYTORCH_ENABLE_MPS_FALLBACK=1, or use --device cpu"
    return None


def release_memory(device: torch.device) -> None:
    """Return the allocator's cached memory to the system."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
    else:
        malloc.trim()


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    try:
        return int(torch.cuda.mem_get_info(device)[0])
    except RuntimeError as error:
        if out_of_memory(error):  # other processes have left too little VRAM even for a context
            return 0
        raise


def context_bytes(device: torch.device) -> int:
    return min(CUDA_CONTEXT, int(torch.cuda.get_device_properties(device).total_memory) // 16)


def usable_bytes(device: torch.device) -> int:
    """Return the VRAM that will be free once this process, which has allocated none, has ended."""
    return min(free_bytes(device) + context_bytes(device), int(torch.cuda.get_device_properties(device).total_memory))


def memory_mb(device: torch.device) -> dict[str, float]:
    """Return the CUDA allocator's usage, or else the process's resident memory. Peaks are since the process began."""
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
