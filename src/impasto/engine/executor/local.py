"""The executor for a model on one device, which runs denoiser calls in batches."""

import logging
import time
from collections.abc import Callable, Sequence

from impasto.accelerators.base import UnbatchableError
from impasto.engine.batching.builder import BatchBuilder
from impasto.engine.executor.base import CallResult, Executor
from impasto.engine.pipeline.denoiser_call import DenoiserCall, patched_forward
from impasto.errors import one_line
from impasto.models.devices import release_memory
from impasto.models.model import Model
from impasto.utils.tensors import synchronize

_log = logging.getLogger(__name__)


class LocalExecutor(Executor):
    """Runs batches in this process. A batch that fails is run again in halves, so an error reaches only its call."""

    def __init__(self, load_model: Callable[[], Model], batch_builder: BatchBuilder) -> None:
        super().__init__(batch_builder)
        self._load_model = load_model

    def load(self) -> Model:
        self.model = self._load_model()
        del self._load_model  # it may hold modules that the caller passed in, which `close` must free
        self._device = self.model.device
        return self.model

    def reload(self, load_model: Callable[[], Model], batch_builder: BatchBuilder) -> Model:
        """Let go of the model, and of what was learned about its batches, and load another."""
        self.close()
        release_memory(self._device)
        self._load_model, self.batch_builder = load_model, batch_builder
        return self.load()

    def execute(self, batch: Sequence[DenoiserCall], timed: bool) -> list[CallResult]:
        timed = timed or self.batch_builder.needs_timing(batch[0], self._device)
        started, size_may_be_at_fault = time.perf_counter(), True
        try:
            outputs, skipped_blocks = self._forward(batch, timed)
        except Exception as error:
            if len(batch) == 1:
                return [CallResult(error=error)]
            _log.info("a batch of %d runs again in halves: %s", len(batch), one_line(error))
            if isinstance(error, UnbatchableError):
                self.batch_builder.note_obstacle(str(error))
                size_may_be_at_fault = False
        else:
            if batch[0].is_pause:
                self.pauses += 1
            else:
                self.batch_sizes[len(batch)] += 1
            if timed:
                self.batch_builder.record_time(batch, time.perf_counter() - started, is_full=not skipped_blocks)
            return [CallResult(output) for output in outputs]
        # This is outside the handler, whose traceback holds the failed batch's memory.
        half = len(batch) // 2
        results = self.execute(batch[:half], timed) + self.execute(batch[half:], timed)
        if size_may_be_at_fault and not any(result.error for result in results):
            self.batch_builder.record_oom(batch[0], len(batch))
        return results

    def _forward(self, batch: Sequence[DenoiserCall], wait: bool) -> tuple[list[object], int]:
        """Return each call's output, and the number of blocks that accelerators skipped."""
        first = batch[0]
        args, kwargs, layout = self.batch_builder.join(batch) if len(batch) > 1 else (first.args, first.kwargs, None)
        first.torch_state.use_loras()
        with patched_forward(batch, layout):
            output = first.forward(args, kwargs, is_patched=any(call.patches for call in batch))
            if wait:
                synchronize(self._device)
            outputs = first.batchable.split_output(output, len(batch)) if layout else [output]
            return outputs, sum(call.skipped_blocks for call in batch)
