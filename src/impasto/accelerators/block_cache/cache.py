"""The block cache accelerator: inside a denoiser call, it skips the middle blocks and adds their earlier residual.

For the length of one forward pass, the denoiser's lists of blocks are shadowed by lists of proxies.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Self

import torch

from impasto.accelerators.base import Accelerator, BatchLayout, DenoiserInput, SamplingLoop, UnbatchableError
from impasto.accelerators.block_cache.batching import BatchedStack, UnevenRowsError
from impasto.accelerators.block_cache.notes import CacheNote
from impasto.accelerators.block_cache.policy import TokenShards
from impasto.accelerators.block_cache.settings import BlockConfig, block_config
from impasto.accelerators.block_cache.stack import BlockProxy, BlockStack
from impasto.errors import RequestError
from impasto.utils.blocks import block_lists

if TYPE_CHECKING:
    from impasto.models.checkpoint import Checkpoint
    from impasto.request import Request

_NO_STACK = "this model has no stack of transformer blocks to cache; use --speedup, which needs none"


class CacheStepInfo(NamedTuple):
    """Everything that the cache needs to know about a call. Other ranks get it too, to keep their copies in step."""

    denoiser: str  # the component's name
    loop: int
    step: int
    branch: Hashable
    ends: tuple[int, ...]  # the step at which each transformer's part of the loop ends, once that is known
    is_controlled: bool = False  # the denoiser adds a ControlNet's residuals between its blocks
    note: CacheNote | None = None  # what this call did before, if the run is resuming from a checkpoint

    @property
    def end(self) -> int | None:
        """The step at which the work of this call's transformer ends, if that is known."""
        return next((end for end in self.ends if end > self.step), None)


class BlockCache(Accelerator):
    """The block cache of one run, with a history for each transformer, stack of blocks and CFG branch."""

    name = "block_cache"

    def __init__(self, config: BlockConfig, one_stack: bool, boundary_ratio: float | None) -> None:
        """`one_stack` joins all lists of blocks into one stack. At `boundary_ratio` a second transformer takes over."""
        self.step_info = CacheStepInfo("", 0, -1, None, ())  # of the current call
        self.skipped_on_other_ranks = 0  # blocks of the current call, if this rank did not compute it
        self.note_from_other_ranks: CacheNote | None = None  # likewise
        self.settings = config
        self._one_stack = one_stack
        self._boundary_ratio = boundary_ratio
        self._stacks: dict[str, list[BlockStack]] = {}  # by denoiser
        self._current: list[BlockStack] = []  # the stacks of the current call
        self._loop = self._repeats = 0
        self._last_call: Hashable = None
        self._ends: tuple[int, ...] = ()
        self._is_unbatchable = False
        self._has_residuals = False  # some stack's blocks turned out to pass their outputs straight to the next
        self._mask_ran_out = self._has_idle_secondary = False

    @classmethod
    def from_request(cls, request: Request, checkpoint: Checkpoint) -> BlockCache | None:
        family = checkpoint.family
        if (config := block_config(request, family.block_cache, family.second_block_cache)) is None:
            return None
        if "unet" in checkpoint.components:
            raise RequestError(_NO_STACK, "cache_backend")
        boundary = checkpoint.index.get("boundary_ratio") if request.boundary_ratio is None else request.boundary_ratio
        cache = cls(config, family.one_stack, boundary)
        cache._has_idle_secondary = config.has_secondary and "transformer_2" not in checkpoint.components
        return cache

    def begin_loop(self, loop: SamplingLoop) -> None:
        self._enter_loop(loop.number)
        self._ends = (loop.first_step + len(loop.noise_levels),)
        if (boundary := self._boundary_ratio) is not None:
            self._ends = (loop.first_step + sum(level >= boundary for level in loop.noise_levels), *self._ends)

    def denoise(self, call: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> object:
        self._enter_loop(call.loop)
        # An earlier accelerator may make one call into several, such as tiles, and each needs its own history.
        self._repeats = self._repeats + 1 if self._last_call == (call.step, call.branch) else 0
        self._last_call = call.step, call.branch
        branch = (call.branch, self._repeats) if self._repeats else call.branch
        is_controlled = any("controlnet" in name and isinstance(v, Collection) for name, v in call.kwargs.items())
        info = CacheStepInfo(call.name, call.loop, call.step, branch, self._ends, is_controlled)
        self.begin_call(call.denoiser, info)
        output = proceed(call)
        self.end_call()
        return output

    @classmethod
    @contextmanager
    def patch_forward(
        cls, denoiser: torch.nn.Module, runs: Sequence[BlockCache | None], layout: BatchLayout | None
    ) -> Iterator[None]:
        stacks_by_run = [{tuple(stack.indices): stack for stack in run._current} if run else {} for run in runs]
        proxies: dict[str, list[BlockProxy]] = {}
        for paths in {paths for stacks in stacks_by_run for paths in stacks}:
            same_stack = [stacks.get(paths) for stacks in stacks_by_run]
            proxies |= (BatchedStack(same_stack, layout) if layout else stacks_by_run[0][paths]).proxies()
        # A batch that fails is run again in halves, so it must leave the histories as it found them.
        saved = [(stack, stack.history.copy()) for stacks in stacks_by_run for stack in stacks.values() if layout]
        owners = {path: vars(denoiser.get_submodule(path.rpartition(".")[0])) for path in proxies}
        for path, attributes in owners.items():
            attributes[path.rpartition(".")[2]] = proxies[path]  # found before the module's own children
        try:
            yield
        except BaseException as error:
            for stack, history in saved:
                stack.restore(history)
            if not isinstance(error, UnevenRowsError):
                raise
            for run in filter(None, runs):
                run._is_unbatchable = True
            raise UnbatchableError("with the block cache, their blocks' arguments cannot be told apart") from error
        finally:
            for path, attributes in owners.items():
                del attributes[path.rpartition(".")[2]]

    @property
    def batch_key(self) -> Hashable:
        """Runs with any settings, or with no cache, can share a batch, since each decides for its own rows."""
        must_run_alone = self._is_unbatchable or any(stack.is_learning for stack in self._current)
        return id(self) if must_run_alone else None

    @property
    def skipped_blocks(self) -> int:
        return self.skipped_on_other_ranks + sum(stack.skipped for stack in self._current)

    def warnings(self, steps: int) -> list[str]:
        if not (self._has_residuals and self._ends):
            return ["cache_backend: this pipeline's blocks or steps cannot be cached; try --speedup"]
        if self._mask_ran_out:
            return ["steps_computation_mask: it is shorter than the run, and being static it cached every later step"]
        if self._has_idle_secondary:
            return ["secondary: this model has one transformer, so these cache settings had no effect"]
        return []

    def begin_call(self, denoiser: torch.nn.Module, info: CacheStepInfo) -> None:
        """Prepare for a denoiser call. On other ranks, `info` comes from rank 0's cache."""
        self._enter_loop(info.loop)
        if info.denoiser not in self._stacks:
            self._stacks[info.denoiser] = self._find_stacks(denoiser, info)
        self._current = self._stacks[info.denoiser]
        self.step_info, self.skipped_on_other_ranks, self.note_from_other_ranks = info, 0, None
        for stack in self._current:
            stack.is_controlled = info.is_controlled
            stack.begin_call(info.branch, info.step, info.end)
        if info.note:
            self.follow(info.note)

    def note(self) -> CacheNote:
        """Describe the call that has just been computed, for a checkpoint."""
        if self.note_from_other_ranks:
            return self.note_from_other_ranks
        stacks, info = self._current, self.step_info
        depth = 1 + max(stack.taylor_order for stack in stacks)
        skipped, skippable = sum(stack.skipped for stack in stacks), sum(stack.skippable for stack in stacks)
        counts = [stack.history.counts() for stack in stacks]
        return CacheNote(info.step, info.end, depth, skipped == 0, skipped == skippable, counts)

    def follow(self, note: CacheNote) -> None:
        """Make the call that has begun leave the counters as `note` has them, whether or not it is computed."""
        self.step_info = self.step_info._replace(note=note)
        if note.computed_all:
            for stack in self._current:
                stack.history.forget_signals()

    def end_call(self) -> None:
        if note := self.step_info.note:
            for stack, counts in zip(self._current, note.counts, strict=False):
                stack.history.set_counts(counts)
                self._has_residuals |= counts.first_step is not None
        for stack in self._current:
            self._has_residuals |= stack.end_call()
            self._mask_ran_out |= stack.mask_ran_out

    def set_shards(self, shards: TokenShards) -> None:
        """Say how the tokens of the current call are divided among ranks."""
        for stack in self._current:
            stack.shards = shards

    def fork(self) -> Self:
        """Return a copy for a speculative call, whose effect on the history may have to be discarded."""
        self.end_call()
        fork = copy.copy(self)
        fork._stacks = {name: [stack.copy() for stack in stacks] for name, stacks in self._stacks.items()}
        fork._current = []
        return fork

    def _enter_loop(self, number: int) -> None:
        if number != self._loop:
            self._loop, self._stacks, self._ends = number, {}, ()

    def _find_stacks(self, denoiser: torch.nn.Module, info: CacheStepInfo) -> list[BlockStack]:
        settings = self.settings.second if info.denoiser == "transformer_2" else self.settings.first
        if self.settings.mask_spans_run and isinstance(mask := settings.steps_computation_mask, list):
            settings = settings.model_copy(update={"steps_computation_mask": mask[info.step :]})
        lists = block_lists(denoiser)
        if not lists or "down_blocks" in lists:  # a UNet's blocks change the shape, and so have no residual
            raise RequestError(_NO_STACK, "cache_backend")
        groups = [lists] if self._one_stack else [{path: blocks} for path, blocks in lists.items()]
        stacks = [BlockStack(group, settings, self.settings.extrapolate_all, info.step) for group in groups]
        if not any(stack.segments for stack in stacks):
            most = max(len(stack.blocks) for stack in stacks)
            raise RequestError(
                f"with Bn_compute_blocks it leaves none of {most} blocks to skip; lower it", "Fn_compute_blocks"
            )
        return [stack for stack in stacks if stack.segments]
