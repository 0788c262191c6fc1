"""Reads a tensor from a .safetensors or .npy file. Pickles are never loaded."""

import io
import os
from typing import TYPE_CHECKING

import numpy as np

from impasto.errors import RequestError, one_line
from impasto.media.container import subject
from impasto.media.sniff import NPY_MAGIC, is_safetensors
from impasto.utils.files import read_bytes

if TYPE_CHECKING:
    import torch

MAX_TENSOR_BYTES = 2 * 2**30


def read_tensor(
    source: object, field: str, *, key: str | None = None, max_bytes: int = MAX_TENSOR_BYTES
) -> "torch.Tensor":
    """Return a CPU tensor from a path or bytes: the file's only one, or the one named `key`, by default `field`."""
    import safetensors.torch
    import torch

    data = read_bytes(source, field, max_bytes) if isinstance(source, str | os.PathLike) else source
    if not isinstance(data, bytes) or not (data.startswith(NPY_MAGIC) or is_safetensors(data)):
        raise RequestError(f"{subject(source)}is not a tensor file; give a .safetensors or .npy file", field)
    try:
        if data.startswith(NPY_MAGIC):
            return torch.from_numpy(np.load(io.BytesIO(data), allow_pickle=False))
        tensors = safetensors.torch.load(data)
        return tensors[next(iter(tensors)) if len(tensors) == 1 else key or field.rpartition(".")[2]]
    except Exception as error:
        raise RequestError(f"{subject(source)}cannot be read ({one_line(error)}); check the file", field) from error
