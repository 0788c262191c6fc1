"""One stack of blocks under the block cache.

Which of a block's outputs feeds which argument of the next is learnt by watching the run's first call, so no model
needs an adapter.
"""

import copy
import functools
import inspect
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from impasto.accelerators.block_cache.policy import Branch, Residual, Segment, TokenShards
from impasto.accelerators.block_cache.settings import BlockSettings


@dataclass
class _Call:
    """Where the current denoiser call stands."""

    entry: Any = None  # the main stream, on entering the stack
    previous: Any = None  # the last block's output, while the wiring is being learnt
    # Of the open segment:
    start: dict[str, Any] = field(default_factory=dict)
    last: int = -1
    signal: Any = None
    skipping: bool = False
    passed_on: Any = None


class _StandIn:
    def __init__(self, stack: Any, place: int) -> None:
        self._stack = stack
        self._place = place

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stack.run(self._place, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stack.blocks[self._place], name)


class Stack:
    def __init__(self, lists: dict[str, Any], settings: BlockSettings, extrapolate_all: bool, index: int) -> None:
        self.blocks = [block for blocks in lists.values() for block in blocks]
        places = iter(range(len(self.blocks)))
        self.places = {name: [next(places) for _ in blocks] for name, blocks in lists.items()}
        middle = range(settings.Fn_compute_blocks, len(self.blocks) - settings.Bn_compute_blocks)
        # The last block of each segment, by its first. Pruning decides block by block.
        self._prunes = settings.cache_type == "DBPrune"
        self.segments = {i: i for i in middle} if self._prunes else {middle[0]: middle[-1]} if middle else {}
        names = _parameters(self.blocks[0].__class__)
        self.main = "hidden_states" if "hidden_states" in names else names[0]
        self._settings = settings
        self._order = settings.taylorseer_order if settings.enable_taylorseer else 0
        self._extrapolate_all = extrapolate_all
        self.wiring: dict[int, str] = {}  # which argument each place of a block's output becomes
        self._single = True  # whether blocks return a bare tensor
        self._learning = True
        self._first = index
        self._mask: list[int] | None = None
        self._branches: dict[Hashable, tuple[Branch, int]] = {}  # each with the step that it counts from
        self._calls, self._refresh_at, self._refreshed = 0, settings.force_refresh_step_hint, False
        self._call = _Call()
        self._outlines: dict[Hashable, dict[int, tuple[Any, Any]]] = {}
        self.outlines: dict[int, tuple[Any, Any]] = {}  # each block's inputs and output when this branch ran alone
        self.skipped = 0
        self.spread = TokenShards()

    def copy(self) -> Self:
        """Between calls."""
        twin = copy.copy(self)
        twin._branches = {key: (branch.copy(), origin) for key, (branch, origin) in self._branches.items()}
        return twin

    @property
    def learning(self) -> bool:
        """Whether the coming call must run alone."""
        return self._learning or len(self.outlines) < len(self.blocks)

    @property
    def skipping(self) -> bool:
        return self._call.skipping

    @property
    def mask_ran_out(self) -> bool:
        static = self._settings.steps_computation_policy == "static"
        return static and self._mask is not None and self._step >= len(self._mask)

    def stand_ins(self, runner: Any = None) -> dict[str, list[Any]]:
        """They call this stack's `run`, or `runner`'s."""
        return {name: [_StandIn(runner or self, place) for place in places] for name, places in self.places.items()}

    def begin_call(self, branch: Hashable, index: int, end: int | None) -> None:
        if self._calls == self._refresh_at:
            self._branches.clear()
            self._calls, self._refreshed = 0, True
            if self._settings.force_refresh_step_policy == "once":
                self._refresh_at = None
        self._calls += 1
        if branch not in self._branches:
            self._branches[branch] = Branch(self._settings), index if self._refreshed else self._first
        self.branch, origin = self._branches[branch]
        self._step = index - origin
        if self._mask is None and end is not None:
            self._mask = self._settings.mask(end - self._first)
        self._key = branch
        self.outlines = self._outlines.setdefault(branch, {})
        self.skipped = 0
        self._call = _Call()

    def restore(self, branch: Branch) -> None:
        """Go back to a copy of the history, to make a call again."""
        self._branches[self._key] = branch, self._branches[self._key][1]
        self.branch, self.skipped, self._call = branch, 0, _Call()

    def end_call(self) -> bool:
        """Whether anything can be reused."""
        self._learning = not self.wiring
        self._call = _Call()
        return any(segment.signal is not None for segment in self.branch.segments.values())

    def run(self, place: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = self.blocks[place]
        if self.looks_at(place):
            self.enter(place, named_inputs(block, args, kwargs))
        output = self.skip(place) if self.skipping else self.leave(place, block(*args, **kwargs))
        if place not in self.outlines:
            self.outlines[place] = _outline(named_inputs(block, args, kwargs)), _outline(output)
        return output

    def looks_at(self, place: int) -> bool:
        return place == 0 or place in self.segments or self._learning

    def closes_at(self, place: int) -> bool:
        return place == self._call.last

    def enter(self, place: int, inputs: dict[str, Any]) -> None:
        self._learn(inputs)
        if place == 0:
            if self.main not in inputs:  # a `forward` of *args and **kwargs names nothing
                self.main = next((name for name, value in inputs.items() if isinstance(value, torch.Tensor)), self.main)
            self._call.entry = inputs.get(self.main)
        elif place in self.segments:
            self._open(place, inputs)

    def skip(self, place: int) -> Any:
        """What stands for the output of a skipped block."""
        self.skipped += 1
        return self._close_skipped() if self.closes_at(place) else self._call.passed_on

    def leave(self, place: int, output: Any) -> Any:
        if self._learning:
            self._call.previous = output
        if self.closes_at(place):
            self._close_computed(output)
        return output

    def _learn(self, inputs: dict[str, Any]) -> None:
        if self._call.previous is None:
            return
        self._single = not isinstance(self._call.previous, tuple | list)
        for place, output in enumerate(as_tuple(self._call.previous)):
            if name := next((name for name, value in inputs.items() if value is output is not None), None):
                self.wiring[place] = name

    def _open(self, place: int, inputs: dict[str, Any]) -> None:
        main: Any = inputs.get(self.main)
        if not all(isinstance(t, torch.Tensor) for t in (main, self._call.entry)):
            return
        if main.shape != (entry := self.spread.own(self._call.entry, main)).shape:
            return
        self._segment = self.branch.segments.setdefault(place, Segment())
        self._call.start, self._call.last = inputs, self.segments[place]
        self._call.signal = main if self._prunes else main - entry.to(main.device)
        self._call.skipping = self.branch.reuses(self._segment, self._call.signal, self._step, self._mask, self.spread)
        if self._call.skipping:
            self._call.passed_on = self.packed([inputs[self.wiring[place]] for place in sorted(self.wiring)])

    def _close_skipped(self) -> Any:
        # From the segment's own input: whatever the model adds between blocks is in the residual already.
        self._call.skipping = False
        values = dict(self._call.start)
        for name, residual in self._segment.residuals.items():
            added = residual.at(self._step)
            values[name] = values[name].to(added.device) + added
        return self.packed([name and values[name] for name in self._segment.outputs])

    def _close_computed(self, output: Any) -> None:
        segment, outputs = self._segment, as_tuple(output)
        streams = {self.wiring.get(place, ""): value for place, value in enumerate(outputs) if value is not None}
        # An object that is handed on as it came, such as a KV cache, is no stream, and has no residual.
        streams = {k: v for k, v in streams.items() if isinstance(v, torch.Tensor) or v is not self._call.start.get(k)}
        starts: dict[str, Any] = {name: self._call.start.get(name) for name in streams}
        if not all(_alike(start, streams[name]) for name, start in starts.items()):
            segment.signal = None
            return
        for name, value in streams.items():
            if name not in segment.residuals:
                order = self._order if self._extrapolate_all or name == self.main else 0
                segment.residuals[name] = Residual(order, self._step)
            segment.residuals[name].update(value - starts[name].to(value.device), self._step)
        segment.signal = self._call.signal
        segment.outputs = tuple(None if value is None else self.wiring[place] for place, value in enumerate(outputs))

    def packed(self, values: list[Any]) -> Any:
        return values[0] if self._single else tuple(values)


def as_tuple(output: Any) -> tuple[Any, ...]:
    return tuple(output) if isinstance(output, tuple | list) and not isinstance(output, torch.Size) else (output,)


def named_inputs(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [*_parameters(block.__class__), *map(str, range(len(args)))]
    return dict(zip(names, args, strict=False)) | kwargs


def _alike(first: Any, second: Any) -> bool:
    return isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and first.shape == second.shape


def _outline(value: Any) -> Any:
    if type(value) is dict:
        return {key: _outline(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_outline, value))
    return value.shape if isinstance(value, torch.Tensor) else value if isinstance(value, int) else None


@functools.cache
def _parameters(block_class: Any) -> list[str]:
    return list(inspect.signature(block_class.forward).parameters)[1:]
