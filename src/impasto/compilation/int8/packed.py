"""int8 weights in oneDNN's blocked layouts, which its kernels otherwise build anew at every call.

A packed tensor is opaque, so it can be neither a parameter nor the input of a compiled graph. A layer holds a handle
in its place: a plain tensor with the packed weight's number.
"""

import itertools
import weakref

import torch
from torch import Tensor

ZERO_POINT = 128  # oneDNN's fast kernels take unsigned inputs only

_PACKED: dict[int, Tensor] = {}
_NUMBERS = itertools.count()


def register(packed: Tensor, owner: object) -> Tensor:
    """Return a handle to `packed`, which is kept for as long as `owner` lives."""
    number = next(_NUMBERS)
    _PACKED[number] = packed
    weakref.finalize(owner, _PACKED.pop, number)
    return torch.tensor([number])


def look_up(handle: Tensor) -> Tensor:
    return _PACKED[int(handle)]


def pack_matrix(codes: Tensor, owner: object) -> Tensor:
    return register(torch.ops.onednn.qlinear_prepack(codes.contiguous(), None), owner)


@torch.library.custom_op("impasto::unpack_matrix", mutates_args=(), device_types="cpu")
def unpack_matrix(handle: Tensor, rows: int, columns: int) -> Tensor:
    return look_up(handle).to_dense().T.contiguous()


@torch.library.custom_op("impasto::packed_matmul", mutates_args=(), device_types="cpu")
def packed_matmul(codes: Tensor, handle: Tensor, width: int) -> Tensor:
    """Multiply rows of int8 codes by a packed matrix with `width` outputs, and return the sums as float32."""
    unsigned, scales, zeros = codes.view(torch.uint8) ^ ZERO_POINT, torch.ones(width), torch.zeros(width).long()
    sums: Tensor = torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, ZERO_POINT, look_up(handle), scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return sums


unpack_matrix.register_fake(lambda handle, rows, columns: handle.new_empty(rows, columns, dtype=torch.int8))
packed_matmul.register_fake(lambda codes, handle, width: codes.new_empty(codes.shape[0], width, dtype=torch.float32))
