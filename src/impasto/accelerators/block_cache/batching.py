"""The block cache in a batch: each job decides on its own rows, and a block runs only on the rows that need it.

Where a tensor keeps its rows is read off the difference from its shape in the job's first call, which ran alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from impasto.accelerators.block_cache.stack import Stack, as_tuple, named_inputs


class UnevenRowsError(Exception):
    """A block's arguments cannot be parted among the jobs."""


@dataclass(frozen=True)
class Layout:
    """How the jobs lie in a batch."""

    rows: int  # of each job
    padding: Sequence[int]  # how much longer each job's text was made


class SharedStack:
    """One stack of blocks, for a batch. `stacks` has each job's, or None for a job with no cache."""

    def __init__(self, stacks: Sequence[Stack | None], layout: Layout) -> None:
        self._stacks = stacks
        self._rows = layout.rows
        self._guide, self._padding = next((s, more) for s, more in zip(stacks, layout.padding, strict=True) if s)
        self.blocks = self._guide.blocks

    def stand_ins(self) -> dict[str, list[Any]]:
        return self._guide.stand_ins(self)

    def run(self, place: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block, count = self.blocks[place], len(self._stacks)
        inputs = named_inputs(block, args, kwargs)
        lone_inputs, lone_output = self._guide.outlines[place]
        for job, stack in enumerate(self._stacks):
            if stack and stack.looks_at(place):
                stack.enter(place, self._streams(stack, place, self._take(inputs, lone_inputs, [job], count)))
        running = [job for job, stack in enumerate(self._stacks) if not (stack and stack.skipping)]
        output = None
        if len(running) == count:
            output = block(*args, **kwargs)
        elif running:
            theirs = list(self._take(inputs, lone_inputs, running, count).items())
            output = block(*(value for _, value in theirs[: len(args)]), **dict(theirs[len(args) :]))
        shares = []
        for job, stack in enumerate(self._stacks):
            if stack and job not in running:
                shares.append(stack.skip(place))
            elif len(running) < count or (stack and stack.closes_at(place)):
                shares.append(self._take(output, lone_output, [running.index(job)], len(running)))
                if stack:
                    own = map(_resized, as_tuple(shares[-1]), as_tuple(stack.outlines[place][1]))
                    stack.leave(place, stack.packed(list(own)))
        return output if len(running) == count else self._join(shares, inputs, lone_inputs)

    def _streams(self, stack: Stack, place: int, inputs: dict[str, Any]) -> dict[str, Any]:
        """A job's inputs without the padding of its text."""
        lone = stack.outlines[place][0]
        if (main := inputs.get(stack.main)) is not None and main.shape != lone[stack.main]:
            raise UnevenRowsError("the padding of the text lies somewhere in the main stream")
        return inputs | {name: _resized(inputs[name], lone[name]) for name in stack.wiring.values() if name in lone}

    def _take(self, value: Any, lone: Any, jobs: list[int], count: int) -> Any:
        """The part of `value` that belongs to these of `count` jobs."""
        if isinstance(value, torch.Tensor):
            if (axis := self._axis(value, lone, count)) is None:
                return value
            parts = [value.narrow(axis, job * self._rows, self._rows) for job in jobs]
            return torch.cat(parts, axis)  # a copy even of one: a view would hold the whole batch
        if type(value) is dict:
            return {key: self._take(item, (lone or {}).get(key), jobs, count) for key, item in value.items()}
        if type(value) in (list, tuple) and type(lone) is type(value) and len(value) == len(lone):
            return type(value)(self._take(item, alone, jobs, count) for item, alone in zip(value, lone, strict=True))
        if isinstance(value, list | tuple | int) and value != lone:
            raise UnevenRowsError(f"a block takes a {type(value).__name__} that grows with the batch")
        return value

    def _axis(self, value: torch.Tensor, lone: Any, count: int) -> int | None:
        """Where the rows are, or None if all jobs share it."""
        if lone is None:  # a mask that came with the padding
            lone = (self._rows, *value.shape[1:])
        if len(lone) == value.ndim:
            grown = [axis for axis, size in enumerate(value.shape) if size != lone[axis]]
            rows = next((a for a in grown if (lone[a], value.shape[a]) == (self._rows, self._rows * count)), None)
            if all(value.shape[axis] == lone[axis] + self._padding for axis in grown if axis != rows):
                return rows
        raise UnevenRowsError(f"a block takes a tensor of shape {list(value.shape)}, which has no axis of rows")

    def _join(self, shares: list[Any], inputs: dict[str, Any], lone_inputs: dict[str, Any]) -> Any:
        streams: list[torch.Tensor | None] = []
        for position, parts in enumerate(zip(*map(as_tuple, shares), strict=True)):
            if parts[0] is None:
                streams.append(None)
                continue
            whole = inputs[name := self._guide.wiring[position]]
            if (axis := self._axis(whole, lone_inputs[name], len(shares))) is None:
                raise UnevenRowsError(f"the jobs share the stream {name}")
            shape = (*whole.shape[:axis], self._rows, *whole.shape[axis + 1 :])
            streams.append(torch.cat([_resized(part, shape) for part in parts], axis))
        return self._guide.packed(streams)


def _resized(value: Any, shape: Any) -> Any:
    """Cut short, or filled up with zeros, at the far end."""
    if not isinstance(value, torch.Tensor) or value.shape == shape:
        return value
    changes = [change for axis in reversed(range(value.ndim)) for change in (0, shape[axis] - value.shape[axis])]
    return torch.nn.functional.pad(value, changes)
