"""numpy arrays and torch tensors as raw bytes. Each library is imported only when one of its tensors is handled."""

import ast
import sys
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from msgspec import Struct

from impasto.graph.spec import RelaySpec

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from typing_extensions import TypeIs

Tensor: TypeAlias = "NDArray[np.generic] | torch.Tensor"
ByteArray: TypeAlias = "NDArray[np.uint8]"  # one-dimensional
Segment: TypeAlias = list[ByteArray]  # views of a bounded run of a message's tensor bytes


class Layout(Struct, array_like=True):
    """The metadata needed to rebuild a tensor from its bytes."""

    dtype: str
    shape: list[int]
    device: str | None  # None for numpy
    size: int  # in bytes


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return _is_array(value) or _is_instance(value, "torch", "Tensor")


def _is_array(value: object) -> "TypeIs[NDArray[np.generic]]":
    return _is_instance(value, "numpy", "ndarray")


def _is_instance(value: object, module: str, name: str) -> bool:
    # The class may be missing: another thread may be halfway through importing the module.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def why_unsendable(value: Tensor) -> str | None:
    """Describe a tensor that cannot be sent as raw bytes, or return None."""
    if _is_array(value):
        if value.dtype.hasobject or value.dtype.isbuiltin == 2:  # 2 is a type from outside numpy
            return f"an array of {value.dtype}"
        return "a masked array" if _is_instance(value, "numpy.ma", "MaskedArray") else None
    if value.is_quantized or value.is_nested or value.is_meta or str(value.layout) != "torch.strided":
        return "a sparse, nested, quantized or meta tensor"
    return None


def to_bytes(value: Tensor) -> tuple[Layout, Any]:  # a ByteArray, which type checkers take as a buffer only from 3.12
    """Return a tensor's layout and its bytes in host memory, without a copy where possible."""
    import numpy as np

    if isinstance(value, np.ndarray):
        flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return Layout(repr(np.lib.format.dtype_to_descr(value.dtype)), list(value.shape), None, flat.size), flat
    layout, data = to_byte_tensor(value, "cpu")
    return layout, data.numpy()


def to_byte_tensor(value: "torch.Tensor", device: "torch.device | str") -> tuple[Layout, "torch.Tensor"]:
    """Return a torch tensor's layout, and its bytes as a flat uint8 tensor on `device`."""
    import torch

    dense = value.detach().resolve_conj().resolve_neg().to(device).contiguous()
    flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return Layout(str(value.dtype).removeprefix("torch."), list(value.shape), value.device.type, flat.numel()), flat


def from_bytes(layout: Layout, flat: ByteArray, receiver: RelaySpec) -> Tensor:
    """Invert `to_bytes`, without a copy unless the tensor goes to an accelerator."""
    import numpy as np

    if layout.device is None:
        return flat.view(np.lib.format.descr_to_dtype(ast.literal_eval(layout.dtype))).reshape(layout.shape)
    import torch

    dtype = getattr(torch, layout.dtype)
    tensor = torch.from_numpy(flat).view(dtype) if layout.size else torch.empty(0, dtype=dtype)
    return _to_device(tensor.reshape(layout.shape), layout.device, receiver)


def copy_for(value: Tensor, receiver: RelaySpec) -> Tensor:
    """Copy a tensor for a stage in the same process, onto the device where a relay would have put it."""
    return value.copy() if _is_array(value) else _to_device(value.detach().clone(), value.device.type, receiver)


def _to_device(tensor: "torch.Tensor", origin: str, receiver: RelaySpec) -> "torch.Tensor":
    return tensor.to(receiver.device) if receiver.move_all or origin != "cpu" else tensor


def to_segments(tensors: Sequence[Tensor], size: int) -> list[tuple[list[Layout] | None, Segment]]:
    """Cut the tensors' bytes into one or more segments of at most `size`. The layouts come with the first only."""
    layouts, flats = zip(*map(to_bytes, tensors), strict=True)
    return [(None if index else list(layouts), segment) for index, segment in enumerate(_cut(flats, size))]


def _cut(flats: Sequence[ByteArray], size: int) -> list[Segment]:
    segments: list[Segment] = [[]]
    free = size
    for rest in flats:
        while rest.size:
            if not free:
                segments.append([])
                free = size
            part, rest = rest[:free], rest[free:]
            segments[-1].append(part)
            free -= part.size
    return segments


class Reassembler:
    """Rebuilds tensors from the output of `to_segments` with the same `size`, one message after another."""

    def __init__(self, size: int, receiver: RelaySpec) -> None:
        self._size, self._receiver = size, receiver
        self._layouts: list[Layout] = []
        self._flats: list[ByteArray] = []
        self._missing: deque[Segment] = deque()

    def add(self, layouts: list[Layout] | None, data: bytes | memoryview) -> list[Tensor] | None:
        """Copy in one segment, and return the tensors if it was the message's last."""
        import numpy as np

        if layouts is not None:
            self._missing.clear()
            self._layouts, self._flats = layouts, [np.empty(layout.size, np.uint8) for layout in layouts]
            self._missing.extend(_cut(self._flats, self._size))
        rest = np.frombuffer(data, np.uint8)
        for part in self._missing.popleft():
            part[:], rest = rest[: part.size], rest[part.size :]
        if self._missing:
            return None
        flats, self._flats = self._flats, []
        return [from_bytes(layout, flat, self._receiver) for layout, flat in zip(self._layouts, flats, strict=True)]
