"""Encoding payloads as MessagePack, with their tensors kept apart. Nothing is pickled, so decoding runs no code."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from impasto.graph.transport.tensors import Tensor, is_tensor, why_unsendable

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_REMEDY = "use dicts, lists, text, numbers, bytes, None, numpy arrays and torch tensors"


class NotPlainError(TypeError):
    """A value cannot be serialized for another stage."""


@dataclass(frozen=True)
class Packed:
    """An encoded value: a MessagePack body in which each tensor is replaced by its index in `tensors`."""

    body: bytes
    tensors: list[Tensor]


def pack(value: object, what: str) -> Packed:
    """Encode a value, which error messages call `what`."""
    tensors: list[Tensor] = []
    try:
        return Packed(msgspec.msgpack.encode(_extract_tensors(value, tensors, what)), tensors)
    except RecursionError:
        raise NotPlainError(f"{what} contains itself, or is nested too deeply; flatten it") from None
    except (OverflowError, UnicodeError, msgspec.EncodeError) as error:
        for key, member in value.items() if isinstance(value, Mapping) else ():
            pack(member, f"{what}[{key!r}]")  # raises an error that names the bad member
        remedy = "keep whole numbers within 64 bits" if isinstance(error, OverflowError) else _REMEDY
        raise NotPlainError(f"{what} cannot be sent ({error}); {remedy}") from None


def unpack(body: bytes, tensors: Sequence[Tensor]) -> Any:
    return msgspec.msgpack.decode(body, ext_hook=lambda code, index: tensors[int.from_bytes(index)])


def _extract_tensors(value: object, tensors: list[Tensor], path: str) -> object:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        if bad_keys := [key for key in value if type(key) not in _SCALARS]:
            raise NotPlainError(f"{path} has a key of type {type(bad_keys[0]).__name__}; use text or numbers as keys")
        return {
            k: v if type(v) in _SCALARS else _extract_tensors(v, tensors, f"{path}[{k!r}]") for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [v if type(v) in _SCALARS else _extract_tensors(v, tensors, f"{path}[{i}]") for i, v in enumerate(value)]
    if is_tensor(value):
        if reason := why_unsendable(value):
            raise NotPlainError(f"{path} is {reason}, which cannot be sent; convert it to a dense one of numbers")
        tensors.append(value)
        return msgspec.msgpack.Ext(0, (len(tensors) - 1).to_bytes(4))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic) and type(value.item()) in _SCALARS:
        return value.item()
    raise NotPlainError(f"{path} is a {type(value).__name__}, which is not plain data; {_REMEDY}")
