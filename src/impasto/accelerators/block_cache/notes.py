"""What a checkpoint keeps of the block cache.

Its residuals are many times the size of a denoiser's output, so they are not stored. A resumed run gets the cache's
counters from the notes, and repeats the few calls from which the residuals came.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple


class HistoryCounts(NamedTuple):
    """All of a branch's history in one stack of blocks, except its tensors."""

    cached_steps: int
    cached_in_a_row: int
    last_cached_step: int | None
    total_change: float
    last_measured_step: int | None
    first_step: int | None  # of its residuals, if it has any


class CacheNote(NamedTuple):
    """What one denoiser call did to the block cache."""

    step: int
    end: int | None  # the step at which this transformer's work ends, if that is known
    depth: int  # how many computed calls a residual depends on
    computed_all: bool
    computed_none: bool  # of the blocks that can be skipped
    counts: list[HistoryCounts]  # of each stack, after the call


def calls_to_repeat(calls: Sequence[tuple[int, CacheNote] | None], required: Set[int]) -> set[int]:
    """Return the `required` positions, and those of the calls that rebuild the residuals for them and for later calls.

    Each call comes with the number of its history.
    """
    noted = [(position, *call) for position, call in enumerate(calls) if call]
    repeated = set(required)
    lacking: dict[int, int] = {}  # by history: how many more calls that computed every block it needs in a row
    for position, history, note in reversed(noted):
        if history not in lacking:
            has_ended = note.end is not None and max(note.step + 1, noted[-1][2].step) >= note.end
            lacking[history] = 0 if has_ended else note.depth
        if position in required or (lacking[history] and not note.computed_none):
            repeated.add(position)
            # A call that skipped some blocks used earlier residuals, which must then be whole.
            lacking[history] = max(0, lacking[history] - 1) if note.computed_all else note.depth
    return repeated
