"""Joining denoiser calls into one, halving one, and doing the reverse to the outputs.

Which arguments have a row for each sample is a guess from their shapes. `trust.py` tests it before it is used.
"""

import copy
import functools
import inspect
import re
from collections.abc import Collection, Hashable, Iterator, Sequence, Set
from typing import Any, Self

import torch

ArgPath = tuple[Any, ...]  # an argument's name, then the keys that lead to a value inside it
TEXT_LENGTH: ArgPath = ("the length of the text",)

_TIME = re.compile("t|sigma|timesteps?")
_TEXT = re.compile("encoder_hidden_states|text_.*")


class BatchableArgs:
    """One call's arguments, sorted into those with a row for each sample, and those that a batch must share."""

    def __init__(self, denoiser: Any, args: tuple[Any, ...], kwargs: dict[str, Any], may_pad: bool) -> None:
        parameters = _parameters(denoiser.__class__)
        self._positional = [*parameters, *map(str, range(len(args)))][: len(args)]
        self._arguments = dict(zip(self._positional, args, strict=True)) | kwargs
        names = [name for name in (*parameters, *self._arguments) if _has_rows(self._arguments.get(name))]
        main: Any = self._arguments[names[0]] if names else ()
        self.count = len(main)
        self.values: dict[ArgPath, Any] = {}
        self.stacked: set[ArgPath] = set()
        self._listed = isinstance(main, list)  # some denoisers take a list of samples, and return one
        for name, value in self._arguments.items():
            self._sort((name,), self._time_rows(value, main) if self.count and _TIME.fullmatch(name) else value)
        self._text, self.mask = self._find_text(parameters) if may_pad else (None, None)
        outline = {place: self._outline(place) for place in self.values if place != self.mask}
        self.key: Hashable = tuple(outline.items())  # calls with one key can be joined
        switches = tuple(
            (place, value if isinstance(value, bool | str | None) else 0) for place, value in outline.items()
        )
        self.form: Hashable = switches, frozenset(self.stacked - {self.mask}), self.count
        self.size: Hashable = outline.get((names[0],)) if names else None

    @property
    def text_length(self) -> int:
        return int(self.values[self._text].shape[1]) if self._text else 0

    @property
    def objects(self) -> list[str]:
        """The arguments that are no plain data."""
        plain = torch.Tensor, int, float, str, type(None), dict, list, tuple
        return [place[0] for place, value in self.values.items() if not isinstance(value, plain)]

    def differences(self, other: "BatchableArgs", known: Collection[ArgPath]) -> set[ArgPath]:
        """Where a call of the same key has other values, apart from the places that are `known` to vary."""
        padded = self.text_length != other.text_length
        places = self.values.keys() - known - ({self._text, self.mask, *self._lengths()} if padded else set())
        found = {place for place in places if not _equal(self.values[place], other.values.get(place))}
        return found | {TEXT_LENGTH} if padded and TEXT_LENGTH not in known else found

    def borrowing(self, place: ArgPath, other: "BatchableArgs") -> Self:
        mine = copy.copy(self)
        mine.values = self.values | {place: other.values[place]}
        return mine

    def joined(self, calls: Sequence["BatchableArgs"], stacked: Set[ArgPath]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of one call that does all of `calls`, which have this one's key and agree outside `stacked`."""
        values = dict(self.values)
        for place in stacked - {self._text, self.mask}:
            parts = [call.values[place] for call in calls]
            values[place] = [row for part in parts for row in part] if type(parts[0]) is list else torch.cat(parts)
        arguments = dict(self._arguments)
        if self._text:
            values |= self._padded(self._text, calls)
            arguments |= {self.mask[0]: None} if self.mask in values and self.mask else {}
        arguments = {name: _rebuilt((name,), value, values) for name, value in arguments.items()}
        return tuple(arguments.pop(name) for name in self._positional), arguments

    def parted(self, output: Any, calls: int) -> list[Any]:
        """Each call's share of the output of a joined call."""
        if output is None:
            return [None] * calls
        if isinstance(output, torch.Tensor) or (self._listed and type(output) is list):
            if len(output) != calls * self.count:
                raise ValueError("its output has no row for each sample")
            return [output[start : start + self.count] for start in range(0, len(output), self.count)]
        if isinstance(output, dict):  # diffusers' output classes
            shares = self.parted(tuple(output.values()), calls)
            return [type(output)(**dict(zip(output, share, strict=True))) for share in shares]
        if type(output) in (tuple, list):
            return [type(output)(share) for share in zip(*(self.parted(part, calls) for part in output), strict=True)]
        raise ValueError(f"it returns a {type(output).__name__}")

    def half(self, which: int, stacked: Set[ArgPath]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for the first half of the rows, or the second."""
        values = dict(self.values)
        for place in stacked:
            cut = len(values[place]) * (self.count // 2) // self.count
            values[place] = values[place][cut:] if which else values[place][:cut]
        arguments = {name: _rebuilt((name,), value, values) for name, value in self._arguments.items()}
        return tuple(arguments.pop(name) for name in self._positional), arguments

    def stitched(self, first: Any, second: Any) -> Any:
        """The whole call's output, from its halves'."""
        if first is None:
            return None
        if isinstance(first, torch.Tensor):
            return torch.cat([first, second])
        if self._listed and type(first) is list:
            return first + second
        if isinstance(first, dict):
            return type(first)(**{key: self.stitched(value, second[key]) for key, value in first.items()})
        if type(first) in (tuple, list):
            return type(first)(map(self.stitched, first, second))
        raise ValueError(f"it returns a {type(first).__name__}")

    def _sort(self, place: ArgPath, value: Any) -> None:
        if type(value) is list and len(value) == self.count and (self._listed or not _has_rows(value)):
            self.stacked.add(place)
        elif type(value) in (dict, list, tuple) and value:
            for key, item in _items(value):
                self._sort((*place, key), item)
            return
        elif isinstance(value, torch.Tensor) and value.shape[:1] == (self.count,):
            self.stacked.add(place)
        self.values[place] = value

    def _time_rows(self, time: Any, main: Any) -> Any:
        """Pipelines may give one timestep for all rows, and each job is at its own."""
        if type(time) in (int, float):
            time = torch.tensor(time, device=main[0].device)
        if isinstance(time, torch.Tensor) and time.ndim < 2 and time.numel() == 1:
            return time.expand(self.count)
        return time

    def _find_text(self, parameters: Sequence[str]) -> tuple[ArgPath | None, ArgPath | None]:
        """Text can be padded where the denoiser takes a mask for it, or the lengths."""
        for place, value in self.values.items():
            if place in self.stacked and _TEXT.fullmatch(place[0]) and getattr(value, "ndim", 0) == 3:
                if (mask := f"{place[0]}_mask") in parameters:
                    return place, (mask,)
                if self._lengths():
                    return place, None
        return None, None

    def _lengths(self) -> list[ArgPath]:
        return [place for place in self.stacked if place[0].endswith("_lens")]

    def _padded(self, text: ArgPath, calls: Sequence["BatchableArgs"]) -> dict[ArgPath, torch.Tensor]:
        length, pad = max(call.text_length for call in calls), torch.nn.functional.pad
        padded = {text: torch.cat([pad(call.values[text], (0, 0, 0, length - call.text_length)) for call in calls])}
        if self.mask and any(c.text_length < length or c.values.get(self.mask) is not None for c in calls):
            masks = []
            for call in calls:
                if (mask := call.values.get(self.mask)) is None:
                    mask = torch.ones_like(call.values[text][..., 0], dtype=torch.bool)
                masks.append(pad(mask, (0, length - call.text_length)))
            padded[self.mask] = torch.cat(masks)
        return padded

    def _outline(self, place: ArgPath) -> Hashable:
        value = self.values[place]
        if isinstance(value, torch.Tensor):
            return value.shape[::2] if place == self._text else value.shape, value.dtype, value.device
        if place in self.stacked:
            return len(value), getattr(value[0], "shape", ())[1:]
        if type(value) in (dict, list, tuple):
            return ()  # empty, or it would have been opened
        # An object may hold state that the call changes, so only the very same one is equal.
        return value if isinstance(value, int | float | str | None) else id(value)


@functools.cache
def _parameters(denoiser_class: Any) -> list[str]:
    return list(inspect.signature(denoiser_class.forward).parameters)[1:]


def _has_rows(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and isinstance(value[0], torch.Tensor)
    return isinstance(value, torch.Tensor) and value.ndim > 1


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    return iter(value.items()) if isinstance(value, dict) else enumerate(value)


def _rebuilt(place: ArgPath, value: Any, values: dict[ArgPath, Any]) -> Any:
    if place in values:
        return values[place]
    items = {key: _rebuilt((*place, key), item, values) for key, item in _items(value)}
    return items if isinstance(value, dict) else type(value)(items.values())


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, torch.Tensor):
        return isinstance(b, torch.Tensor) and torch.equal(a, b)
    if isinstance(a, list | tuple):
        return isinstance(b, list | tuple) and len(a) == len(b) and all(map(_equal, a, b))
    return bool(a == b)
