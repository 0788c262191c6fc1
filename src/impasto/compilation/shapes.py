"""The base of the autotuned denoiser and decoder: a choice of variant for each shape, kept in the cache."""

import functools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable

from impasto.compilation.autotune import AutotuneResult
from impasto.compilation.cache import CacheEntry
from impasto.compilation.forwards import Compiler, Graphs

_log = logging.getLogger(__name__)
_MAX_SHAPES = 16
_RUNS_BEFORE_TUNING = 3  # after the warm-up, a shape must recur to be worth its own kernels
_MAX_COUNTED_SHAPES = 1024
_MAX_SLOWDOWN = 3  # of a shape's tuned time over a later call's; beyond it, the machine was busy during the tuning


class ShapeTuner(ABC):
    """Holds the results of autotuning one module, by the shape of its call."""

    def __init__(self, name: str, compiler: Compiler) -> None:
        self.name = name
        self.results: dict[Hashable, AutotuneResult] = {}
        self.is_tuning = True  # while set, the warm-up autotunes each new shape
        self._compiler = compiler
        self._runs: dict[Hashable, set[Hashable]] = {}  # those that had each shape which has no result
        self._requested: set[Hashable] = set()  # recurring shapes whose kernels have been asked for
        self._stored: set[Hashable] = set()  # the shapes whose results are in the cache

    @property
    @abstractmethod
    def graphs_in_use(self) -> Iterable[Graphs]: ...

    def recall(self, shape: Hashable) -> bool:
        """Adopt the result that an earlier start stored for a shape. Return whether the shape now has one."""
        if shape not in self.results and (result := AutotuneResult.load(self._entry(shape))):
            self.results[shape] = result
            self._adopt(shape, result)
            self._stored.add(shape)
        return shape in self.results

    @abstractmethod
    def _adopt(self, shape: Hashable, result: AutotuneResult) -> None:
        """Start using the variant that `result` chose."""

    def _record(self, shape: Hashable, result: AutotuneResult, is_lasting: bool) -> None:
        self.results[shape] = result
        self._adopt(shape, result)
        if is_lasting:
            result.save(self._entry(shape))
            self._stored.add(shape)
        if not self._compiler.is_warming_up:  # the warm-up reports its own
            _log.info("%s", result)
            result.warn()

    def _watch(self, shape: Hashable, call: Callable[[], object]) -> object:
        """Make a call, and remove its shape's result from the cache if the call's time shows that to be unreliable."""
        if shape not in self._stored or self._compiler.device.type != "cpu":  # timing would synchronize a GPU
            return call()
        result, started = self.results[shape], time.perf_counter()
        output = call()
        if (time.perf_counter() - started) * _MAX_SLOWDOWN < result.seconds.get(result.chosen, 0):
            _log.warning("the %s was autotuned on a busy machine; the next start will tune it again", result.label)
            self._stored.remove(shape)
            self._entry(shape).remove()
        return output

    def _needs_tuning(self, shape: Hashable, run: Hashable) -> bool:
        """Note that a run has this shape. Return whether it has no result yet, and is the warm-up's or has recurred."""
        if shape in self.results or len(self.results) >= _MAX_SHAPES:
            return False
        if shape not in self._runs and self.recall(shape):
            return False
        if len(self._runs) > _MAX_COUNTED_SHAPES:
            self._runs.clear()
        if len(runs := self._runs.setdefault(shape, set())) < _RUNS_BEFORE_TUNING:
            runs.add(run)
        return self.is_tuning if self._compiler.is_warming_up else len(runs) == _RUNS_BEFORE_TUNING

    def _tune_recurring(
        self, shape: Hashable, usual: Callable[[], object], static: Callable[[], object], tune: Callable[[], object]
    ) -> object:
        """Answer a call in one of three ways, so that the shape's `static` variant is timed once it is compiled."""
        if shape not in self._requested:
            output = static()  # it runs stock for now, and starts the compilation, unless it is interrupted
            self._requested.add(shape)
            return output
        return usual() if self._compiler.pending else tune()

    def _candidate(self, run: Callable[..., object], *args: object) -> Callable[[], object]:
        return self._compiler.required()(functools.partial(run, *args))

    def _entry(self, shape: Hashable) -> CacheEntry:
        return CacheEntry("choices", (self._compiler.key, self.name, shape), self._compiler.device)
