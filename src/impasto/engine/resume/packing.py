"""A denoiser's output as plain data, which MessagePack stores without pickle."""

import sys
from typing import Union

import msgspec
import torch


class NotPlainError(Exception):
    """A value holds something other than tensors, numbers and their containers, such as a KV cache."""


class PackedTensor(msgspec.Struct, tag=True, array_like=True):
    """A tensor's bytes. Its strides are kept too, since they decide the order in which a sum is rounded."""

    dtype: str
    shape: list[int]
    strides: list[int]
    is_cpu: bool
    data: memoryview


class _Sequence(msgspec.Struct, tag=True, array_like=True):
    is_tuple: bool
    items: list["Packed"]


class _Mapping(msgspec.Struct, tag=True, array_like=True):
    """A dict, or one of diffusers' output classes."""

    module: str
    name: str
    members: dict[str, "Packed"]


Packed = Union[PackedTensor, _Sequence, _Mapping, bool, int, float, str, None]  # noqa: UP007


def pack(value: object) -> Packed:
    """The result may share memory with `value`, so encode it before anything writes there."""
    if isinstance(value, torch.Tensor) and not value.requires_grad:
        return pack_tensor(value)
    if type(value) is tuple or type(value) is list:
        return _Sequence(type(value) is tuple, list(map(pack, value)))
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        kind = type(value)
        if _class_named(kind.__module__, kind.__qualname__) is kind:
            return _Mapping(kind.__module__, kind.__qualname__, {key: pack(item) for key, item in value.items()})
    if value is None or type(value) is bool or type(value) is int or type(value) is float or type(value) is str:
        return value
    raise NotPlainError


def pack_tensor(tensor: torch.Tensor) -> PackedTensor:
    values = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return PackedTensor(dtype, list(tensor.shape), list(tensor.stride()), tensor.is_cpu, values.data)


def unpack(packed: Packed, device: torch.device) -> object:
    match packed:
        case PackedTensor():
            return unpack_tensor(packed, device)
        case _Sequence(is_tuple, items):
            return (tuple if is_tuple else list)(unpack(item, device) for item in items)
        case _Mapping(module, name, members):
            if not (kind := _class_named(module, name)):
                raise NotPlainError
            return kind(**{key: unpack(item, device) for key, item in members.items()})
    return packed


def unpack_tensor(packed: PackedTensor, device: torch.device) -> torch.Tensor:
    dtype, device = getattr(torch, packed.dtype), torch.device("cpu") if packed.is_cpu else device
    if not packed.data.nbytes:
        return torch.empty(packed.shape, dtype=dtype, device=device)
    values = torch.frombuffer(bytearray(packed.data), dtype=dtype).view(packed.shape)
    # An expanded tensor cannot be written into, so only the first of its copies is.
    first = tuple(slice(None) if stride else slice(1) for stride in packed.strides)
    tensor = torch.empty_strided(packed.shape, packed.strides, dtype=dtype, device=device)
    tensor[first] = values[first]
    return tensor


def _class_named(module: str, name: str) -> type | None:
    """Return a subclass of dict that has been imported already."""
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) and issubclass(found, dict) else None
