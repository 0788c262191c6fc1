"""A job's counts, timings and memory readings."""

import time
from collections import Counter
from itertools import pairwise
from typing import Any

import torch

from impasto.cache.blocks import block_lists
from impasto.models.devices import memory_mb

_COUNTS = ("denoiser_calls_total", "denoiser_calls_computed", "blocks_total", "blocks_computed")


class Meter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started = time.perf_counter()
        self._counts: Counter[str] = Counter()
        self._stages = {"encode": 0.0, "denoise": 0.0, "decode": 0.0}
        self._steps: list[float] = []
        self._skipped: list[list[int]] = []
        self._memory = {"before_forward": memory_mb(device)}
        self._marks: list[Any] = []  # of this run: its start, its first denoiser call, and each step's end

    def begin_run(self) -> None:
        self._marks = [self._now()]
        self._skipped.append([])

    def denoising(self) -> None:
        if len(self._marks) == 1:
            self._marks.append(self._now())

    def stepped(self, index: int) -> None:
        self._marks[index + 2 :] = [self._now()]

    def count(self, denoiser: Any, step: int, computed: bool, skipped_blocks: int = 0) -> None:
        blocks = sum(map(len, block_lists(denoiser).values()))
        self._counts.update(dict(zip(_COUNTS, (1, computed, blocks, blocks * computed - skipped_blocks), strict=True)))
        if (skipped_blocks or not computed) and self._skipped[-1][-1:] != [step]:
            self._skipped[-1].append(step)

    def end_run(self) -> None:
        spans = [self._between(*pair) for pair in pairwise([*self._marks, self._now()])]
        if len(spans) < 3:  # no scheduler stepped, so nothing marks where decoding began
            spans = [*[0.0, *spans][-2:], 0.0]
        else:
            self._steps += spans[1:-1]
        self._stages["encode"] += spans[0]
        self._stages["denoise"] += sum(spans[1:-1])
        self._stages["decode"] += spans[-1]

    def metrics(self) -> dict[str, Any]:
        return {name: int(self._counts[name]) for name in _COUNTS} | {
            "total_duration_ms": (time.perf_counter() - self._started) * 1000,
            "steps_skipped": self._skipped,
            "stages": self._stages,
            "steps": self._steps,
            "memory_snapshots": self._memory | {"after_forward": memory_mb(self._device)},
        }

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        # An event times the queued work without making the host wait for it.
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _between(self, start: Any, end: Any) -> float:
        if self._device.type != "cuda":
            return float(end - start) * 1000
        end.synchronize()
        return float(start.elapsed_time(end))
