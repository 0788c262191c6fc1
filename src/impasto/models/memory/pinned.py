"""Page-locked host memory, from which a GPU copies while it computes.

Torch's own pinned allocator rounds each size up to a power of two and keeps what is freed, which would take up to
twice a model's size for good. So plain memory is registered with CUDA instead.
"""

import logging
import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from impasto.models.memory.host import host_memory

_log = logging.getLogger(__name__)
_ALIGNMENT = 512
_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_MOST_SPARED = 4 * 2**30  # of host memory, for outputs and the page cache; an eighth of it on a small machine


def pin(weights: Iterable[torch.Tensor], device: torch.device) -> bool:
    """Move those that are not there yet into locked memory, in place. False if the system has no more to give."""
    loose = {id(t): t for weight in weights for t in _plain(weight) if t.is_cpu and t.numel() and not t.is_pinned()}
    sizes = [_round_up(tensor.nbytes, _ALIGNMENT) for tensor in loose.values()]
    if not sizes:
        return True
    host = host_memory()
    if host.available - sum(sizes) < min(_MOST_SPARED, host.total // 8):
        # Weights that are mapped from a file can be dropped and read again, and locked ones cannot.
        _log.warning("host memory is too short to lock all the weights, so offload is slower")
        return False
    if (memory := _locked(sum(sizes), device)) is None:
        return False
    with torch.inference_mode(False), torch.no_grad():
        for tensor, chunk in zip(loose.values(), torch.from_numpy(memory)[: sum(sizes)].split(sizes), strict=True):
            strides = torch.empty_like(tensor, device="meta").stride()
            moved = chunk.view(tensor.dtype).as_strided(tensor.shape, strides)
            moved.copy_(tensor)
            tensor.data = moved
    return True


def _plain(tensor: Any) -> Iterator[torch.Tensor]:
    """A quantized weight is a wrapper round the tensors that hold its bytes."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    else:
        yield tensor


def _locked(size: int, device: torch.device) -> np.ndarray[Any, Any] | None:
    size = _round_up(size, mmap.PAGESIZE)  # whole pages, since none may be registered twice
    spare = np.empty(size + mmap.PAGESIZE, np.uint8)
    start = -spare.ctypes.data % mmap.PAGESIZE
    memory = spare[start : start + size]
    if error := int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, size, _PORTABLE)):
        with suppress(RuntimeError):  # the next kernel would report that error as its own
            torch.ones(1, device=device)
        _log.warning("cannot lock host memory (CUDA error %d), so offload is slower", error)
        return None
    weakref.finalize(memory, _unlock, memory.ctypes.data, device).atexit = False
    return memory


def _unlock(address: int, device: torch.device) -> None:
    with suppress(RuntimeError):  # a broken context has nothing left to wait for
        torch.cuda.synchronize(device)  # a copy may still be reading it
    torch.cuda.cudart().cudaHostUnregister(address)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
