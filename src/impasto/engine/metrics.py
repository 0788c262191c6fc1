"""The counts and timings of a run, which become a result's `metrics`."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from impasto.utils.blocks import block_lists
from impasto.utils.tensors import Args, Kwargs, tensors_in

_COUNTS = ("denoiser_calls_total", "denoiser_calls_computed", "blocks_total", "blocks_computed")
_RESTORED_COUNTS = ("denoiser_calls_restored", "blocks_restored")
_RANK_COUNTS = ("denoiser_calls", "tokens")
_STAGES = ("encode", "denoise", "decode")

_Mark = tuple[Any, float]  # a time or a CUDA event, and the milliseconds that had been excluded by then


class ForwardPass(NamedTuple):
    """The work of one forward pass that was made for a denoiser call."""

    share: float  # of the call's rows
    skipped_blocks: int
    is_restored: bool = False  # an earlier attempt made it, and a checkpoint had its output


class RunMetrics:
    """Measures one run. Its times, in milliseconds, leave out what other runs took while this one waited."""

    def __init__(self, device: torch.device) -> None:
        self.counts = dict.fromkeys(_COUNTS, 0.0)
        self.restored = dict.fromkeys(_RESTORED_COUNTS, 0.0)
        self.stages = dict.fromkeys(_STAGES, 0.0)
        self.steps: list[float] = []
        self.skipped: list[int] = []  # the steps at which a call, some of its rows or a block was skipped
        self.ranks: dict[int, Counter[str]] = {}  # what each rank computed
        self._device = device
        self._block_counts: dict[int, int] = {}  # by denoiser
        self._excluded_ms = 0.0
        self._marks: list[_Mark] = []  # the start, the first denoiser call, and each step's end

    def begin_run(self) -> None:
        self._marks = [self._now()]

    def begin_denoising(self) -> None:
        if len(self._marks) == 1:
            self._marks.append(self._now())

    def end_step(self, index: int) -> None:
        self._marks[index + 2 :] = [self._now()]

    def exclude(self, seconds: float) -> None:
        """Leave out time that the run has just spent waiting."""
        self._excluded_ms += seconds * 1000

    def count_call(self, denoiser: torch.nn.Module, step: int, passes: Sequence[ForwardPass]) -> None:
        if (blocks := self._block_counts.get(id(denoiser))) is None:
            blocks = self._block_counts[id(denoiser)] = sum(map(len, block_lists(denoiser).values()))
        self.counts["denoiser_calls_total"] += 1
        self.counts["blocks_total"] += blocks
        for each in passes:
            counts, how = (self.restored, "restored") if each.is_restored else (self.counts, "computed")
            counts[f"denoiser_calls_{how}"] += 1
            counts[f"blocks_{how}"] += each.share * (blocks - each.skipped_blocks)
        is_partial = not passes or any(each.skipped_blocks or each.share < 1 for each in passes)
        if is_partial and self.skipped[-1:] != [step]:
            self.skipped.append(step)

    def count_rank_call(self, rank: int, tokens: int) -> None:
        self.ranks.setdefault(rank, Counter()).update(denoiser_calls=1, tokens=tokens)

    def end_run(self) -> None:
        spans = [self._between(*pair) for pair in pairwise([*self._marks, self._now()])]
        if len(spans) < 3:  # no scheduler stepped, so nothing marks where decoding began
            spans = [*[0.0, *spans][-2:], 0.0]
        else:
            self.steps = spans[1:-1]
        self.stages = dict(zip(_STAGES, (spans[0], sum(spans[1:-1]), spans[-1]), strict=True))

    def _now(self) -> _Mark:
        if self._device.type != "cuda":
            return time.perf_counter(), self._excluded_ms
        # An event times the queued work without making the host wait for it.
        event = torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return event, self._excluded_ms

    def _between(self, first: _Mark, last: _Mark) -> float:
        (start, excluded_before), (end, excluded) = first, last
        if self._device.type == "cuda":
            end.synchronize()
        elapsed = start.elapsed_time(end) if self._device.type == "cuda" else (end - start) * 1000
        return max(0.0, float(elapsed) - (excluded - excluded_before))


def count_tokens(denoiser: torch.nn.Module, args: Args, kwargs: Kwargs) -> int:
    """Count the latent's tokens over all rows: its patches, or its pixels if the model has no patches."""
    latent = next((v for v in (kwargs.get("hidden_states"), *args, *kwargs.values()) if _is_latent(v)), None)
    config = getattr(denoiser, "config", None)
    channels = getattr(config, "in_channels", None)
    patch = getattr(config, "patch_size", None) or getattr(config, "all_patch_size", [1])[0]
    volume = math.prod(patch) if isinstance(patch, list | tuple) else patch**2
    volume *= getattr(config, "patch_size_t", None) or 1
    tokens = 0
    for tensor in tensors_in(latent):
        packed = tensor.ndim < 4  # it is a sequence of tokens already
        width = channels if channels and channels in tensor.shape else tensor.shape[-1 if packed else 1]
        tokens += tensor.numel() // width // (1 if packed else volume)
    return tokens


def _is_latent(value: object) -> bool:
    return any(tensor.ndim > 1 and tensor.numel() for tensor in tensors_in(value))


def restored_totals(runs: Sequence[RunMetrics]) -> dict[str, int]:
    """Sum what the runs of a resumed job took from its checkpoints."""
    return {name: round(sum(run.restored[name] for run in runs)) for name in _RESTORED_COUNTS}


def totals(runs: Sequence[RunMetrics], ranks: int) -> dict[str, object]:
    """Sum the metrics of a job's runs, under the keys of `Result.metrics`."""
    return {name: round(sum(run.counts[name] for run in runs)) for name in _COUNTS} | {
        "steps_skipped": [run.skipped for run in runs],
        "stages": {stage: sum(run.stages[stage] for run in runs) for stage in _STAGES},
        "steps": [duration for run in runs for duration in run.steps],
        "ranks": [
            {"rank": rank} | {name: sum(r.ranks[rank][name] for r in runs if rank in r.ranks) for name in _RANK_COUNTS}
            for rank in range(ranks)
        ],
    }
