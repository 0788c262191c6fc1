"""numpy arrays and torch tensors as raw bytes. Each library is imported only when one of its own arrives."""

import ast
import sys
from typing import Any

from msgspec import Struct

from impasto.graph.spec import RelaySpec


class Layout(Struct, array_like=True):
    dtype: str
    shape: list[int]
    device: str | None  # None for numpy
    size: int  # in bytes


def is_tensor(value: Any) -> bool:
    return _is(value, "numpy", "ndarray") or _is(value, "torch", "Tensor")


def _is(value: Any, module: str, name: str) -> bool:
    # Another thread may be halfway through importing the module.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def fault(value: Any) -> str | None:
    """What keeps a tensor from being sent as its bytes."""
    if _is(value, "numpy", "ndarray"):
        if value.dtype.hasobject or value.dtype.isbuiltin == 2:  # 2 is a type from outside numpy
            return f"an array of {value.dtype}"
        return "a masked array" if _is(value, "numpy.ma", "MaskedArray") else None
    if value.is_quantized or value.is_nested or value.is_meta or str(value.layout) != "torch.strided":
        return "a sparse, nested, quantized or meta tensor"
    return None


def clone(value: Any) -> Any:
    return value.copy() if _is(value, "numpy", "ndarray") else value.detach().clone()


def to_bytes(value: Any) -> tuple[Layout, Any]:
    """The layout, and a flat uint8 array that shares the tensor's memory where it can."""
    import numpy as np

    if isinstance(value, np.ndarray):
        flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return Layout(repr(np.lib.format.dtype_to_descr(value.dtype)), list(value.shape), None, flat.size), flat
    import torch

    dense = value.detach().resolve_conj().resolve_neg().cpu().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return Layout(str(value.dtype).removeprefix("torch."), list(value.shape), value.device.type, flat.size), flat


def from_bytes(layout: Layout, flat: Any, relay: RelaySpec) -> Any:
    """The inverse of `to_bytes`, without a copy unless the tensor goes to an accelerator."""
    import numpy as np

    if layout.device is None:
        return flat.view(np.lib.format.descr_to_dtype(ast.literal_eval(layout.dtype))).reshape(layout.shape)
    import torch

    dtype = getattr(torch, layout.dtype)
    tensor = torch.from_numpy(flat).view(dtype) if layout.size else torch.empty(0, dtype=dtype)
    return _landed(tensor.reshape(layout.shape), layout.device, relay)


def handed_over(value: Any, relay: RelaySpec) -> Any:
    """A copy for a stage of the same process, on the device where the relay would have put it."""
    return clone(value) if _is(value, "numpy", "ndarray") else _landed(clone(value), value.device.type, relay)


def _landed(tensor: Any, origin: str, relay: RelaySpec) -> Any:
    return tensor.to(relay.device) if relay.move_all or origin != "cpu" else tensor
