"""The block cache in a batch: each job decides on its own rows, and a block runs only on the rows that need it.

Where a tensor keeps its rows is read off the difference from its shape in the job's first call, which ran alone.
"""

from collections.abc import Sequence
from typing import Any

import torch

from impasto.cache.block_stack import Stack, StandIn, as_tuple, named_inputs


class UnevenRowsError(Exception):
    """A block's arguments cannot be parted among the jobs."""


class SharedStack:
    """One stack of blocks, for a batch. `stacks` has each job's, or None for a job with no cache."""

    def __init__(self, stacks: Sequence[Stack | None], rows: int) -> None:
        self._stacks = stacks
        self._rows = rows
        self._guide = next(stack for stack in stacks if stack)
        self.blocks = self._guide.blocks

    def stand_ins(self) -> dict[str, list[Any]]:
        return {name: [StandIn(self, place) for place in places] for name, places in self._guide.places.items()}

    def run(self, place: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block, count = self.blocks[place], len(self._stacks)
        inputs = named_inputs(block, args, kwargs)
        lone_inputs, lone_output = self._guide.outlines[place]
        for job, stack in enumerate(self._stacks):
            if stack and stack.looks_at(place):
                stack.enter(place, self._take(inputs, lone_inputs, [job], count))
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
                    stack.leave(place, shares[-1])
        return output if len(running) == count else self._join(shares, inputs, lone_inputs)

    def _take(self, value: Any, lone: Any, jobs: list[int], count: int) -> Any:
        """The part of `value` that belongs to these of `count` jobs."""
        if isinstance(value, torch.Tensor):
            if value.shape == lone:
                return value
            axis = self._axis(value, lone, count)
            parts = [value.narrow(axis, job * self._rows, self._rows) for job in jobs]
            return torch.cat(parts, axis)  # a copy even of one: a view would hold the whole batch
        if type(value) is dict and type(lone) is dict and value.keys() == lone.keys():
            return {key: self._take(item, lone[key], jobs, count) for key, item in value.items()}
        if type(value) in (list, tuple) and type(lone) is type(value) and len(value) == len(lone):
            return type(value)(self._take(item, alone, jobs, count) for item, alone in zip(value, lone, strict=True))
        if isinstance(value, dict | list | tuple | int) and value != lone:
            raise UnevenRowsError(f"a block takes a {type(value).__name__} that grows with the batch")
        return value

    def _axis(self, value: torch.Tensor, lone: Any, count: int) -> int:
        for axis, size in enumerate(lone if isinstance(lone, torch.Size) else ()):
            if size == self._rows and value.shape == (*lone[:axis], size * count, *lone[axis + 1 :]):
                return axis
        raise UnevenRowsError(f"a block takes a tensor of shape {list(value.shape)}, which has no axis of rows")

    def _join(self, shares: list[Any], inputs: dict[str, Any], lone_inputs: dict[str, Any]) -> Any:
        streams: list[torch.Tensor | None] = []
        for position, parts in enumerate(zip(*map(as_tuple, shares), strict=True)):
            if parts[0] is None:
                streams.append(None)
            else:
                name = self._guide.wiring[position]
                streams.append(torch.cat(parts, self._axis(inputs[name], lone_inputs[name], len(shares))))
        return self._guide.packed(streams)
