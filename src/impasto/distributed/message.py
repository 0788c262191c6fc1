"""Serializing messages between an engine's ranks: a restricted pickle on their socket, and tensors by NCCL or gloo."""

import dataclasses
import inspect
import io
import pickle
import sys
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from pydantic import BaseModel

_RECORDS = BaseModel, Exception, PurePath, dict, tuple, torch.device, np.dtype, np.ndarray
_NUMPY_BUILDERS = "scalar", "_reconstruct", "_frombuffer"
# A class of the caller's own program would be unknown to the other ranks.
_PACKAGES = "builtins", "collections", "pathlib", "numpy", "torch", "diffusers", "diffusers_modules", "impasto"


def _is_data(found: object, module: str, name: str) -> bool:
    is_record = isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, _RECORDS))
    is_value = isinstance(found, torch.dtype) or (module.startswith("numpy.") and name in _NUMPY_BUILDERS)
    return (is_record or is_value) and module.partition(".")[0] in _PACKAGES


class NotDataError(pickle.PickleError):
    """A message holds a class or function that ranks may not pass to one another."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not plain data, and cannot pass between ranks")
        self.name = name


class _DataReader(pickle.Unpickler):
    """An unpickler that builds only plain records and values. It imports nothing, and calls nothing else."""

    def __init__(self, data: bytes, tensors: Sequence[torch.Tensor] = ()) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]

    def find_class(self, module: str, name: str) -> object:
        if not _is_data(found := getattr(sys.modules.get(module), name, None), module, name):
            raise NotDataError(f"{module}.{name}")
        return found


class _DataWriter(pickle.Pickler):
    """A pickler that sets tensors aside, and refuses what `_DataReader` would: that fails one job, not every rank."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._indices: dict[int, int] = {}  # by id: a tensor that occurs twice is sent once, and stays shared

    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, type) or inspect.isroutine(value)
        if is_named and not _is_data(value, value.__module__ or "", value.__name__):
            raise NotDataError(value.__name__)
        return NotImplemented

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._indices[id(value)]


class RankMessage:
    """A value ready to send: `header` goes over the socket, and holds everything except the tensors' contents."""

    def __init__(self, value: object) -> None:
        writer = _DataWriter(body := io.BytesIO())
        writer.dump(value)
        self.header = pickle.dumps(([(t.shape, t.dtype, t.is_cpu) for t in writer.tensors], body.getvalue()))
        self._contents = [_bytes_of(tensor) for tensor in writer.tensors if tensor.numel()]

    def send_tensors(self, rank: int) -> None:
        """Send the tensors. Send `header` first, as the other rank receives them in `open_message`."""
        for contents in self._contents:
            dist.send(contents, rank)


def open_message(header: bytes, sender: int, device: torch.device) -> Any:
    """Rebuild the value of a `RankMessage`, receiving its tensors from `sender`. GPU tensors arrive on `device`."""
    layouts, body = _DataReader(header).load()
    tensors = [
        torch.empty(shape, dtype=dtype, device="cpu" if on_host else device) for shape, dtype, on_host in layouts
    ]
    for tensor in tensors:
        if tensor.numel():
            dist.recv(_bytes_of(tensor), sender)
    return _DataReader(body, tensors).load()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as flat bytes, since neither gloo nor NCCL takes every dtype."""
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
