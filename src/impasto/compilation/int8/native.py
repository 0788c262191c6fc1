"""Builds `rows.cpp` for this CPU, and calls it. It needs no torch headers, so it compiles in about a second."""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from impasto.compilation.cache import CacheEntry

_SOURCE = Path(__file__).with_name("rows.cpp")
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_X86_FLAGS = ["-mprefer-vector-width=512"]  # the matmuls between these passes use AVX-512 anyway


@torch.library.custom_op("impasto::quantize_rows", mutates_args=(), device_types="cpu")
def quantize_rows(input: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Rotate the last axis in groups, and return it as rows of int8 codes, with a column of their scales."""
    input = (input if input.dtype == torch.bfloat16 else input.float()).contiguous()
    codes, scales = empty_rows(input, group)
    _call("quantize_rows", input, codes, scales, input.itemsize, *codes.shape, group)
    return codes, scales


def empty_rows(input: Tensor, group: int) -> tuple[Tensor, Tensor]:
    rows, width = input.numel() // input.shape[-1], input.shape[-1]
    if width % group:
        raise ValueError(f"{width} channels cannot be rotated in groups of {group}")
    return input.new_empty(rows, width, dtype=torch.int8), input.new_empty(rows, 1, dtype=torch.float32)


quantize_rows.register_fake(empty_rows)


def scale_sums(sums: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor | None) -> Tensor:
    """Return `sums * row_scales * column_scales + bias` in float32. It takes over the memory of the int32 `sums`."""
    sums = sums.contiguous()  # a matmul that pads its width returns a slice
    bias = sums.new_zeros(sums.shape[1]) if bias is None else bias
    factors = [vector.float().contiguous() for vector in (row_scales, column_scales, bias)]
    _call("scale_sums", sums, *factors, *sums.shape)
    return sums.view(torch.float32)


def _call(function: str, *arguments: Tensor | int) -> None:
    values = (
        ctypes.c_void_p(argument.data_ptr()) if isinstance(argument, Tensor) else ctypes.c_int64(argument)
        for argument in (*arguments, torch.get_num_threads())
    )
    getattr(load_library(), function)(*values)


@functools.cache
def load_library() -> ctypes.CDLL:
    """Return the library, from the cache or newly built. Raise OSError if it cannot be built."""
    flags = _FLAGS + _X86_FLAGS if platform.machine() == "x86_64" else _FLAGS
    entry = CacheEntry("libraries", (_SOURCE.read_text(), flags), torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.so")
        if (built := entry.read()) is not None:
            path.write_bytes(built)
        else:
            command = [os.environ.get("CXX", "g++"), *flags, str(_SOURCE), "-o", str(path)]
            if (compiler := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise OSError(f"{command[0]} failed: {compiler.stderr}")
            entry.write(path.read_bytes())
        return ctypes.CDLL(str(path))
