"""Made-up batch times for the real BatchSizeTuner, so that no test depends on what a batch gains on this machine."""

import functools

from impasto.engine.batching.builder import BatchBuilder
from impasto.engine.batching.size_tuner import BatchSizeTuner


class _OverheadBoundTuner(BatchSizeTuner):
    """The tuner of a device on which a batch of any size takes a millisecond, after it has measured every size."""

    def __init__(self, max_size):
        super().__init__(max_size, max_seconds=2)
        for _ in range(20):
            self.record_time(self.limit, 0)

    def record_time(self, calls, seconds):
        super().record_time(calls, 1e-3)


def assume_large_batches_pay(monkeypatch):
    tuners = functools.cache(lambda builder, denoiser, shape: _OverheadBoundTuner(builder.max_batch_size))
    monkeypatch.setattr(
        BatchBuilder, "_tuner", lambda builder, call: tuners(builder, id(call.denoiser), call.batchable.latent_shape)
    )
