"""Pinning weights in host memory."""

import logging
import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from impasto.utils.host_memory import host_memory

_log = logging.getLogger(__name__)
_ALIGNMENT = 512
_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_MAX_RESERVE = 4 * 2**30  # left unpinned for outputs and the page cache; an eighth of a small machine's memory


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
