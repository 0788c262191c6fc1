"""Step masks for the block cache: 1 forces a computation. The named ones are cache-dit's, at every step count."""

from itertools import cycle, zip_longest
from typing import Literal

MaskName = Literal["slow", "medium", "fast", "ultra"]
Bins = tuple[tuple[int, ...], tuple[int, ...]]  # runs of computed steps, and of cached steps between them

_NAMES = ("slow", "medium", "fast", "ultra")
_FULL_LENGTH = 28

# Each table serves runs of at least that many steps, and has the bins of each name in _NAMES.
_TABLES: dict[int, tuple[Bins, ...]] = {
    16: (
        ((8, 3, 3, 2, 1, 1), (1, 2, 2, 2, 3)),
        ((6, 2, 2, 2, 2, 1), (1, 3, 3, 3, 3)),
        ((6, 1, 1, 1, 1, 1), (1, 3, 4, 5, 4)),
        ((4, 1, 1, 1, 1), (2, 5, 6, 7)),
    ),
    10: (
        ((4, 2, 2, 2, 1), (1, 1, 1, 1)),
        ((4, 2, 1, 1, 1), (1, 1, 2, 2)),
        ((3, 1, 1, 1, 1), (1, 2, 2, 3)),
        ((2, 1, 1, 1, 1), (1, 2, 3, 3)),
    ),
    9: (((5, 2, 1), (1,)), ((5, 1, 1), (1, 1)), ((4, 1, 1), (1, 2)), ((3, 1, 1), (2, 2))),
    8: (((5, 1, 1), (1,)), ((4, 1, 1), (1, 1)), ((3, 1, 1), (1, 2)), ((2, 1, 1), (2, 2))),
}


def from_bins(computed: list[int], cached: list[int]) -> list[int]:
    return [bit for ones, zeros in zip_longest(computed, cached, fillvalue=0) for bit in [1] * ones + [0] * zeros]


def named_mask(name: MaskName, steps: int) -> list[int]:
    """Return one of cache-dit's preset masks, fitted to `steps`. The last step is always computed."""
    if steps < min(_TABLES):
        mask = [1, 1, 0, 1] if steps == 4 else [1, 1, 1, 0, 0, 1, 1][:steps]
    else:
        table = next(table for fewest, table in _TABLES.items() if steps >= fewest)
        computed, cached = map(list, table[_NAMES.index(name)])
        _grow(computed, cached, steps)
        _trim(computed, cached, steps)
        mask = from_bins(computed, cached)
    return [*mask[:-1], 1]


def _grow(computed: list[int], cached: list[int], steps: int) -> None:
    """Lengthen the bins in their order, each in proportion to itself, until they cover `steps`."""
    rate = steps / _FULL_LENGTH * 0.5
    gains = [(bins, i, max(1, int(bins[i] * rate))) for i in range(len(cached)) for bins in (computed, cached)]
    turns = cycle([*gains, (computed, -1, 1)])
    while sum(computed) + sum(cached) < steps:
        bins, index, gain = next(turns)
        bins[index] += gain


def _trim(computed: list[int], cached: list[int], steps: int) -> None:
    """Shorten the last cached bin and the last computed bin alternately, until they cover only `steps`."""
    turns = cycle((cached, computed))
    while sum(computed) + sum(cached) > steps:
        if bins := next(turns):
            bins[-1] -= 1
            if not bins[-1]:
                bins.pop()
