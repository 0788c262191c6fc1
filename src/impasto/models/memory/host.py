"""Host memory: how much this process may use within its container's limits, and pinning weights in it."""

import logging
import mmap
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

_log = logging.getLogger(__name__)
_ALIGNMENT = 512
_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_MAX_RESERVE = 4 * 2**30  # left unpinned for outputs and the page cache; an eighth of a small machine's memory
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By controller, which is empty in cgroup v2: the files with the limit and the usage, and the prefix in memory.stat.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class HostMemory:
    """Host memory in bytes. The page cache counts as available, since the system gives it up on demand."""

    total: int
    available: int
    swap: int = 0


def host_memory() -> HostMemory:
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for limit, used in _cgroup_limits():
        total, available = min(total, limit), min(available, max(0, limit - used))
    return HostMemory(total, available, psutil.swap_memory().total)


def allocatable_bytes() -> int:
    """Return how much more this process can allocate, within the host's memory, its cgroups' and its own limits."""
    if sys.platform != "linux":  # swap grows on demand there, and no limit on address space is enforced
        return int(psutil.virtual_memory().total + psutil.swap_memory().total)
    room = min([psutil.virtual_memory().available + psutil.swap_memory().free, *(a - b for a, b in _cgroup_limits())])
    process = psutil.Process()
    memory = process.memory_info()
    for resource, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            room = min(room, limit - used)
    return max(0, int(room))


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit of this process's cgroup and of each ancestor, with the usage that cannot be reclaimed."""
    try:
        groups = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:  # not Linux
        return
    for _, controller, path in (group for group in groups if group[1] in _FILES):
        limit_file, usage_file, prefix = _FILES[controller]
        own = PurePosixPath(path.lstrip("/"))
        for folder in (_CGROUPS / controller / level for level in (own, *own.parents)):
            try:
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # a level that the container hides, or whose limit is "max"
                continue
            yield limit, usage - sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def pin(weights: Iterable[torch.Tensor], device: torch.device) -> bool:
    """Move weights into pinned memory in place, for asynchronous copies. Return False if no more can be pinned.

    Torch's pinned allocator rounds each size up to a power of two and never frees, which could take twice a model's
    size permanently. So ordinary memory is registered with CUDA instead.
    """
    unpinned = {
        id(t): t for weight in weights for t in _inner_tensors(weight) if t.is_cpu and t.numel() and not t.is_pinned()
    }
    sizes = [_round_up(tensor.nbytes, _ALIGNMENT) for tensor in unpinned.values()]
    if not sizes:
        return True
    host = host_memory()
    if host.available - sum(sizes) < min(_MAX_RESERVE, host.total // 8):
        # Weights that are mapped from a file can be dropped and read again, and pinned ones cannot.
        _log.warning("host memory is too short to pin all the weights, so offload is slower")
        return False
    if (memory := _allocate_pinned(sum(sizes), device)) is None:
        return False
    with torch.inference_mode(False), torch.no_grad():
        for tensor, chunk in zip(unpinned.values(), torch.from_numpy(memory)[: sum(sizes)].split(sizes), strict=True):
            strides = torch.empty_like(tensor, device="meta").stride()
            moved = chunk.view(tensor.dtype).as_strided(tensor.shape, strides)
            moved.copy_(tensor)
            tensor.data = moved
    return True


def _inner_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the plain tensors that hold a weight's bytes. A quantized weight is a subclass that wraps several."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _inner_tensors(getattr(tensor, name))
    else:
        yield tensor


def _allocate_pinned(size: int, device: torch.device) -> NDArray[np.uint8] | None:
    size = _round_up(size, mmap.PAGESIZE)  # whole pages, since none may be registered twice
    buffer = np.empty(size + mmap.PAGESIZE, np.uint8)
    start = -buffer.ctypes.data % mmap.PAGESIZE
    memory = buffer[start : start + size]
    if error := int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, size, _PORTABLE)):
        with suppress(RuntimeError):  # the next kernel would report that error as its own
            torch.ones(1, device=device)
        _log.warning("cannot pin host memory (CUDA error %d), so offload is slower", error)
        return None
    weakref.finalize(memory, _unregister, memory.ctypes.data, device).atexit = False
    return memory


def _unregister(address: int, device: torch.device) -> None:
    with suppress(RuntimeError):  # a broken context has nothing left to wait for
        torch.cuda.synchronize(device)  # a copy may still be reading it
    torch.cuda.cudart().cudaHostUnregister(address)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
