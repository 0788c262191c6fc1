"""Joins the arguments of denoiser calls into a batch or cuts them in half, and does the reverse to the outputs.

Which arguments have a row for each sample is guessed from their shapes. BatchVerifier tests the guess first.
"""

import copy
import re
from collections.abc import Collection, Hashable, Iterable, Sequence, Set
from typing import Any, Self

import torch

from impasto.accelerators.block_cache.stack import forward_parameters
from impasto.utils.tensors import Args, Kwargs

ArgPath = tuple[str, *tuple[Hashable, ...]]  # an argument's name, then the keys that lead to a value inside it
TEXT_LENGTH: ArgPath = ("the length of the text",)  # stands for a difference that padding removes

_TIMESTEP = re.compile("t|sigma|timesteps?")
_TEXT = re.compile("encoder_hidden_states|text_.*")


class BatchableArgs:
    """One call's arguments, sorted into those with a row for each sample and those that a batch must share."""

    def __init__(self, denoiser: torch.nn.Module, args: Args, kwargs: Kwargs, may_pad: bool) -> None:
        parameters = forward_parameters(denoiser)
        self._positional = [*parameters, *map(str, range(len(args)))][: len(args)]
        self._arguments: dict[str, Any] = dict(zip(self._positional, args, strict=True)) | kwargs
        names = [name for name in (*parameters, *self._arguments) if _has_rows(self._arguments.get(name))]
        latent: Any = self._arguments[names[0]] if names else ()
        self.rows = len(latent)
        self.values: dict[ArgPath, Any] = {}  # every leaf
        self.batched: set[ArgPath] = set()  # the leaves that look as if they have a row for each sample
        self._takes_lists = isinstance(latent, list)  # some denoisers take a list of samples, and return one
        for name, value in self._arguments.items():
            is_timestep = self.rows and _TIMESTEP.fullmatch(name)
            self._add_leaves((name,), self._timestep_rows(value, latent[0].device) if is_timestep else value)
        self._text, self.text_mask = self._find_text(parameters) if may_pad else (None, None)
        shapes = {path: self._describe(path) for path in self.values if path != self.text_mask}
        self.key: Hashable = tuple(shapes.items())  # calls with equal keys can be joined
        flags = tuple((path, value if isinstance(value, bool | str | None) else 0) for path, value in shapes.items())
        self.signature: Hashable = flags, frozenset(self.batched - {self.text_mask}), self.rows  # the key without sizes
        self.latent_shape: Hashable = shapes.get((names[0],)) if names else None

    @property
    def text_length(self) -> int:
        return int(self.values[self._text].shape[1]) if self._text else 0

    @property
    def objects(self) -> list[str]:
        """The names of the arguments that are not plain data."""
        plain = torch.Tensor, int, float, str, type(None), dict, list, tuple
        return [path[0] for path, value in self.values.items() if not isinstance(value, plain)]

    def differences(self, other: "BatchableArgs", ignored: Collection[ArgPath]) -> set[ArgPath]:
        """Return the paths at which a call with the same key has other values."""
        is_padded = self.text_length != other.text_length
        paths = self.values.keys() - ignored - ({self._text, self.text_mask, *self._lengths()} if is_padded else set())
        found = {path for path in paths if not _equal(self.values[path], other.values.get(path))}
        return found | {TEXT_LENGTH} if is_padded and TEXT_LENGTH not in ignored else found

    def with_value(self, path: ArgPath, source: "BatchableArgs") -> Self:
        """Return a copy that has the value of `source` at `path`."""
        copied = copy.copy(self)
        copied.values = self.values | {path: source.values[path]}
        return copied

    def join(self, calls: Sequence["BatchableArgs"], batched: Set[ArgPath]) -> tuple[Args, Kwargs]:
        """Return the arguments of a batch of `calls`, which have this call's key and are equal outside `batched`."""
        values = dict(self.values)
        for path in batched - {self._text, self.text_mask}:
            parts = [call.values[path] for call in calls]
            values[path] = [row for part in parts for row in part] if type(parts[0]) is list else torch.cat(parts)
        if self._text:
            values |= self._pad_text(self._text, calls)
        added_mask = {self.text_mask[0]: None} if self.text_mask and self.text_mask in values else {}
        return self._rebuild(self._arguments | added_mask, values)

    def split_output(self, output: object, calls: int) -> list[object]:
        """Return each call's part of the output of a batch."""
        if output is None:
            return [None] * calls
        if isinstance(output, torch.Tensor) or (self._takes_lists and type(output) is list):
            if len(output) != calls * self.rows:
                raise ValueError("its output has no row for each sample")
            return [output[start : start + self.rows] for start in range(0, len(output), self.rows)]
        if isinstance(output, dict):  # diffusers' output classes
            parts = zip(*(self.split_output(value, calls) for value in output.values()), strict=True)
            return [type(output)(**dict(zip(output, part, strict=True))) for part in parts]
        if type(output) is tuple or type(output) is list:
            return [type(output)(part) for part in zip(*(self.split_output(v, calls) for v in output), strict=True)]
        raise ValueError(f"it returns a {type(output).__name__}")

    def half(self, which: int, batched: Set[ArgPath]) -> tuple[Args, Kwargs]:
        """Return the arguments for the first half of the rows (0) or the second (1)."""
        return self.select(range(self.rows // 2, self.rows) if which else range(self.rows // 2), batched)

    def select(self, rows: range, batched: Set[ArgPath]) -> tuple[Args, Kwargs]:
        """Return the arguments for some consecutive rows."""
        values = dict(self.values)
        for path in batched:
            start, stop = (len(values[path]) * row // self.rows for row in (rows.start, rows.stop))
            values[path] = values[path][start:stop]
        return self._rebuild(self._arguments, values)

    def join_outputs(self, first: object, second: Any) -> object:
        """Return the whole call's output, from those of its two halves."""
        if first is None:
            return None
        if isinstance(first, torch.Tensor):
            return torch.cat([first, second])
        if self._takes_lists and type(first) is list:
            return first + second
        if isinstance(first, dict):
            return type(first)(**{key: self.join_outputs(value, second[key]) for key, value in first.items()})
        if type(first) is tuple or type(first) is list:
            return type(first)(map(self.join_outputs, first, second))
        raise ValueError(f"it returns a {type(first).__name__}")

    def _add_leaves(self, path: ArgPath, value: Any) -> None:
        if type(value) is list and len(value) == self.rows and (self._takes_lists or not _has_rows(value)):
            self.batched.add(path)
        elif type(value) in (dict, list, tuple) and value:
            for key, item in _items(value):
                self._add_leaves((*path, key), item)
            return
        elif isinstance(value, torch.Tensor) and value.shape[:1] == (self.rows,):
            self.batched.add(path)
        self.values[path] = value

    def _rebuild(self, arguments: Kwargs, values: dict[ArgPath, object]) -> tuple[Args, Kwargs]:
        rebuilt = {name: _with_leaves((name,), value, values) for name, value in arguments.items()}
        return tuple(rebuilt.pop(name) for name in self._positional), rebuilt

    def _timestep_rows(self, timestep: object, device: torch.device) -> object:
        """Give each row its own timestep. Pipelines may pass one for all rows, but the runs of a batch differ in it."""
        if type(timestep) in (int, float):
            timestep = torch.tensor(timestep, device=device)
        if isinstance(timestep, torch.Tensor) and timestep.ndim < 2 and timestep.numel() == 1:
            return timestep.expand(self.rows)
        return timestep

    def _find_text(self, parameters: Sequence[str]) -> tuple[ArgPath | None, ArgPath | None]:
        """Return the paths of the text and its mask. Text can be padded only if a mask or its lengths are taken too."""
        for path, value in self.values.items():
            if path in self.batched and _TEXT.fullmatch(path[0]) and getattr(value, "ndim", 0) == 3:
                if (mask := f"{path[0]}_mask") in parameters:
                    return path, (mask,)
                if self._lengths():
                    return path, None
        return None, None

    def _lengths(self) -> list[ArgPath]:
        return [path for path in self.batched if path[0].endswith("_lens")]

    def _pad_text(self, text: ArgPath, calls: Sequence["BatchableArgs"]) -> dict[ArgPath, torch.Tensor]:
        length, pad, mask_path = max(call.text_length for call in calls), torch.nn.functional.pad, self.text_mask
        padded = {text: torch.cat([pad(call.values[text], (0, 0, 0, length - call.text_length)) for call in calls])}
        if mask_path and any(call.text_length < length or call.values.get(mask_path) is not None for call in calls):
            masks = []
            for call in calls:
                if (mask := call.values.get(mask_path)) is None:
                    mask = torch.ones_like(call.values[text][..., 0], dtype=torch.bool)
                masks.append(pad(mask, (0, length - call.text_length)))
            padded[mask_path] = torch.cat(masks)
        return padded

    def _describe(self, path: ArgPath) -> Hashable:
        """Return what must be equal in a leaf for two calls to be joined."""
        value = self.values[path]
        if isinstance(value, torch.Tensor):
            return value.shape[::2] if path == self._text else value.shape, value.dtype, value.device
        if path in self.batched:
            return len(value), getattr(value[0], "shape", ())[1:]
        if type(value) in (dict, list, tuple):
            return ()  # it is empty, or it would not be a leaf
        # An object may hold state that the call changes, so only the very same object is equal.
        return value if isinstance(value, int | float | str | None) else id(value)


def _has_rows(value: object) -> bool:
    if type(value) is list:
        return bool(value) and isinstance(value[0], torch.Tensor)
    return isinstance(value, torch.Tensor) and value.ndim > 1


def _items(container: Iterable[object]) -> Iterable[tuple[Hashable, object]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _with_leaves(path: ArgPath, value: Any, leaves: dict[ArgPath, object]) -> object:
    if path in leaves:
        return leaves[path]
    items = {key: _with_leaves((*path, key), item, leaves) for key, item in _items(value)}
    return items if isinstance(value, dict) else type(value)(items.values())


def _equal(a: object, b: object) -> bool:
    if a is b:
        return True
    if isinstance(a, torch.Tensor):
        return isinstance(b, torch.Tensor) and torch.equal(a, b)
    if isinstance(a, list | tuple):
        return isinstance(b, list | tuple) and len(a) == len(b) and all(map(_equal, a, b))
    return bool(a == b)
