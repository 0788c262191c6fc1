"""A run's counts and timings."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from impasto.accelerators.block_cache.cache import block_lists
from impasto.utils.tensors import tensors_in

_COUNTS = ("denoiser_calls_total", "denoiser_calls_computed", "blocks_total", "blocks_computed")
_SHARES = ("denoiser_calls", "tokens")
_STAGES = ("encode", "denoise", "decode")


class RunMetrics:
    """Its times are the run's own share of the device: what others took while it waited is left out."""

    def __init__(self, device: torch.device) -> None:
        self.counts: Counter[str] = Counter()
        self.stages = dict.fromkeys(_STAGES, 0.0)
        self.steps: list[float] = []
        self.skipped: list[int] = []
        self.ranks: dict[int, Counter[str]] = {}  # what each computed
        self._device = device
        self._blocks: dict[int, int] = {}
        self._away = 0.0
        self._marks: list[Any] = []  # the start, the first denoiser call, and each step's end

    def begin_run(self) -> None:
        self._marks = [self._now()]

    def denoising(self) -> None:
        if len(self._marks) == 1:
            self._marks.append(self._now())

    def stepped(self, index: int) -> None:
        self._marks[index + 2 :] = [self._now()]

    def waited(self, seconds: float) -> None:
        self._away += seconds * 1000

    def count(self, denoiser: Any, step: int, computed: bool, skipped_blocks: int = 0) -> None:
        if (blocks := self._blocks.get(id(denoiser))) is None:
            blocks = self._blocks[id(denoiser)] = sum(map(len, block_lists(denoiser).values()))
        for name, amount in zip(_COUNTS, (1, computed, blocks, blocks * computed - skipped_blocks), strict=True):
            self.counts[name] += amount
        if (skipped_blocks or not computed) and self.skipped[-1:] != [step]:
            self.skipped.append(step)

    def computed(self, rank: int, tokens: int) -> None:
        self.ranks.setdefault(rank, Counter()).update(denoiser_calls=1, tokens=tokens)

    def end_run(self) -> None:
        spans = [self._between(*pair) for pair in pairwise([*self._marks, self._now()])]
        if len(spans) < 3:  # no scheduler stepped, so nothing marks where decoding began
            spans = [*[0.0, *spans][-2:], 0.0]
        else:
            self.steps = spans[1:-1]
        self.stages = dict(zip(_STAGES, (spans[0], sum(spans[1:-1]), spans[-1]), strict=True))

    def _now(self) -> tuple[Any, float]:
        if self._device.type != "cuda":
            return time.perf_counter(), self._away
        # An event times the queued work without making the host wait for it.
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True)), self._away

    def _between(self, first: tuple[Any, float], last: tuple[Any, float]) -> float:
        (start, away_before), (end, away) = first, last
        if self._device.type == "cuda":
            end.synchronize()
        elapsed = start.elapsed_time(end) if self._device.type == "cuda" else (end - start) * 1000
        return max(0.0, float(elapsed) - (away - away_before))


def tokens_in(denoiser: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Of the latent, over all rows: its patches, or in a model that has none its pixels."""
    latent = next((v for v in (kwargs.get("hidden_states"), *args, *kwargs.values()) if _is_latent(v)), None)
    config = getattr(denoiser, "config", None)
    channels, patch = getattr(config, "in_channels", None), getattr(config, "patch_size", None) or 1
    volume = math.prod(patch) if isinstance(patch, list | tuple) else patch**2
    volume *= getattr(config, "patch_size_t", None) or 1
    tokens = 0
    for tensor in tensors_in(latent):
        packed = tensor.ndim < 4  # into tokens already
        width = channels if channels and channels in tensor.shape else tensor.shape[-1 if packed else 1]
        tokens += tensor.numel() // width // (1 if packed else volume)
    return tokens


def _is_latent(value: Any) -> bool:
    return any(tensor.ndim > 1 and tensor.numel() for tensor in tensors_in(value))


def totals(meters: Sequence[RunMetrics], ranks: int) -> dict[str, Any]:
    return {name: int(sum(meter.counts[name] for meter in meters)) for name in _COUNTS} | {
        "steps_skipped": [meter.skipped for meter in meters],
        "stages": {stage: sum(meter.stages[stage] for meter in meters) for stage in _STAGES},
        "steps": [duration for meter in meters for duration in meter.steps],
        "ranks": [
            {"rank": rank} | {name: sum(m.ranks[rank][name] for m in meters if rank in m.ranks) for name in _SHARES}
            for rank in range(ranks)
        ],
    }
