"""Verifies by trial that a denoiser gives the same outputs in a batch as in single calls.

A model may mix its rows, or read an argument from the first row alone. So no argument may differ within a batch
until a trial in which it differed has matched the single calls.
"""

from collections.abc import Hashable, Iterator, Sequence

import torch

from impasto.engine.batching.batchable_args import TEXT_LENGTH, ArgPath, BatchableArgs
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import one_line
from impasto.models.devices import out_of_memory
from impasto.utils.tensors import quantizes_activations, scaled_errors, tensors_in


class _InconclusiveError(Exception):
    """A call failed even unbatched, which says nothing about batches."""


class BatchVerifier:
    """Learns which arguments may differ within a batch, for denoiser calls of one signature."""

    def __init__(self) -> None:
        self.failure: str | None = None  # why no batch works at all
        self.batched_args: frozenset[ArgPath] | None = None  # those that were seen to have a row for each sample
        self._must_match: set[ArgPath] = set()
        self._may_differ: set[ArgPath] = set()

    @property
    def obstacle(self) -> str | None:
        names = ", ".join(sorted({path[0] for path in self._must_match}))
        return self.failure or (f"a batch is right only if its calls agree in {names}" if names else None)

    def allows(self, first: DenoiserCall, second: DenoiserCall) -> bool:
        """Return whether two calls with one batch key may share a batch. If that is not known yet, run a trial."""
        if self.failure:
            return False
        differences = first.batchable.differences(second.batchable, self._may_differ)
        if differences & self._must_match:
            return False
        if self.batched_args is not None and not differences:
            return True
        shorter, longer = sorted((first.batchable, second.batchable), key=lambda args: args.text_length)
        try:
            self._learn(_Trial(first), shorter, longer, differences)
        except _InconclusiveError:
            return False
        return self.allows(first, second)

    def _learn(self, trial: "_Trial", other: BatchableArgs, args: BatchableArgs, differences: set[ArgPath]) -> None:
        """Find out whether `differences` may differ in a batch, and which of them are to blame if not."""
        if self.batched_args is None:
            candidates = batched_arg_candidates(args)
            self.batched_args = next((each for each in candidates if trial.passes(args, args, each)), None)
        if self.batched_args is None:
            self.failure = trial.failures[0]
            return
        # An argument that differs but looked shared may have rows after all, such as text repeated for each frame.
        for path in [path for path in differences - self.batched_args if path not in (TEXT_LENGTH, args.text_mask)]:
            if not trial.passes(args, args, self.batched_args | {path}):
                self._must_match.add(path)
                return
            self.batched_args |= {path}
        if not differences or trial.passes(other, args, self.batched_args):
            self._may_differ |= differences
            return
        paths = differences - {TEXT_LENGTH}
        failing = {path for path in paths if not trial.passes(args.with_value(path, other), args, self.batched_args)}
        self._must_match |= failing or (differences & {TEXT_LENGTH}) or differences


def batched_arg_candidates(args: BatchableArgs) -> Iterator[frozenset[ArgPath]]:
    """Yield guesses at the set of arguments that have a row for each sample, the likeliest first.

    The first follows from the shapes. Each later one drops an argument that a batch may take only once, or adds one
    that may have several rows for each sample.
    """
    likely = frozenset(args.batched)
    yield likely
    for path, value in args.values.items():
        if isinstance(value, torch.Tensor) and value.ndim and (path not in likely or args.rows == 1):
            yield likely ^ {path}


class _Trial:
    """Real denoiser calls whose outputs are only compared."""

    def __init__(self, call: DenoiserCall) -> None:
        self.failures: list[str] = []
        self._call = call
        self._single_outputs: dict[BatchableArgs, object] = {}
        self._batch_outputs: dict[Hashable, list[object]] = {}

    def passes(self, first: BatchableArgs, second: BatchableArgs, batched: frozenset[ArgPath]) -> bool:
        singles = [self._run_single(args) for args in (first, second)]
        try:
            mixed, doubled = self._run_batch([first, second], batched), self._run_batch([second, second], batched)
            found = list(scaled_errors(mixed, singles, quantizes_activations(self._call.denoiser)))
            # In half precision, rounding can hide a wrong row. Batches of one size round alike, so this test is strict.
            found += [error * 10 for error in scaled_errors(mixed[1], doubled[1])]
        except Exception as error:
            if out_of_memory(error):
                raise
            self.failures.append(f"a batch fails ({one_line(error, 120)})")
            return False
        if not (passed := all(error <= 1 for error in found)):
            self.failures.append("a batch gives other outputs than single calls")
        return passed

    def _run_single(self, args: BatchableArgs) -> object:
        if args not in self._single_outputs:
            try:
                self._single_outputs[args] = self._call.forward_eager(*args.join([args], args.batched))
            except Exception as error:
                raise _InconclusiveError from error
            if not all(tensor.isfinite().all() for tensor in tensors_in(self._single_outputs[args])):
                raise _InconclusiveError
        return self._single_outputs[args]

    def _run_batch(self, pair: Sequence[BatchableArgs], batched: frozenset[ArgPath]) -> list[object]:
        if (key := (*pair, batched)) not in self._batch_outputs:
            self._batch_outputs[key] = pair[0].split_output(self._call.forward_eager(*pair[0].join(pair, batched)), 2)
        return self._batch_outputs[key]
