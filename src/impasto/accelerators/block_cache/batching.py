"""The block cache in a batch: each run decides for its own rows, and a block computes only the rows that need it.

The batch axis of each tensor is found by comparing its shape with the one from the run's first, unbatched call.
"""

from collections.abc import Sequence
from typing import Any

import torch

from impasto.accelerators.base import BatchLayout
from impasto.accelerators.block_cache.stack import BlockProxy, BlockStack, as_tuple, named_inputs
from impasto.utils.tensors import Args, Kwargs


class UnevenRowsError(Exception):
    """A block's arguments cannot be divided among the runs of a batch."""


class BatchedStack:
    """One stack of blocks for a whole batch. `stacks` has each run's own, or None for a run with no cache."""

    def __init__(self, stacks: Sequence[BlockStack | None], layout: BatchLayout) -> None:
        self._stacks = stacks
        self._rows = layout.rows
        # One run's unbatched shapes are enough to find the batch axes.
        self._reference, self._padding = next((s, pad) for s, pad in zip(stacks, layout.padding, strict=True) if s)

    def proxies(self) -> dict[str, list[BlockProxy]]:
        return self._reference.proxies(self._run_block)

    def _run_block(self, index: int, args: Args, kwargs: Kwargs) -> object:
        block, count = self._reference.blocks[index], len(self._stacks)
        inputs, shapes = named_inputs(block, args, kwargs), self._reference.shapes[index]
        for run, stack in enumerate(self._stacks):
            if stack and stack.needs_inputs(index):
                own = self._select(inputs, shapes.inputs, [run], count)
                stack.before_block(index, _without_padding(own, stack, index))
        computing = [run for run, stack in enumerate(self._stacks) if not (stack and stack.is_skipping)]
        output = None
        if len(computing) == count:
            output = block(*args, **kwargs)
        elif computing:
            selected = list(self._select(inputs, shapes.inputs, computing, count).items())
            output = block(*(value for _, value in selected[: len(args)]), **dict(selected[len(args) :]))
        outputs = []
        for run, stack in enumerate(self._stacks):
            if stack and run not in computing:
                outputs.append(stack.skip_block(index))
            elif len(computing) < count or (stack and stack.ends_segment(index)):
                outputs.append(self._select(output, shapes.output, [computing.index(run)], len(computing)))
                if stack:
                    unpadded = map(_resize, as_tuple(outputs[-1]), as_tuple(stack.shapes[index].output))
                    stack.after_block(index, stack.as_block_output(list(unpadded)))
        return output if len(computing) == count else self._join(outputs, inputs, shapes.inputs)

    def _select(self, value: Any, unbatched: Any, runs: list[int], count: int) -> Any:
        """Return the rows of `value` that belong to `runs`, out of `count` runs. `unbatched` holds its shapes."""
        if isinstance(value, torch.Tensor):
            if (axis := self._batch_axis(value, unbatched, count)) is None:
                return value
            parts = [value.narrow(axis, run * self._rows, self._rows) for run in runs]
            return torch.cat(parts, axis)  # a copy even of one part, as a view would keep the whole batch alive
        if type(value) is dict:
            return {key: self._select(item, (unbatched or {}).get(key), runs, count) for key, item in value.items()}
        if type(value) in (list, tuple) and type(unbatched) is type(value) and len(value) == len(unbatched):
            return type(value)(self._select(a, b, runs, count) for a, b in zip(value, unbatched, strict=True))
        if isinstance(value, list | tuple | int) and value != unbatched:
            raise UnevenRowsError(f"a block takes a {type(value).__name__} that grows with the batch")
        return value

    def _batch_axis(self, value: torch.Tensor, unbatched: object, count: int) -> int | None:
        """Return the axis that holds the runs' rows, or None if all runs share the tensor."""
        # A tensor that the unbatched call lacked is a mask that came with the padding.
        shape = unbatched if isinstance(unbatched, tuple) else (self._rows, *value.shape[1:])
        if len(shape) == value.ndim:
            grown = [axis for axis, size in enumerate(value.shape) if size != shape[axis]]
            found = next((a for a in grown if (shape[a], value.shape[a]) == (self._rows, self._rows * count)), None)
            if all(value.shape[axis] == shape[axis] + self._padding for axis in grown if axis != found):
                return found
        raise UnevenRowsError(f"a block takes a tensor of shape {list(value.shape)}, which has no batch axis")

    def _join(self, outputs: list[object], inputs: dict[str, Any], unbatched: Kwargs) -> object:
        """Join the runs' outputs of one block into the output of the batch."""
        streams: list[torch.Tensor | None] = []
        for position, parts in enumerate(zip(*map(as_tuple, outputs), strict=True)):
            if parts[0] is None:
                streams.append(None)
                continue
            batched = inputs[name := self._reference.wiring[position]]
            if (axis := self._batch_axis(batched, unbatched[name], len(outputs))) is None:
                raise UnevenRowsError(f"the runs share the stream {name}")
            shape = (*batched.shape[:axis], self._rows, *batched.shape[axis + 1 :])
            streams.append(torch.cat([_resize(part, shape) for part in parts], axis))
        return self._reference.as_block_output(streams)


def _without_padding(inputs: Kwargs, stack: BlockStack, index: int) -> Kwargs:
    """Cut one run's streams back to their unbatched shapes, which removes the padding of its text."""
    shapes = stack.shapes[index].inputs
    if isinstance(main := inputs.get(stack.main_stream), torch.Tensor) and main.shape != shapes[stack.main_stream]:
        raise UnevenRowsError("the padding of the text lies somewhere in the main stream")
    return inputs | {name: _resize(inputs[name], shapes[name]) for name in stack.wiring.values() if name in shapes}


def _resize(value: Any, shape: Any) -> Any:
    """Truncate or zero-pad a tensor at the end of each axis. Other values are returned as they are."""
    if not isinstance(value, torch.Tensor) or value.shape == shape:
        return value
    changes = [change for axis in reversed(range(value.ndim)) for change in (0, shape[axis] - value.shape[axis])]
    return torch.nn.functional.pad(value, changes)
