"""Lists the tensors of a .safetensors, .gguf or .bin file, and reads them one at a time."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import torch

SUFFIXES = (".safetensors", ".sft", ".gguf")  # of the single files that a user may give

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class FileTensor:
    """A tensor that is still in its file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # into private memory, so that a later write to the file changes nothing
    gguf_type: str | None = None  # such as Q4_K. `read` then gives the bytes of its blocks, a row for each row
    block_bytes: int = 0  # in all, for such a tensor

    @property
    def nbytes(self) -> int:
        return self.block_bytes or math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class TensorFile:
    """The header of a file of tensors."""

    tensors: dict[str, FileTensor]
    metadata: dict[str, str]


def open_file(path: Path) -> TensorFile:
    return {".gguf": _open_gguf, ".bin": _open_pickle}.get(path.suffix, _open_safetensors)(path)


def _open_safetensors(path: Path) -> TensorFile:
    file = safetensors.safe_open(path, "pt", backend="pread")
    tensors = {}
    for key in file.offset_keys():
        entry = file.get_slice(key)
        if (dtype := _DTYPES.get(entry.get_dtype())) is None:
            raise ValueError(f"{key} has the type {entry.get_dtype()}, which is not supported")
        tensors[key] = FileTensor(tuple(entry.get_shape()), dtype, functools.partial(file.get_tensor, key))
    return TensorFile(tensors, file.metadata() or {})


def _open_pickle(path: Path) -> TensorFile:
    state = torch.load(path, "cpu", weights_only=True, mmap=True)
    return TensorFile({key: FileTensor(tuple(t.shape), t.dtype, t.clone) for key, t in state.items()}, {})


def _open_gguf(path: Path) -> TensorFile:
    import gguf

    reader, tensors = gguf.GGUFReader(path), {}
    for entry in reader.tensors:
        kind, size = entry.tensor_type.name, int(entry.n_bytes)
        # ComfyUI-GGUF flattens a tensor that does not divide into blocks, and notes its shape.
        noted = reader.get_field(f"comfy.gguf.orig_shape.{entry.name}")
        shape = tuple(map(int, noted.contents() if noted else reversed(entry.shape)))
        dtype = _DTYPES.get(kind, torch.uint8)
        stored = shape if kind in _DTYPES else entry.data.shape
        read = functools.partial(_read_bytes, path, int(entry.data_offset), size, dtype, stored)
        tensors[entry.name] = FileTensor(shape, dtype, read, *(() if kind in _DTYPES else (kind, size)))
    architecture = reader.get_field("general.architecture")
    return TensorFile(tensors, {"general.architecture": architecture.contents()} if architecture else {})


def _read_bytes(path: Path, offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.fromfile(path, np.uint8, size, offset=offset)).view(dtype).view(shape)
