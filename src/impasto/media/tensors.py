"""Reads a tensor from a .safetensors or .npy file, and writes the former. Pickles are never loaded."""

import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from impasto.errors import one_line
from impasto.media.budget import budget
from impasto.media.container import file_error, open_file
from impasto.media.record import SAFETENSORS_KEY
from impasto.media.sniff import NPY_MAGIC, is_tensor
from impasto.utils.files import atomic

if TYPE_CHECKING:
    import torch

MAX_TENSOR_BYTES = 2 * 2**30
_PICKLE_STARTS = (b"PK", b"\x80")  # torch.save writes a zip archive, and formerly a bare pickle


def read_tensor(
    source: object, field: str, *, key: str | None = None, max_bytes: int = MAX_TENSOR_BYTES
) -> "torch.Tensor":
    """Return a CPU tensor from a path or bytes: the file's only one, or the one named `key`, by default `field`."""
    with open_file(source, field) as file:
        head = file.read(16)
        if not is_tensor(head):
            what = (
                "a pickle or an archive, which is never loaded" if head.startswith(_PICKLE_STARTS) else "not a tensor"
            )
            raise file_error(file, f"is {what}; give a .safetensors or .npy file", field)
        if (size := file.seek(0, io.SEEK_END)) > max_bytes:
            raise file_error(file, f"is over the limit of {max_bytes / 2**20:,.4g} MB; give a smaller tensor", field)
        budget().spend(size, field)
        file.seek(0)
        try:
            tensors = {"": _from_npy(file, size)} if head.startswith(NPY_MAGIC) else _from_safetensors(file)
        except Exception as error:  # the libraries raise many types for a damaged file
            raise file_error(file, f"cannot be read ({one_line(error)}); check the file", field) from error
    key = next(iter(tensors)) if len(tensors) == 1 else key or field.rpartition(".")[2]
    if key not in tensors:
        found = one_line(", ".join(sorted(tensors)) or "nothing", 200)
        raise file_error(file, f"holds {found}; give a file with one tensor, or with one named {key}", field)
    return tensors[key]


def _from_npy(file: BinaryIO, size: int) -> "torch.Tensor":
    import torch

    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "biufc":
        raise ValueError("it holds objects or text, not numbers")
    if not 0 <= math.prod(shape) * dtype.itemsize <= size - file.tell():  # or numpy would allocate what it states
        raise ValueError("it is shorter than its header says")
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    return torch.from_numpy(array.astype(dtype.newbyteorder("="), order="C", copy=False))


def _from_safetensors(file: BinaryIO) -> dict[str, "torch.Tensor"]:
    from safetensors.torch import load

    return load(file.read())


def write_tensors(path: Path, tensors: Mapping[str, "torch.Tensor | np.ndarray"], record: Mapping[str, object]) -> None:
    import torch
    from safetensors.torch import save

    # Views of one batch would be refused.
    copies = {name: torch.as_tensor(tensor).contiguous().clone() for name, tensor in tensors.items()}
    with atomic(path) as temporary:
        temporary.write_bytes(save(copies, {SAFETENSORS_KEY: json.dumps(record)}))
