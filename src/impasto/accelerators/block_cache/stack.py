"""One stack of transformer blocks under the block cache.

A stream is a tensor that passes from block to block, such as the image tokens or the text tokens. Which output of a
block becomes which argument of the next is learnt by watching the run's first call, so no model needs an adapter.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch

from impasto.accelerators.block_cache.policy import BranchHistory, Residual, Segment, TokenShards
from impasto.accelerators.block_cache.settings import BlockSettings
from impasto.utils.tensors import Args, Kwargs

BlockRunner = Callable[[int, Args, Kwargs], object]  # called with a block's index and its arguments


class BlockShapes(NamedTuple):
    """A block's arguments and output in an unbatched call, with each tensor replaced by its shape."""

    inputs: Kwargs
    output: object


@dataclass
class _CallState:
    """The progress of the current denoiser call through the stack."""

    stack_input: object = None  # the main stream as it entered the first block
    previous_output: object = None  # kept only while the wiring is being learnt
    # The rest describes the segment that the call is in.
    segment_inputs: dict[str, Any] = field(default_factory=dict)
    segment_end: int = -1
    signal: torch.Tensor | None = None
    is_skipping: bool = False
    unchanged_output: object = None  # what the skipped blocks before the segment's last one return


class BlockProxy:
    """Takes a block's place in the denoiser, and passes its calls to the cache."""

    def __init__(self, block: torch.nn.Module, index: int, run: BlockRunner) -> None:
        self._block, self._index, self._run = block, index, run

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._run(self._index, args, kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._block, name)


class BlockStack:
    """Runs or skips each block of one stack for one run, and keeps the history of each CFG branch."""

    def __init__(
        self, lists: Mapping[str, torch.nn.ModuleList], settings: BlockSettings, extrapolate_all: bool, first_step: int
    ) -> None:
        self.blocks = [block for blocks in lists.values() for block in blocks]
        indices = iter(range(len(self.blocks)))
        self.indices = {path: [next(indices) for _ in blocks] for path, blocks in lists.items()}
        middle = range(settings.Fn_compute_blocks, len(self.blocks) - settings.Bn_compute_blocks)
        self._prunes = settings.cache_type == "DBPrune"
        # Maps each segment's first block to its last. DBPrune decides block by block.
        pruned = {i: i for i in middle if i not in settings.non_prune_block_ids}
        self.segments = pruned if self._prunes else {middle[0]: middle[-1]} if middle else {}
        names = forward_parameters(self.blocks[0])
        self.main_stream = "hidden_states" if "hidden_states" in names else names[0]
        self.wiring: dict[int, str] = {}  # maps each position in a block's output to the next block's argument
        self.shapes: dict[int, BlockShapes] = {}  # of the current branch, by block
        self.skipped = 0  # blocks, in the current call
        self.is_controlled = False  # a ControlNet's residuals are added to the main stream between blocks
        self.shards = TokenShards()
        self._settings = settings
        self.taylor_order = settings.taylorseer_order if settings.enable_taylorseer else 0
        self._extrapolate_all = extrapolate_all
        self._returns_tensor = True  # as opposed to a tuple
        self._learns_wiring = True
        self._first_step = first_step
        self._mask: list[int] | None = None
        self._histories: dict[Hashable, tuple[BranchHistory, int]] = {}  # each with the step that it counts from
        self._shapes_by_branch: dict[Hashable, dict[int, BlockShapes]] = {}
        self._calls, self._refresh_at, self._refreshed = 0, settings.force_refresh_step_hint, False
        self._call = _CallState()

    def copy(self) -> Self:
        """Return a copy with its own histories. Use it only between calls."""
        copied = copy.copy(self)
        copied._histories = {key: (history.copy(), origin) for key, (history, origin) in self._histories.items()}
        return copied

    @property
    def is_learning(self) -> bool:
        """Whether the coming call must run unbatched, to show the wiring or the shapes."""
        return self._learns_wiring or len(self.shapes) < len(self.blocks)

    @property
    def is_skipping(self) -> bool:
        return self._call.is_skipping

    @property
    def skippable(self) -> int:
        """The number of blocks in its segments."""
        return sum(last - first + 1 for first, last in self.segments.items())

    @property
    def mask_ran_out(self) -> bool:
        is_static = self._settings.steps_computation_policy == "static"
        return is_static and self._mask is not None and self._step >= len(self._mask)

    def proxies(self, run: BlockRunner | None = None) -> dict[str, list[BlockProxy]]:
        """Return a list of proxies for each list of blocks. They call `run`, or by default `run_block`."""
        run = run or self.run_block
        return {path: [BlockProxy(self.blocks[i], i, run) for i in indices] for path, indices in self.indices.items()}

    def begin_call(self, branch: Hashable, step: int, end: int | None) -> None:
        """Select the history of `branch`. `end` is the step at which this transformer's work ends, if it is known."""
        if self._calls == self._refresh_at:
            self._histories.clear()
            self._calls, self._refreshed = 0, True
            if self._settings.force_refresh_step_policy == "once":
                self._refresh_at = None
        self._calls += 1
        if branch not in self._histories:
            self._histories[branch] = BranchHistory(self._settings), step if self._refreshed else self._first_step
        self.history, origin = self._histories[branch]
        self._branch, self._step = branch, step - origin
        self.history.begin_step(self._step)
        if self._mask is None and end is not None:
            self._mask = self._settings.mask(end - self._first_step)
        self.shapes = self._shapes_by_branch.setdefault(branch, {})
        self.skipped, self._call = 0, _CallState()

    def restore(self, history: BranchHistory) -> None:
        """Go back to an earlier copy of the history, so that the current call can be made again."""
        self._histories[self._branch] = history, self._histories[self._branch][1]
        self.history, self.skipped, self._call = history, 0, _CallState()

    def end_call(self) -> bool:
        """Finish a call, and return whether the history holds a residual that can be reused."""
        self._learns_wiring = not self.wiring
        self._call = _CallState()
        return any(segment.signal is not None for segment in self.history.segments.values())

    def run_block(self, index: int, args: Args, kwargs: Kwargs) -> object:
        """Run or skip one block of an unbatched call."""
        block = self.blocks[index]
        if self.needs_inputs(index):
            self.before_block(index, named_inputs(block, args, kwargs))
        output = self.skip_block(index) if self.is_skipping else self.after_block(index, block(*args, **kwargs))
        if index not in self.shapes:
            inputs = {name: _shapes(value) for name, value in named_inputs(block, args, kwargs).items()}
            self.shapes[index] = BlockShapes(inputs, _shapes(output))
        return output

    def needs_inputs(self, index: int) -> bool:
        return index == 0 or index in self.segments or self._learns_wiring

    def ends_segment(self, index: int) -> bool:
        return index == self._call.segment_end

    def before_block(self, index: int, inputs: Kwargs) -> None:
        self._learn_wiring(inputs)
        if index == 0:
            if self.main_stream not in inputs:  # a `forward` of *args and **kwargs names nothing
                tensors = (name for name, value in inputs.items() if isinstance(value, torch.Tensor))
                self.main_stream = next(tensors, self.main_stream)
            self._call.stack_input = inputs.get(self.main_stream)
        elif index in self.segments:
            self._begin_segment(index, inputs)

    def skip_block(self, index: int) -> object:
        """Return the value that takes the place of a skipped block's output."""
        self.skipped += 1
        return self._apply_residuals() if self.ends_segment(index) else self._call.unchanged_output

    def after_block(self, index: int, output: object) -> object:
        if self._learns_wiring:
            self._call.previous_output = output
        if self.ends_segment(index):
            self._store_residuals(output)
        return output

    def as_block_output(self, streams: Sequence[object]) -> object:
        return streams[0] if self._returns_tensor else tuple(streams)

    def _learn_wiring(self, inputs: Kwargs) -> None:
        if self._call.previous_output is None:
            return
        self._returns_tensor = not isinstance(self._call.previous_output, tuple | list)
        for position, output in enumerate(as_tuple(self._call.previous_output)):
            if name := next((name for name, value in inputs.items() if value is output is not None), None):
                self.wiring[position] = name
            elif self.is_controlled and output is not None and _shapes(output) == _shapes(inputs.get(self.main_stream)):
                self.wiring[position] = self.main_stream

    def _begin_segment(self, index: int, inputs: Kwargs) -> None:
        """Decide whether to skip the segment that starts at block `index`."""
        call, main = self._call, inputs.get(self.main_stream)
        if not (isinstance(main, torch.Tensor) and isinstance(call.stack_input, torch.Tensor)):
            return
        if main.shape != (stack_input := self.shards.local_part(call.stack_input, main)).shape:
            return
        self._segment = self.history.segments.setdefault(index, Segment())
        call.segment_inputs, call.segment_end = inputs, self.segments[index]
        call.signal = main if self._prunes else main - stack_input.to(main.device)
        call.is_skipping = self.history.decide_reuse(self._segment, call.signal, self._mask, self.shards)
        if call.is_skipping:
            call.unchanged_output = self.as_block_output([inputs[name] for _, name in sorted(self.wiring.items())])

    def _apply_residuals(self) -> object:
        # Start from the segment's own input: whatever the model adds between blocks is in the residual already.
        self._call.is_skipping = False
        streams = dict(self._call.segment_inputs)
        for name, residual in self._segment.residuals.items():
            added = residual.at(self._step)
            streams[name] = streams[name].to(added.device) + added
        return self.as_block_output([name and streams[name] for name in self._segment.output_names])

    def _store_residuals(self, output: object) -> None:
        segment, outputs, inputs = self._segment, as_tuple(output), self._call.segment_inputs
        residuals = {}
        for position, value in enumerate(outputs):
            start = inputs.get(name := self.wiring.get(position, ""))
            if isinstance(value, torch.Tensor) and isinstance(start, torch.Tensor) and value.shape == start.shape:
                residuals[name] = value - start.to(value.device)
            elif value is not None and value is not start:  # an object that is passed on as is may be a KV cache
                segment.signal = None
                return
        for name, residual in residuals.items():
            order = self.taylor_order if self._extrapolate_all or name == self.main_stream else 0
            segment.residuals.setdefault(name, Residual(order, self._step)).update(residual, self._step)
        segment.signal = self._call.signal
        segment.output_names = tuple(None if value is None else self.wiring[i] for i, value in enumerate(outputs))


def as_tuple(output: object) -> tuple[object, ...]:
    return tuple(output) if isinstance(output, tuple | list) and not isinstance(output, torch.Size) else (output,)


def named_inputs(block: torch.nn.Module, args: Args, kwargs: Kwargs) -> Kwargs:
    names = [*forward_parameters(block), *map(str, range(len(args)))]
    return dict(zip(names, args, strict=False)) | kwargs


def forward_parameters(module: torch.nn.Module) -> list[str]:
    return _parameters(module.__class__.forward)


@functools.cache
def _parameters(method: Callable[..., object]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _shapes(value: object) -> object:
    if type(value) is dict:
        return {key: _shapes(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_shapes, value))
    return value.shape if isinstance(value, torch.Tensor) else value if isinstance(value, int) else None
