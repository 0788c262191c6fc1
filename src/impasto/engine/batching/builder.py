"""Choosing which waiting calls run as one, and running them."""

import functools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from impasto.accelerators.block_cache.batching import Layout, UnevenRowsError
from impasto.accelerators.block_cache.cache import caching
from impasto.engine.batching.size_tuner import BatchSizeTuner
from impasto.engine.batching.verifier import BatchVerifier
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import one_line
from impasto.models.devices import out_of_memory
from impasto.utils.tensors import synchronize

_log = logging.getLogger(__name__)
_MAX_OBSTACLES = 16


@dataclass(frozen=True)
class Answer:
    output: Any = None
    error: Exception | None = None


class BatchBuilder:
    """For the device's thread only."""

    def __init__(self, most: int, longest: float, device: torch.device) -> None:
        self.sizes: Counter[int] = Counter()  # how many calls of the denoiser there were of each
        self.pauses = 0  # turns that ended with no such call
        self.obstacles: tuple[str, ...] = ()  # why jobs that look alike have had to take turns
        self.rehearsing = 0  # while set, batches are of this size whether that pays or not
        self._most = most
        self._device = device
        self._trusts = functools.lru_cache(maxsize=256)(lambda form: BatchVerifier())
        self._gains = functools.lru_cache(maxsize=256)(lambda size: BatchSizeTuner(most, longest))

    def limit(self, call: DenoiserCall) -> int:
        if self._most == 1 or not call.rows.count or self._trust(call).refusal:
            return 1
        return self.rehearsing or self._gain(call).limit

    def weighs_guesses(self, call: DenoiserCall) -> bool:
        """Whether a call should be timed for its guesses' sake. Once they are seen not to pay, a GPU is spared that."""
        gain = self._gain(call) if call.guesses else None
        return gain is not None and (self._device.type == "cpu" or gain.limit > 1 or not gain.measured_any)

    def gather(self, first: DenoiserCall, others: Iterable[DenoiserCall]) -> list[DenoiserCall]:
        """`first`, and as many of the others as can and should run with it."""
        batch = [first]
        if (limit := self.limit(first)) == 1 or not _may_join(first):
            return batch
        try:
            for call in others:
                if len(batch) == limit:
                    break
                if self._fits(first, call):
                    batch.append(call)
        except Exception as error:
            if not out_of_memory(error):
                raise
            self._gain(first).overflowed(2)
            return [first]
        return batch

    def run(self, batch: Sequence[DenoiserCall], contended: bool) -> list[Answer]:
        """An error belongs to one call alone. While others wait, the device is timed, which means waiting for it."""
        started = time.perf_counter()
        try:
            outputs = self._invoke(batch, contended)
        except Exception as error:
            if len(batch) == 1:
                return [Answer(error=error)]
            self._blame(batch, error)
        else:
            if batch[0].is_pause:
                self.pauses += 1
            else:
                self.sizes[len(batch)] += 1
            if contended:
                self._account(batch, time.perf_counter() - started)
            return [Answer(output) for output in outputs]
        # Outside the handler, whose traceback holds the failed call's memory.
        half = len(batch) // 2
        answers = self.run(batch[:half], contended) + self.run(batch[half:], contended)
        if all(map(_may_join, batch)) and not any(answer.error for answer in answers):
            self._gain(batch[0]).overflowed(len(batch))  # no job is at fault, so the size is
        return answers

    def _fits(self, first: DenoiserCall, call: DenoiserCall) -> bool:
        if call.key != first.key:
            if call.rows.size == first.rows.size and (objects := first.rows.objects):
                self._note(f"each passes the denoiser an object of its own ({', '.join(objects)})")
            return False
        if not (_may_join(call) and call.same_state(first)):
            return False
        trust = self._trust(first)
        if not (allowed := trust.allows(first, call)) and trust.obstacle:
            self._note(trust.obstacle)
        return allowed

    def _note(self, obstacle: str) -> None:
        if obstacle not in self.obstacles and len(self.obstacles) < _MAX_OBSTACLES:
            self.obstacles = (*self.obstacles, obstacle)
            _log.info("jobs take turns instead of sharing a batch: %s", obstacle)

    def _invoke(self, batch: Sequence[DenoiserCall], wait: bool) -> list[Any]:
        first, layout = batch[0], None
        arguments = first.args, first.kwargs
        if len(batch) > 1:
            arguments = first.rows.joined([call.rows for call in batch], self._trust(first).stacked or set())
            longest = max(call.rows.text_length for call in batch)
            layout = Layout(first.rows.count, [longest - call.rows.text_length for call in batch])
        first.ambient.use_loras()
        with caching(first.denoiser, [call.blocks for call in batch], layout):
            output = first.invoke(*arguments, skips_blocks=any(call.blocks for call in batch))
            if wait:
                synchronize(self._device)
            return first.rows.parted(output, len(batch)) if layout else [output]

    def _account(self, batch: Sequence[DenoiserCall], seconds: float) -> None:
        for call in batch:
            call.seconds = seconds / len(batch)
        whole = not any(call.blocks and call.blocks.skipped for call in batch)
        if whole and self._most > 1 and not self.rehearsing:
            self._gain(batch[0]).measured(len(batch), seconds)

    def _blame(self, batch: Sequence[DenoiserCall], error: Exception) -> None:
        _log.info("a batch of %d runs again in halves: %s", len(batch), one_line(error))
        if isinstance(error, UnevenRowsError):
            for cache in filter(None, (call.blocks for call in batch)):
                cache.alone = True
            self._note("with the block cache, their blocks' arguments cannot be told apart")

    def _trust(self, call: DenoiserCall) -> BatchVerifier:
        return self._trusts(call.form)

    def _gain(self, call: DenoiserCall) -> BatchSizeTuner:
        return self._gains((id(call.denoiser), call.rows.size))


def _may_join(call: DenoiserCall) -> bool:
    return call.blocks is None or not (call.blocks.alone or call.blocks.learning)
