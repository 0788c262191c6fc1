"""A message between ranks: records of plain data for their private channel, and its tensors for the process group."""

import dataclasses
import io
import pickle
import sys
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from pydantic import BaseModel

_RECORDS = BaseModel, Exception, PurePath, dict, tuple, torch.device, np.dtype, np.ndarray
_NUMPY_BUILDERS = "scalar", "_reconstruct", "_frombuffer"


class _DataReader(pickle.Unpickler):
    """It builds records and values, and neither imports nor calls anything else."""

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        is_record = isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, _RECORDS))
        if is_record or isinstance(found, torch.dtype) or (module.startswith("numpy.") and name in _NUMPY_BUILDERS):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data, and cannot pass between ranks")


class Parcel:
    def __init__(self, message: Any) -> None:
        self._tensors: list[torch.Tensor] = []
        self._places: dict[int, int] = {}  # a tensor that is there twice goes once, and arrives as one
        body = io.BytesIO()
        pickler = pickle.Pickler(body)
        pickler.persistent_id = self._set_aside  # type: ignore[method-assign]
        pickler.dump(message)
        self.label = pickle.dumps(([(t.shape, t.dtype, t.is_cpu) for t in self._tensors], body.getvalue()))
        self._contents = [_bytes_of(tensor) for tensor in self._tensors if tensor.numel()]

    def send_tensors(self, rank: int) -> None:
        """After the label, on which that rank calls `open_parcel`."""
        for contents in self._contents:
            dist.send(contents, rank)

    def _set_aside(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self._tensors)
            self._tensors.append(value)
        return self._places[id(value)]


def open_parcel(label: bytes, sender: int, device: torch.device) -> Any:
    layouts, body = _DataReader(io.BytesIO(label)).load()
    tensors = [
        torch.empty(shape, dtype=dtype, device="cpu" if on_host else device) for shape, dtype, on_host in layouts
    ]
    for tensor in tensors:
        if tensor.numel():
            dist.recv(_bytes_of(tensor), sender)
    unpickler = _DataReader(io.BytesIO(body))
    unpickler.persistent_load = tensors.__getitem__  # type: ignore[method-assign]
    return unpickler.load()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Neither library takes every dtype."""
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
