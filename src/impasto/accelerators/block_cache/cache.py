"""The block cache: inside a denoiser call, skip the middle blocks and add what they added before.

For the length of one call, the denoiser's lists of blocks are shadowed by lists of stand-ins.
"""

import copy
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch

from impasto.accelerators.block_cache.batching import Layout, SharedStack
from impasto.accelerators.block_cache.policy import TokenShards
from impasto.accelerators.block_cache.settings import BlockConfig
from impasto.accelerators.block_cache.stack import Stack
from impasto.errors import RequestError

NO_STACK = "this model has no stack of transformer blocks to cache; use --speedup, which needs none"


def point_at_stack(denoiser: torch.nn.Module, blocks: torch.nn.ModuleList | None) -> None:
    """For a denoiser whose one stack, if any, may lie deep inside it, beside other models' blocks."""
    paths = [path for path, module in denoiser.named_modules() if module is blocks]
    if blocks is not None and not (paths and isinstance(blocks, torch.nn.ModuleList)):
        raise ValueError("its blocks are no ModuleList inside its denoiser")
    vars(denoiser)["_impasto_stack"] = dict.fromkeys(paths[:1], blocks)


def block_lists(denoiser: Any) -> dict[str, torch.nn.ModuleList]:
    """By their paths from the denoiser."""
    if (stack := vars(denoiser).get("_impasto_stack")) is not None:
        return dict(stack)
    lists = {name: child for name, child in denoiser.named_children() if isinstance(child, torch.nn.ModuleList)}
    return {name: blocks for name, blocks in lists.items() if ("block" in name or "layer" in name) and len(blocks)}


def stack_names(denoiser: Any, joined: bool) -> list[list[str]]:
    """The lists that make up each stack. A UNet's change the shape, and so have no residual."""
    names = list(block_lists(denoiser))
    if "down_blocks" in names:
        return []
    return [names] if joined and names else [[name] for name in names]


class CacheStepInfo(NamedTuple):
    """All that a cache is told before a call, so that another rank's can be told the same."""

    loop: int
    ends: tuple[int, ...]
    branch: Any
    step: int


class BlockCache:
    """One run's cache, with a history for each transformer, stack and guidance branch."""

    def __init__(self, config: BlockConfig, joined: bool, second: Any, boundary_ratio: float | None) -> None:
        """`joined` makes one stack of all lists. `second` is the transformer that takes over at `boundary_ratio`."""
        self._config = config
        self._joined = joined
        self._second = second
        self._boundary_ratio = boundary_ratio
        self._stacks: dict[int, list[Stack]] = {}
        self._ends: list[int] = []
        self._loop = 0
        self.cue = CacheStepInfo(0, (), None, 0)  # of the current call
        self.skipped_elsewhere = 0  # in the current call, if other ranks made it
        self.stacks: list[Stack] = []  # of the current call
        self.alone = False  # set once a batch could not be parted among its jobs
        self._usable = False  # whether any stack's blocks turned out to hand their streams straight on
        self._mask_ran_out = False

    @property
    def skipped(self) -> int:
        """Blocks, in the current call."""
        return self.skipped_elsewhere + sum(stack.skipped for stack in self.stacks)

    @property
    def learning(self) -> bool:
        return any(stack.learning for stack in self.stacks)

    @property
    def warnings(self) -> list[str]:
        if not (self._usable and self._ends):
            return ["cache_backend: this pipeline's blocks or steps cannot be cached; try --speedup"]
        if self._mask_ran_out:
            return ["steps_computation_mask: it is shorter than the run, and being static it cached every later step"]
        return []

    def begin_loop(self) -> None:
        self._stacks.clear()
        self._ends = []
        self._loop += 1

    def announce(self, index: int, noise_levels: list[float]) -> None:
        """The loop's timesteps from step `index`, from 1 down to 0. They tell how many steps each transformer has."""
        self._ends = [index + len(noise_levels)]
        if self._boundary_ratio is not None:
            self._ends.insert(0, index + sum(level >= self._boundary_ratio for level in noise_levels))

    def begin_call(self, denoiser: Any, branch: Hashable, index: int) -> None:
        """Before the denoiser's call for `branch` at step `index`."""
        if id(denoiser) not in self._stacks:
            self._stacks[id(denoiser)] = self._find_stacks(denoiser, index)
        self.stacks = self._stacks[id(denoiser)]
        self.cue, self.skipped_elsewhere = CacheStepInfo(self._loop, tuple(self._ends), branch, index), 0
        end = next((end for end in self._ends if end > index), None)
        for stack in self.stacks:
            stack.begin_call(branch, index, end)

    def follow(self, denoiser: Any, cue: CacheStepInfo) -> None:
        """Begin the call that another rank's cache has begun."""
        self.end_call()
        if cue.loop != self._loop:
            self.begin_loop()
        self._loop, self._ends = cue.loop, list(cue.ends)
        self.begin_call(denoiser, cue.branch, cue.step)

    def copy(self) -> Self:
        """For a call that may turn out not to be wanted."""
        self.end_call()
        twin = copy.copy(self)
        twin._stacks = {key: [stack.copy() for stack in stacks] for key, stacks in self._stacks.items()}
        twin.stacks = []
        return twin

    def spread_over(self, spread: TokenShards) -> None:
        """For the current call."""
        for stack in self.stacks:
            stack.spread = spread

    def end_call(self) -> None:
        for stack in self.stacks:
            self._usable |= stack.end_call()
            self._mask_ran_out |= stack.mask_ran_out

    def _find_stacks(self, denoiser: Any, index: int) -> list[Stack]:
        settings = self._config.second if denoiser is self._second else self._config.first
        if self._config.mask_spans_run and isinstance(mask := settings.steps_computation_mask, list):
            settings = settings.model_copy(update={"steps_computation_mask": mask[index:]})
        lists = block_lists(denoiser)
        stacks = [
            Stack({name: lists[name] for name in names}, settings, self._config.extrapolate_all, index)
            for names in stack_names(denoiser, self._joined)
        ]
        if not stacks:
            raise RequestError(NO_STACK, "cache_backend")
        if not any(stack.segments for stack in stacks):
            most = max(len(stack.blocks) for stack in stacks)
            raise RequestError(
                f"with Bn_compute_blocks it leaves none of {most} blocks to skip; lower it", "Fn_compute_blocks"
            )
        return [stack for stack in stacks if stack.segments]


@contextmanager
def caching(denoiser: Any, caches: Sequence[BlockCache | None], layout: Layout | None = None) -> Iterator[None]:
    """Around one call of the denoiser, for one job or for several in a `layout`. A batch that fails leaves no trace."""
    by_names = [{tuple(stack.places): stack for stack in cache.stacks} if cache else {} for cache in caches]
    stand_ins: dict[str, list[Any]] = {}
    for names in {names for stacks in by_names for names in stacks}:
        shared = SharedStack([stacks.get(names) for stacks in by_names], layout) if layout else by_names[0][names]
        stand_ins |= shared.stand_ins()
    saved = [(stack, stack.branch.copy()) for stacks in by_names for stack in stacks.values() if layout]
    homes = {path: _home(denoiser, path) for path in stand_ins}
    for path, (members, name) in homes.items():
        members[name] = stand_ins[path]  # found before the module's own children
    try:
        yield
    except BaseException:
        for stack, branch in saved:
            stack.restore(branch)
        raise
    finally:
        for members, name in homes.values():
            del members[name]


def _home(denoiser: Any, path: str) -> tuple[dict[str, Any], str]:
    owner, _, name = path.rpartition(".")
    return vars(denoiser.get_submodule(owner)), name
