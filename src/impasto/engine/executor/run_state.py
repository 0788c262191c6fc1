"""What the distributed executor remembers about one run between its denoiser calls."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import replace

from impasto.accelerators.block_cache.cache import BlockCache, CacheStepInfo
from impasto.engine.batching.speculative_cfg import SpeculativeCFG
from impasto.engine.executor.messages import CacheSync, ExecuteResult
from impasto.engine.metrics import RunMetrics
from impasto.engine.pipeline.denoiser_call import DenoiserCall, call_layout

_run_ids = itertools.count()


class DistributedRunState:
    """Tracks one run's speculative CFG calls, and what each CFG group's copy of its block cache has seen."""

    def __init__(self, metrics: RunMetrics) -> None:
        self.id = next(_run_ids)
        self.metrics = metrics
        self.free_on_ranks: Callable[[int], None] | None = None  # set by the executor
        self._warnings: dict[str, None] = {}
        self._step, self._position = -1, 0  # of the current call, and its position among its step's calls
        self._speculation = SpeculativeCFG()
        self._speculative_calls: list[DenoiserCall] = []  # for the step's calls after the first
        self._last_speculation: tuple[CacheStepInfo | None, ExecuteResult] = None, ExecuteResult(None)
        self._keeps_speculation = False
        self._group_of_branch: dict[Hashable, int] = {}
        self._cache_calls: list[CacheStepInfo] = []
        self._synced = [0, 0]  # how many of the cache's calls each CFG group has been sent

    def begin_call(self, call: DenoiserCall, step: int) -> None:
        self._step, self._position = step, self._position + 1 if step == self._step else 0
        if call.block_cache:
            self._cache_calls.append(call.block_cache.step_info)

    def group_for(self, call: DenoiserCall) -> int:
        """Return the CFG group for a whole call. A branch stays with the group that has its block cache history."""
        group = self._position % 2
        return self._group_of_branch.setdefault(call.block_cache.step_info.branch, group) if call.block_cache else group

    def speculated_output(self, call: DenoiserCall) -> object:
        """Return the output of `call` if the second group has computed it speculatively, or else None."""
        output = self._speculation.lookup(call, self._step) if self._step >= 0 else None
        if self._position == 0:
            self._speculative_calls, call.speculative = list(call.speculative), ()
        if output is None or (cache := call.block_cache) is None:
            return output
        info, result = self._last_speculation
        if info != cache.step_info:
            return None
        self._keeps_speculation, self._synced[1] = True, len(self._cache_calls)
        cache.skipped_on_other_ranks, cache.note_from_other_ranks = result.skipped_blocks, result.cache_note
        return output

    def predict_next(self, call: DenoiserCall) -> tuple[DenoiserCall, CacheStepInfo | None] | None:
        """Return the call that is likely to follow `call`, with what its block cache would be told."""
        if self._position >= len(self._speculative_calls):
            return None
        predicted = self._speculative_calls[self._position]
        if call.block_cache is None:
            return predicted, None
        if call.block_cache.step_info.note:  # it is a repeat, and the next call may need none
            return None
        layout = call_layout(predicted.denoiser, predicted.args, predicted.kwargs)
        branches = [info.branch for info in self._cache_calls[-self._position - 1 :]]
        branch = next((layout, nth) for nth in itertools.count(1) if (layout, nth) not in branches)
        info = call.block_cache.step_info._replace(branch=branch)
        return (predicted, info) if self._group_of_branch.get(branch) == 1 else None

    def record_speculation(self, info: CacheStepInfo | None, result: ExecuteResult) -> None:
        self._last_speculation = info, replace(result, output=None)

    def cache_sync(self, cache: BlockCache, group: int, speculative: CacheStepInfo | None) -> CacheSync:
        synced, keeps = self._synced[group], group == 1 and self._keeps_speculation
        return CacheSync(self.id, None if synced else cache.settings, keeps, self._cache_calls[synced:], speculative)

    def mark_synced(self, group: int) -> None:
        self._synced[group] = len(self._cache_calls)
        self._keeps_speculation &= group != 1

    def warn(self, message: str) -> None:
        self._warnings[message] = None

    def warnings(self, ranks: int) -> list[str]:
        if self._warnings or not 0 < (working := len(self.metrics.ranks)) < ranks:
            return list(self._warnings)
        return [f"enable_cfg_parallel: this request has one CFG branch, so {working} of {ranks} ranks worked"]

    def close(self) -> None:
        if self.free_on_ranks and any(self._synced):
            self.free_on_ranks(self.id)
