"""Lazy access to the tensors of a .safetensors, .gguf or PyTorch file, and fingerprints of their values."""

import functools
import hashlib
import json
import math
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import torch

SUFFIXES = (".safetensors", ".sft", ".gguf")  # of the single files that a user may give
_SAMPLE_VALUES, _SAMPLE_GGUF_BYTES = 8, 64  # how much of the start of each tensor goes into a fingerprint

# An external model's environment may have a torch from before this dtype. It reads no weights through this code.
E8M0: torch.dtype = getattr(torch, "float8_e8m0fnu", torch.uint8)
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": E8M0,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file, which is read on demand."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # returns a copy, so that a later write to the file changes nothing
    gguf_type: str | None = None  # such as Q4_K. `read` then returns the packed bytes of each row
    block_bytes: int = 0  # the packed size of a GGUF-quantized tensor

    @property
    def nbytes(self) -> int:
        return self.block_bytes or math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class TensorFile:
    """The header of a weight file: its tensors by key, and its metadata."""

    tensors: dict[str, FileTensor]
    metadata: dict[str, str]


def split_component(text: str) -> tuple[str | None, str]:
    """Split an option's `NAME=FILE` into the component's name and the file. A plain `FILE` has no name."""
    pair = None if os.path.isfile(text) else re.fullmatch(r"(\w+)=(.+)", text)
    return (pair[1], pair[2]) if pair else (None, text)


def open_file(path: Path) -> TensorFile:
    if path.suffix in (".bin", ".pt", ".pth"):
        return _open_pickle(path)
    return _open_gguf(path) if path.suffix == ".gguf" else _open_safetensors(path)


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
    try:
        # The format from before torch 1.6 is no zip file, and cannot be mapped, so it is read whole.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, EOFError, LookupError) as error:  # torch would advise to let the file run code
        raise ValueError("it is not a PyTorch file that holds only tensors") from error
    return TensorFile({key: FileTensor(tuple(t.shape), t.dtype, t.clone) for key, t in state.items()}, {})


def _open_gguf(path: Path) -> TensorFile:
    import gguf

    reader, tensors = gguf.GGUFReader(path), {}
    for entry in reader.tensors:
        kind, size = entry.tensor_type.name, int(entry.n_bytes)
        # ComfyUI-GGUF flattens a tensor that does not divide into blocks, and records its original shape.
        recorded = reader.get_field(f"comfy.gguf.orig_shape.{entry.name}")
        shape = tuple(map(int, recorded.contents() if recorded else reversed(entry.shape)))
        dtype = _DTYPES.get(kind, torch.uint8)
        stored = shape if kind in _DTYPES else entry.data.shape
        read = functools.partial(_read_bytes, path, int(entry.data_offset), size, dtype, stored)
        tensors[entry.name] = FileTensor(shape, dtype, read, *(() if kind in _DTYPES else (kind, size)))
    architecture = reader.get_field("general.architecture")
    return TensorFile(tensors, {"general.architecture": architecture.contents()} if architecture else {})


def _read_bytes(path: Path, offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.fromfile(path, np.uint8, size, offset=offset)).view(dtype).view(shape)


def digest(description: object) -> str:
    """Hash a JSON value, such as `samples_of` returns, into the fingerprint that ties a plan to its weights."""
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]


def samples_of(files: Iterable[Path]) -> list[tuple[str, list[float]]]:
    """Return the first values of every tensor, rounded so that an fp16 variant or an fp32 copy gives the same."""
    return sorted(sample for file in files for sample in _samples(file))


def first_values(tensor: torch.Tensor) -> list[float]:
    return tensor.flatten()[:_SAMPLE_VALUES].to(torch.float16).to(torch.bfloat16).tolist()


def heads_of(file: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the start of every tensor in a .safetensors or .bin file, as it is stored."""
    if file.suffix == ".bin":
        for key, tensor in torch.load(file, "cpu", weights_only=True).items():
            yield key, tensor.flatten()[:_SAMPLE_VALUES].clone()
        return
    with safetensors.safe_open(file, "pt") as tensors:
        for key in tensors.keys():  # noqa: SIM118 (not a dict)
            yield key, tensors.get_tensor(key).flatten()[:_SAMPLE_VALUES].clone()


def _samples(file: Path) -> Iterator[tuple[str, list[float]]]:
    if file.suffix == ".gguf":
        import gguf

        for entry in gguf.GGUFReader(file).tensors:
            yield entry.name, entry.data.reshape(-1).view("uint8")[:_SAMPLE_GGUF_BYTES].tolist()
    else:
        yield from ((key, first_values(head)) for key, head in heads_of(file))
