"""Finds the fastest batch size from the times that batches have taken."""

import statistics
from collections import deque

_MIN_SAMPLES = 3  # before a size is judged
_MIN_GAIN = 1.03  # the speedup that each doubling must bring
_REMEASURE_EVERY = 64  # batches, after which the next larger size is measured again
_REMEASURE_EARLY = (8, 16, 32)  # the first times are taken while a burst of requests is still being admitted
_RETRY_OOM_EVERY = 1024  # batches, after which a size that ran out of memory is tried again


class BatchSizeTuner:
    """Tunes the batch size for calls of one shape. It doubles for as long as that lowers the time of each call."""

    def __init__(self, max_size: int, max_seconds: float) -> None:
        """No batch should take more than `max_seconds`, as it holds up cancels and short jobs."""
        self._max_seconds = max_seconds
        self._max_size = self._max_that_fits = max_size
        self._times: dict[int, deque[float]] = {}  # of one call, by the size of its batch
        self._batches = 0
        self._best = 1
        self.limit = 1  # for the next batch: the best size so far, or the next larger one while that is being measured

    @property
    def has_times(self) -> bool:
        return bool(self._times)

    def record_time(self, calls: int, seconds: float) -> None:
        size = min(self._max_size, 1 << (calls - 1).bit_length())
        if calls * 4 >= size * 3:  # a batch counts for the next power of two if it is at least 3/4 of that
            self._times.setdefault(size, deque(maxlen=5)).append(seconds / calls)
        self._batches += 1
        is_due = self._batches in _REMEASURE_EARLY or self._batches % _REMEASURE_EVERY == 0
        if is_due and (larger := self._next_size()) > self._best:
            self._times.pop(larger, None)  # the machine may have been busy then
        if self._batches % _RETRY_OOM_EVERY == 0:
            self._max_that_fits = self._max_size
        self._update_limit()

    def record_oom(self, calls: int) -> None:
        """Stay below a batch size that failed, most likely because it ran out of memory."""
        self._max_that_fits = min(self._max_that_fits, 1 << max(0, (calls - 1).bit_length() - 1))
        self._batches = 0
        self._update_limit()

    def _update_limit(self) -> None:
        times = {size: statistics.median_low(each) for size, each in self._times.items() if size <= self._max_that_fits}
        self._best = self.limit = min(times, key=lambda size: times[size] * _MIN_GAIN ** size.bit_length(), default=1)
        larger = self._next_size()
        is_unmeasured = len(self._times.get(larger, ())) < _MIN_SAMPLES
        if times and is_unmeasured and times[self._best] * larger <= self._max_seconds:
            self.limit = larger

    def _next_size(self) -> int:
        return min(self._max_that_fits, self._best * 2)
