"""CFG parallelism: splits the two branches of classifier-free guidance across two groups of GPUs.

The branches are found by watching the pipeline. Where they are the rows of one denoiser call, each CFG group takes half
of the rows. Where they are consecutive calls, the second group computes the next call speculatively.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass
from typing import Protocol

from impasto.accelerators.block_cache.cache import CacheStepInfo
from impasto.distributed.message import NotDataError
from impasto.engine.batching.batchable_args import ArgPath
from impasto.engine.batching.verifier import batched_arg_candidates
from impasto.engine.executor.messages import ExecuteResult, Purpose
from impasto.engine.executor.run_state import DistributedRunState
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.models.devices import out_of_memory
from impasto.utils.tensors import Args, Kwargs, quantizes_activations, scaled_errors, tensors_in


@dataclass(frozen=True)
class GroupWork:
    """What one CFG group is asked to compute."""

    call: DenoiserCall
    half: tuple[Args, Kwargs] | None = None  # the arguments, if the group has only half of the call's rows
    speculative: CacheStepInfo | None = None  # for the block cache, if the call is speculative


class Dispatch(Protocol):
    """Runs work on CFG groups, and returns each group's result. The `optional` group is left out if it fails."""

    def __call__(
        self, work: Mapping[int, GroupWork], purpose: Purpose = "result", optional: int | None = None
    ) -> dict[int, ExecuteResult]: ...


class CFGParallel:
    """Divides denoiser calls between CFG groups 0 and 1."""

    def __init__(self, dispatch: Dispatch, is_broken: Callable[[], bool]) -> None:
        self._dispatch = dispatch
        self._is_broken = is_broken
        # By call signature: an empty list before the trial, and afterwards the arguments to halve, or None.
        self._trials: Callable[[Hashable], list[Set[ArgPath] | None]] = functools.lru_cache(256)(lambda signature: [])

    def execute(self, call: DenoiserCall, run: DistributedRunState) -> object:
        if call.batchable.rows > 1:
            if batched := self._args_to_halve(call):
                return self._split_rows(call, batched, "result")
            run.warn("enable_cfg_parallel: splitting the CFG batch changes this denoiser's output, so it was not split")
        return self._alternate_calls(call, run)

    def _alternate_calls(self, call: DenoiserCall, run: DistributedRunState) -> object:
        if (output := run.speculated_output(call)) is not None:
            return output
        if (group := run.group_for(call)) == 1 or (prediction := run.predict_next(call)) is None:
            result = self._dispatch({group: GroupWork(call)})[group]
            if group and call.block_cache:
                call.block_cache.skipped_on_other_ranks = result.skipped_blocks
                call.block_cache.note_from_other_ranks = result.cache_note
            return result.output
        predicted, info = prediction
        results = self._dispatch({0: GroupWork(call), 1: GroupWork(predicted, speculative=info)}, optional=1)
        if 1 in results:
            predicted.output = results[1].output
            run.record_speculation(info, results[1])
        return results[0].output

    def _split_rows(self, call: DenoiserCall, batched: Set[ArgPath], purpose: Purpose) -> object:
        work = {group: GroupWork(call, call.batchable.half(group, batched)) for group in (0, 1)}
        results = self._dispatch(work, purpose)
        return call.batchable.join_outputs(results[0].output, results[1].output)

    def _args_to_halve(self, call: DenoiserCall) -> Set[ArgPath] | None:
        """Return the arguments whose halves give the whole call's output, as a trial shows, or None if none do."""
        if not (trial := self._trials(call.signature)):
            whole = self._dispatch({0: GroupWork(call)}, "trial")[0].output
            if not all(tensor.isfinite().all() for tensor in tensors_in(whole)):
                return None  # and try again next time, as this says nothing about other calls
            candidates = batched_arg_candidates(call.batchable)
            trial.append(next((each for each in candidates if self._halves_match(call, each, whole)), None))
        return trial[0]

    def _halves_match(self, call: DenoiserCall, batched: Set[ArgPath], whole: object) -> bool:
        try:
            halves = self._split_rows(call, batched, "trial")
            return all(error <= 1 for error in scaled_errors(halves, whole, quantizes_activations(call.denoiser)))
        except Exception as error:
            if self._is_broken() or out_of_memory(error) or isinstance(error, NotDataError):
                raise
            return False
