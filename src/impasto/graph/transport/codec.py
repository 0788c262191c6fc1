"""Payloads as MessagePack with their tensors set apart. Nothing is pickled, so decoding runs no code."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from impasto.graph.transport import tensors

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_CURE = "use dicts, lists, text, numbers, bytes, None, numpy arrays and torch tensors"


class NotPlainError(TypeError):
    """A value cannot travel between stages."""


@dataclass(frozen=True)
class Packed:
    body: bytes
    tensors: list[Any]


def pack(value: Any, what: str) -> Packed:
    """`what` names the value in an error."""
    found: list[Any] = []
    try:
        return Packed(msgspec.msgpack.encode(_split(value, found, what)), found)
    except RecursionError:
        raise NotPlainError(f"{what} contains itself, or is nested too deeply; flatten it") from None
    except (OverflowError, UnicodeError, msgspec.EncodeError) as error:
        for key, member in value.items() if isinstance(value, Mapping) else ():
            pack(member, f"{what}[{key!r}]")  # to name the one at fault
        cure = "keep whole numbers within 64 bits" if isinstance(error, OverflowError) else _CURE
        raise NotPlainError(f"{what} cannot be sent ({error}); {cure}") from None


def unpack(body: bytes, found: list[Any]) -> Any:
    return msgspec.msgpack.decode(body, ext_hook=lambda code, index: found[int.from_bytes(index)])


def _split(value: Any, found: list[Any], place: str) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        if odd := [key for key in value if type(key) not in _SCALARS]:
            raise NotPlainError(f"{place} has a key of type {type(odd[0]).__name__}; use text or numbers as keys")
        return {k: v if type(v) in _SCALARS else _split(v, found, f"{place}[{k!r}]") for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [v if type(v) in _SCALARS else _split(v, found, f"{place}[{i}]") for i, v in enumerate(value)]
    if tensors.is_tensor(value):
        if fault := tensors.fault(value):
            raise NotPlainError(f"{place} is {fault}, which cannot be sent; convert it to a dense one of numbers")
        found.append(value)
        return msgspec.msgpack.Ext(0, (len(found) - 1).to_bytes(4))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic) and type(value.item()) in _SCALARS:
        return value.item()
    raise NotPlainError(f"{place} is a {type(value).__name__}, which is not plain data; {_CURE}")
