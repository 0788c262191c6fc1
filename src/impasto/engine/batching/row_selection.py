"""Selects some rows of a denoiser call, once a trial has shown that they give the same output alone."""

from collections.abc import Hashable, Set
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from impasto.engine.batching.batchable_args import ArgPath
from impasto.engine.batching.verifier import batched_arg_candidates
from impasto.engine.pipeline.denoiser_call import DenoiserCall, pause
from impasto.utils.tensors import Args, Kwargs, quantizes_activations, scaled_errors, tensors_in

# By denoiser, then by signature and rows: the arguments to take the rows from, or None if no choice of them works.
_TRIALS: WeakKeyDictionary[torch.nn.Module, dict[Hashable, Set[ArgPath] | None]] = WeakKeyDictionary()


def select_rows(call: DenoiserCall, part: int, parts: int) -> tuple[Args, Kwargs] | None:
    """Return the arguments for one of `parts` equal groups of rows, or None. The run may pause for trials."""
    size, remainder = divmod(call.batchable.rows, parts)
    if remainder or not size:
        return None
    rows, trials = range(part * size, (part + 1) * size), _TRIALS.setdefault(call.denoiser, {})
    if (key := (call.signature, rows)) not in trials:
        whole = pause(replace(call, is_last=True))
        if not all(tensor.isfinite().all() for tensor in tensors_in(whole)):
            return None  # this says nothing about other calls
        for batched in batched_arg_candidates(call.batchable):
            if _matches(call, rows, batched, whole):
                trials[key] = batched
                break
        else:
            trials[key] = None
    return None if (verified := trials[key]) is None else call.batchable.select(rows, verified)


def _matches(call: DenoiserCall, rows: range, batched: Set[ArgPath], whole: object) -> bool:
    args, kwargs = call.batchable.select(rows, batched)
    trial = replace(call, args=args, kwargs=kwargs, is_last=True, may_fail=True)
    if isinstance(output := pause(trial), Exception):
        return False
    try:
        expected = trial.batchable.split_output(whole, call.batchable.rows // len(rows))[rows.start // len(rows)]
        is_shaped = [each.shape for each in tensors_in(output)] == [each.shape for each in tensors_in(expected)]
    except ValueError:
        return False
    return is_shaped and all(e <= 1 for e in scaled_errors(output, expected, quantizes_activations(call.denoiser)))
