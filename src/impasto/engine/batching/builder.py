"""The batch builder: it chooses which waiting denoiser calls run as one batch, and joins their arguments."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from impasto.accelerators.base import BatchLayout
from impasto.engine.batching.size_tuner import BatchSizeTuner
from impasto.engine.batching.verifier import BatchVerifier
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.models.devices import out_of_memory
from impasto.utils.tensors import Args, Kwargs

_log = logging.getLogger(__name__)
_MAX_OBSTACLES = 16


class BatchBuilder:
    """Batches calls that a BatchVerifier has shown to be safe together, up to the size that a BatchSizeTuner finds."""

    def __init__(self, max_batch_size: int, max_batch_seconds: float) -> None:
        self.obstacles: tuple[str, ...] = ()  # the reasons why calls that look alike have not shared a batch
        self._forced_size = 0
        self.max_batch_size = max_batch_size
        self._verifiers = functools.lru_cache(maxsize=256)(lambda signature: BatchVerifier())
        self._tuners = functools.lru_cache(maxsize=256)(lambda shape: BatchSizeTuner(max_batch_size, max_batch_seconds))

    def batch_size(self, call: DenoiserCall) -> int:
        """Return the largest batch to build for calls like this one."""
        if self.max_batch_size == 1 or not call.batchable.rows or self._verifier(call).failure:
            return 1
        return self._forced_size or self._tuner(call).limit

    @contextmanager
    def forcing_size(self, size: int) -> Iterator[None]:
        """Build batches of this size whether or not they are faster, so that the warm-up compiles them."""
        self._forced_size = size
        try:
            yield
        finally:
            self._forced_size = 0

    def build(self, first: DenoiserCall, candidates: Iterable[DenoiserCall]) -> list[DenoiserCall]:
        """Return `first`, and as many of the candidates as can and should run with it."""
        batch = [first]
        if (size := self.batch_size(first)) == 1:
            return batch
        try:
            for call in candidates:
                if len(batch) == size:
                    break
                if self._can_join(first, call):
                    batch.append(call)
        except Exception as error:  # from a trial of the verifier, which is a batch of two
            if not out_of_memory(error):
                raise
            self.record_oom(first, 2)
            return [first]
        return batch

    def join(self, batch: Sequence[DenoiserCall]) -> tuple[Args, Kwargs, BatchLayout]:
        """Return the arguments of the one call that computes a whole batch."""
        members = [call.batchable for call in batch]
        args, kwargs = members[0].join(members, self._verifier(batch[0]).batched_args or set())
        longest = max(member.text_length for member in members)
        return args, kwargs, BatchLayout(members[0].rows, [longest - member.text_length for member in members])

    def needs_timing(self, call: DenoiserCall, device: torch.device) -> bool:
        """Return whether to time a call when only one run is active, to learn whether batching its CFG calls pays.

        Timing synchronizes a GPU, so there it stops once batching has proved no faster.
        """
        tuner = self._tuner(call) if call.speculative else None
        return tuner is not None and (device.type == "cpu" or tuner.limit > 1 or not tuner.has_times)

    def record_time(self, batch: Sequence[DenoiserCall], seconds: float, is_full: bool) -> None:
        """Share a batch's time among its calls. Only a full forward pass says anything about batch sizes."""
        for call in batch:
            call.seconds = seconds / len(batch)
        if self.max_batch_size > 1 and not self._forced_size and is_full:
            self._tuner(batch[0]).record_time(len(batch), seconds)

    def record_oom(self, call: DenoiserCall, size: int) -> None:
        self._tuner(call).record_oom(size)

    def note_obstacle(self, obstacle: str) -> None:
        if obstacle not in self.obstacles and len(self.obstacles) < _MAX_OBSTACLES:
            self.obstacles = (*self.obstacles, obstacle)
            _log.info("jobs are not batched: %s", obstacle)

    def _can_join(self, first: DenoiserCall, call: DenoiserCall) -> bool:
        if call.batch_key != first.batch_key:
            if call.batchable.latent_shape == first.batchable.latent_shape and (objects := first.batchable.objects):
                self.note_obstacle(f"each passes the denoiser an object of its own ({', '.join(objects)})")
            return False
        if not call.has_same_state(first):
            return False
        verifier = self._verifier(first)
        if not (is_allowed := verifier.allows(first, call)) and verifier.obstacle:
            self.note_obstacle(verifier.obstacle)
        return is_allowed

    def _verifier(self, call: DenoiserCall) -> BatchVerifier:
        return self._verifiers(call.signature)

    def _tuner(self, call: DenoiserCall) -> BatchSizeTuner:
        return self._tuners((id(call.denoiser), call.batchable.latent_shape))
