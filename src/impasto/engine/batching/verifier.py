"""What a denoiser has been seen to do in a batch.

A model may mix its rows, or read an argument from the first row alone. So no argument may differ within a batch
until a trial in which it differed has matched the single calls.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from impasto.engine.batching.batchable_args import TEXT_LENGTH, ArgPath, BatchableArgs
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import one_line
from impasto.models.devices import out_of_memory
from impasto.utils.tensors import errors, quantizes_activations, tensors_in


class _NoVerdictError(Exception):
    """A call failed by itself, which says nothing about batches."""


class BatchVerifier:
    """For calls of one form."""

    def __init__(self) -> None:
        self.refusal: str | None = None  # why no batch works
        self.stacked: frozenset[ArgPath] | None = None  # the arguments that were seen to take a row for each sample
        self._pinned: set[ArgPath] = set()  # must be equal
        self._free: set[ArgPath] = set()

    @property
    def obstacle(self) -> str | None:
        names = ", ".join(sorted({place[0] for place in self._pinned}))
        return self.refusal or (f"a batch is right only if its calls agree in {names}" if names else None)

    def allows(self, first: DenoiserCall, second: DenoiserCall) -> bool:
        """Whether two calls of one key may share a batch. It runs a trial if that is not known yet."""
        if self.refusal:
            return False
        differences = first.rows.differences(second.rows, self._free)
        if differences & self._pinned:
            return False
        if self.stacked is not None and not differences:
            return True
        shorter, longer = sorted((first.rows, second.rows), key=lambda rows: rows.text_length)
        try:
            self._try(_Trial(first), shorter, longer, differences)
        except _NoVerdictError:
            return False
        return self.allows(first, second)

    def _try(self, trial: "_Trial", other: BatchableArgs, rows: BatchableArgs, differences: set[ArgPath]) -> None:
        if self.stacked is None:
            self.stacked = next((guess for guess in row_guesses(rows) if trial.passes(rows, rows, guess)), None)
        if self.stacked is None:
            self.refusal = trial.faults[0]
            return
        # One that differs and seemed shared may have rows after all, such as text that is repeated for each frame.
        for place in [place for place in differences - self.stacked if place not in (TEXT_LENGTH, rows.mask)]:
            if trial.passes(rows, rows, self.stacked | {place}):
                self.stacked |= {place}
            else:
                self._pinned.add(place)
                return
        if not differences or trial.passes(other, rows, self.stacked):
            self._free |= differences
            return
        suspects = differences - {TEXT_LENGTH}
        guilty = {place for place in suspects if not trial.passes(rows.borrowing(place, other), rows, self.stacked)}
        self._pinned |= guilty or (differences & {TEXT_LENGTH}) or differences


def row_guesses(rows: BatchableArgs) -> Iterator[frozenset[ArgPath]]:
    """What its shapes suggest. Then that, less one that a batch takes once, or plus one with several rows a sample."""
    likely = frozenset(rows.stacked)
    yield likely
    for place, value in rows.values.items():
        if isinstance(value, torch.Tensor) and value.ndim and (place not in likely or rows.count == 1):
            yield likely ^ {place}


class _Trial:
    """Real calls whose outputs are compared and then dropped."""

    def __init__(self, call: DenoiserCall) -> None:
        self.faults: list[str] = []
        self._call = call
        self._outputs: dict[Any, Any] = {}

    def passes(self, first: BatchableArgs, second: BatchableArgs, stacked: frozenset[ArgPath]) -> bool:
        alone = [self._alone(rows) for rows in (first, second)]
        try:
            together, twins = self._together([first, second], stacked), self._together([second, second], stacked)
            found = list(errors(together, alone, quantizes_activations(self._call.denoiser)))
            # In half precision, rounding can hide a wrong row. Batches of one size round alike, so this test is sharp.
            found += [error * 10 for error in errors(together[1], twins[1])]
        except Exception as error:
            if out_of_memory(error):
                raise
            self.faults.append(f"a batch fails ({one_line(error, 120)})")
            return False
        if not (passed := all(error <= 1 for error in found)):
            self.faults.append("a batch gives other outputs than single calls")
        return passed

    def _alone(self, rows: BatchableArgs) -> Any:
        if rows not in self._outputs:
            try:
                self._outputs[rows] = self._call.invoke_plainly(*rows.joined([rows], rows.stacked))
            except Exception as error:
                raise _NoVerdictError from error
            if not all(tensor.isfinite().all() for tensor in tensors_in(self._outputs[rows])):
                raise _NoVerdictError
        return self._outputs[rows]

    def _together(self, pair: Sequence[BatchableArgs], stacked: frozenset[ArgPath]) -> Any:
        key = (*pair, stacked)
        if key not in self._outputs:
            self._outputs[key] = pair[0].parted(self._call.invoke_plainly(*pair[0].joined(pair, stacked)), 2)
        return self._outputs[key]
