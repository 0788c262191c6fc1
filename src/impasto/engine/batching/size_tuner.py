"""How large a batch pays, from the times that batches took. No tensor is known here."""

import statistics
from collections import deque

_SAMPLES = 3  # before a size is judged
_LEAST_GAIN = 1.03  # for each doubling
_SECOND_LOOK = 64  # batches, after which the next size is measured again
_MEMORY_SECOND_LOOK = 1024


class BatchSizeTuner:
    """For calls of one size. The limit doubles for as long as that lowers the time of a call."""

    def __init__(self, most: int, longest: float) -> None:
        """No batch should take more than `longest` seconds, as it holds up cancels and short jobs."""
        self._longest = longest
        self._most = self._fits = most
        self._times: dict[int, deque[float]] = {}  # of a call, by the size of its batch
        self._batches = 0
        self._best = self._limit = 1

    @property
    def limit(self) -> int:
        return self._limit

    @property
    def measured_any(self) -> bool:
        return bool(self._times)

    def measured(self, calls: int, seconds: float) -> None:
        size = min(self._most, 1 << (calls - 1).bit_length())
        if calls * 4 >= size * 3:
            self._times.setdefault(size, deque(maxlen=5)).append(seconds / calls)
        self._batches += 1
        if self._batches % _SECOND_LOOK == 0 and (larger := self._larger()) > self._best:
            self._times.pop(larger, None)  # the machine may have been busy then
        if self._batches % _MEMORY_SECOND_LOOK == 0:
            self._fits = self._most
        self._choose()

    def overflowed(self, calls: int) -> None:
        """A batch of this many failed, most likely for want of memory."""
        self._fits, self._batches = min(self._fits, 1 << max(0, (calls - 1).bit_length() - 1)), 0
        self._choose()

    def _choose(self) -> None:
        times = {size: statistics.median_low(found) for size, found in self._times.items() if size <= self._fits}
        self._best = self._limit = min(
            times, key=lambda size: times[size] * _LEAST_GAIN ** size.bit_length(), default=1
        )
        larger = self._larger()
        if times and len(self._times.get(larger, ())) < _SAMPLES and times[self._best] * larger <= self._longest:
            self._limit = larger

    def _larger(self) -> int:
        return min(self._fits, self._best * 2)
