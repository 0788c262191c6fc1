"""A run's counts and timings."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from impasto.cache.blocks import block_lists

_COUNTS = ("denoiser_calls_total", "denoiser_calls_computed", "blocks_total", "blocks_computed")
_STAGES = ("encode", "denoise", "decode")


class Meter:
    """Its times are the run's own share of the device: what others took while it waited is left out."""

    def __init__(self, device: torch.device) -> None:
        self.counts: Counter[str] = Counter()
        self.stages = dict.fromkeys(_STAGES, 0.0)
        self.steps: list[float] = []
        self.skipped: list[int] = []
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


def totals(meters: Sequence[Meter]) -> dict[str, Any]:
    return {name: int(sum(meter.counts[name] for meter in meters)) for name in _COUNTS} | {
        "steps_skipped": [meter.skipped for meter in meters],
        "stages": {stage: sum(meter.stages[stage] for meter in meters) for stage in _STAGES},
        "steps": [duration for meter in meters for duration in meter.steps],
    }
