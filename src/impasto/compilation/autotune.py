"""Kernel autotuning: time several implementations of one computation, and choose the fastest that is correct.

Attention kernels are autotuned here. `denoiser.py` and `decoder.py` use `autotune` for whole modules.
"""

import functools
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from impasto.compilation.cache import CacheEntry
from impasto.compilation.timing import Timed, time_call, time_cuda_kernels, time_cuda_loop, timed, untimed
from impasto.errors import one_line
from impasto.utils.tensors import Args, Kwargs, quantizes_activations, scaled_errors, tensors_in

_log = logging.getLogger(__name__)
_MIN_SPEEDUP = 1.01  # below this, the simpler candidate is kept
_ROUNDS = range(2, 16)
_BUDGET_SECONDS = 3  # of timing, for each candidate
_BRIEF_SECONDS = 0.02  # the same while other jobs are waiting
_SINGLE_ROUND_SECONDS = 1  # a slower call is timed only once
_MIN_CORE_SHARE = 2 / 3  # of the time that a CPU's timings took; a thread that computed for less was kept waiting
_CLOCK_TICK = 0.02  # some systems count a thread's CPU time no more finely

DIFFERS = "its output differs by more than rounding"
_THREAD = threading.local()

Candidates = Mapping[str, Callable[[], object]]

_DEFAULT_KERNEL = "torch's choice"
_ATTENTION_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Tolerance(NamedTuple):
    """How far an output may be from stock's: a factor on the error that rounding explains."""

    factor: float = 1
    quantized: bool = False  # activations are, which widens that error

    @classmethod
    def of(cls, module: Any) -> "Tolerance":
        """Quantized activations amplify a last-bit difference by two bits."""
        quantized = quantizes_activations(module)
        has_subclass = any(type(weight) is not torch.nn.Parameter for weight in module.parameters())
        return cls(4 if has_subclass or (quantized and module.dtype.itemsize < 4) else 1, quantized)

    def allows(self, found: object, expected: object) -> bool:
        return all(error <= self.factor for error in scaled_errors(found, expected, self.quantized))


@dataclass
class AutotuneResult:
    """The timings of one computation's candidates, ordered from the stock one to the most complex."""

    label: str
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    excluded: set[str] = field(default_factory=set)  # timed, but ruled out by the load options
    is_cached: bool = False  # measured by an earlier start
    was_busy: bool = False  # measured on a CPU that was busy with other work

    @property
    def chosen(self) -> str:
        best, *others = [name for name in self.seconds if name not in self.excluded] or ["stock"]
        for name in others:
            if self.is_faster(name, best):
                best = name
        return best

    @property
    def errors(self) -> dict[str, str]:
        """The failures of candidates that raised. Those may not last, as when a compiler was missing."""
        return {name: failure for name, failure in self.failures.items() if failure != DIFFERS}

    def is_faster(self, name: str, other: str) -> bool:
        return name in self.seconds and self.seconds[name] * _MIN_SPEEDUP < self.seconds[other]

    def require_gain(self, factor: float) -> None:
        """Exclude the candidates that are not `factor` times as fast as the first."""
        stock, *others = self.seconds
        self.excluded |= {name for name in others if self.seconds[name] * factor > self.seconds[stock]}

    def warn(self) -> None:
        for name, failure in self.failures.items():
            _log.warning("no %s for the %s: %s", name, self.label, failure)

    def __str__(self) -> str:
        times = ", ".join(f"{name} {seconds * 1000:.3g} ms" for name, seconds in self.seconds.items())
        return f"{self.label}: {self.chosen} ({times}{'; cached' if self.is_cached else ''})"

    def report(self) -> dict[str, object]:
        """Return this result's entry in `Engine.stats()["speed"]`, whose keys are public."""
        times = {name: round(seconds * 1000, 3) for name, seconds in self.seconds.items()}
        return {
            "what": self.label,
            "chosen": self.chosen,
            "ms": times,
            "failed": self.failures,
            "cached": self.is_cached,
        }

    def save(self, entry: CacheEntry) -> None:
        entry.write(json.dumps({"label": self.label, "seconds": self.seconds, "failures": self.failures}).encode())

    @classmethod
    def load(cls, entry: CacheEntry) -> "AutotuneResult | None":
        data = entry.read()
        return None if data is None else cls(**json.loads(data), is_cached=True)


def autotune_once(
    label: str,
    candidates: Callable[[], Candidates],
    device: torch.device,
    key: object = (),
    tolerance: float = 1,
    quantized: bool = False,
) -> AutotuneResult:
    """Like `autotune`, but reuse what any process measured on this hardware and software, and list the result in stats.

    `label` and `key` together must identify the computation: its shapes, its dtypes and the candidates on offer.
    `candidates` is called only if some have to run, so it may allocate their inputs. A result from a busy machine
    is not stored.
    """
    entry, results = CacheEntry("choices", (label, key, tolerance, quantized), device), kernel_results()
    if entry.path.name not in results:
        with untimed():
            result = AutotuneResult.load(entry)
            if result is None or _can_run_now(result, candidates):
                result = autotune(label, candidates(), device, tolerance, quantized, is_kernel=True)
                if result.was_busy:
                    _log.warning("the %s was autotuned on a busy machine; the next start will tune it again", label)
                else:
                    result.save(entry)
        results[entry.path.name] = result
        result.warn()
    return results[entry.path.name]


def kernel_results(reset: bool = False) -> dict[str, AutotuneResult]:
    """Return the results of `autotune_once` on this thread. They are one model's, as each engine has its own thread."""
    if reset or not hasattr(_THREAD, "results"):
        _THREAD.results = {}
    results: dict[str, AutotuneResult] = _THREAD.results
    return results


def _can_run_now(result: AutotuneResult, candidates: Callable[[], Candidates]) -> bool:
    for name, call in candidates().items() if result.errors else ():
        if name in result.errors:
            with suppress(Exception):
                call()
                return True
    return False


def autotune(
    label: str,
    candidates: Candidates,
    device: torch.device,
    tolerance: float = 1,
    quantized: bool = False,
    reference: Timed | None = None,
    is_brief: bool = False,
    is_kernel: bool = False,
) -> AutotuneResult:
    """Check each candidate's output against that of the first, the stock one, and time those that agree.

    Only the stock candidate's exceptions propagate. `tolerance` and `quantized` activations widen the allowed error.
    `reference` is the stock candidate's call, if that has been made already. `is_brief` says that jobs are waiting.
    `is_kernel` says that the candidates are small parts of a model's call.
    """
    stock, *others = candidates
    was_busy = _watch_core(device)
    reference = reference or timed(candidates[stock], device)
    result = AutotuneResult(label, {stock: reference.seconds})
    for name in others:
        try:
            output, result.seconds[name] = timed(candidates[name], device)
            if not Tolerance(tolerance, quantized).allows(output, reference.output):
                result.failures[name] = DIFFERS
            del output
        except Exception as error:
            result.failures[name] = one_line(error, 200)
    del reference
    result.seconds = {name: seconds for name, seconds in result.seconds.items() if name not in result.failures}
    if device.type == "cpu" and min(result.seconds.values()) > _SINGLE_ROUND_SECONDS:
        result.was_busy = was_busy()
        return result  # on a GPU, a first call also loads and tunes kernels
    was_busy = _watch_core(device)  # anew, since a first call may have waited for a compiler
    _time_in_rounds(result, candidates, device, is_brief, is_kernel)
    result.was_busy = was_busy()
    return result


def _time_in_rounds(
    result: AutotuneResult, candidates: Candidates, device: torch.device, is_brief: bool, is_kernel: bool
) -> None:
    """Interleave the result's candidates and keep the minimum of each, since other load can only slow a call down."""
    stock, measure, calls_per_round = next(iter(candidates)), time_call, 1
    if device.type == "cuda" and is_kernel:
        measure = time_cuda_kernels
    elif device.type == "cuda" and not is_brief and min(result.seconds.values()) < _SINGLE_ROUND_SECONDS:
        measure, calls_per_round = time_cuda_loop, 2
        result.seconds = dict.fromkeys(result.seconds, math.inf)  # the times of the single calls are biased
    for done in range(_ROUNDS.stop):
        budget = _BRIEF_SECONDS if is_brief else _BUDGET_SECONDS if done in _ROUNDS else _SINGLE_ROUND_SECONDS
        if done and done * calls_per_round * result.seconds[stock] > budget:
            break
        for name, best in result.seconds.items():
            result.seconds[name] = min(best, measure(candidates[name], device))


def _watch_core(device: torch.device) -> Callable[[], bool]:
    """Return a function that says whether this thread has since lacked a core for much of the time."""
    started, computed = time.perf_counter(), time.thread_time()
    return lambda: (
        device.type == "cpu"
        and time.thread_time() - computed + _CLOCK_TICK < (time.perf_counter() - started) * _MIN_CORE_SHARE
    )


def autotune_attention(name: str, call: Callable[[], object], device: torch.device) -> AutotuneResult | None:
    """Autotune torch's SDPA kernels on the largest attention that `call` computes. Return None if it has none."""
    with _LargestAttention() as largest:
        call()
    if not (found := largest.arguments):
        return None

    def attend(kernel: str) -> torch.Tensor:
        with prefer_attention_kernel(kernel):
            return scaled_dot_product_attention(*found[0], **found[1])

    candidates = {kernel: functools.partial(attend, kernel) for kernel in (_DEFAULT_KERNEL, *_ATTENTION_KERNELS)}
    return autotune(f"{name}'s attention on {shape_label(*found)}", candidates, device, is_kernel=True)


def prefer_attention_kernel(kernel: str | None) -> AbstractContextManager[object]:
    """Give an SDPA kernel the highest priority. The others remain as fallbacks for calls that it cannot take."""
    if kernel not in _ATTENTION_KERNELS:
        return nullcontext()
    order = dict.fromkeys([_ATTENTION_KERNELS[kernel], *_ATTENTION_KERNELS.values(), SDPBackend.MATH])
    return _KERNEL_ORDER.set(list(order))


class _KernelOrder:
    """The process's one order of SDPA kernels. If threads overlap in `set`, the last to leave restores it."""

    def __init__(self) -> None:
        self._lock, self._users, self._first, self._latest = threading.Lock(), 0, ExitStack(), ExitStack()

    @contextmanager
    def set(self, kernels: list[SDPBackend]) -> Iterator[None]:
        with self._lock:
            self._latest.close()
            (self._latest if self._users else self._first).enter_context(sdpa_kernel(kernels, set_priority=True))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._latest.close()
                    self._first.close()


_KERNEL_ORDER = _KernelOrder()


class _LargestAttention(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self._size = 0

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func is scaled_dot_product_attention:
            size = sum(tensor.numel() for tensor in tensors_in((args, kwargs)))
            if size > self._size:
                self.arguments, self._size = (args, kwargs or {}), size
        return func(*args, **kwargs or {})


def shape_label(args: Args, kwargs: Kwargs) -> str:
    """Return the shape of a call's first tensor that has several axes, such as "1 x 4096 x 64"."""
    return " x ".join(map(str, next((t.shape for t in tensors_in((args, kwargs)) if t.ndim > 1), ())))
