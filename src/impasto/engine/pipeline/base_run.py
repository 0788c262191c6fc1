"""What every run shares: the pipeline in a greenlet that pauses at each denoiser call, with the run's own state."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from impasto.accelerators.base import Accelerator
from impasto.engine.batching.speculative_cfg import SpeculativeCFG
from impasto.engine.executor.run_state import DistributedRunState
from impasto.engine.job_state import Work
from impasto.engine.metrics import RunMetrics, count_tokens
from impasto.engine.pipeline.denoiser_call import DenoiserCall, pausable
from impasto.engine.pipeline.record_replay import Handover, current_recording
from impasto.engine.pipeline.step_hooks import StepHooks
from impasto.engine.pipeline.torch_state import TorchState
from impasto.models.devices import out_of_memory
from impasto.models.encoding.encoders import EncoderCall, TextEncoding, encoder_named
from impasto.models.model import Model
from impasto.models.partial_load import holds
from impasto.models.transforms.speed import autotuned
from impasto.models.transforms.vae import dtypes_restored_on_failure
from impasto.request import Request


class BaseRun(ABC):
    """One call of the pipeline. A subclass says with which arguments, and what becomes of its output and its errors."""

    def __init__(
        self,
        model: Model,
        request: Request,
        torch_state: TorchState,
        accelerators: Sequence[Accelerator],
        previews: int = 0,
    ) -> None:
        self.metrics = RunMetrics(model.device)
        self._model, self._request, self._torch_state, self._accelerators = model, request, torch_state, accelerators
        self.steps = StepHooks(accelerators, model.modules, torch_state, self.metrics, previews)
        self._vaes = [model.held[name] for name in model.checkpoint.vae_names if name in model.held]
        options = model.checkpoint.options
        self._distributed = DistributedRunState(self.metrics) if options.ranks > 1 else None
        speculates = model.autotuner and options.batching_max_size > 1 and not self._distributed
        self._speculation = SpeculativeCFG() if speculates else None

    @abstractmethod
    def _run_pipeline(self) -> object:
        """Call the pipeline. This runs in the greenlet."""

    def _drive(self, answer: Callable[[Any], Work[object]]) -> Work[Any]:
        """Run `_run_pipeline`, and `answer` each reason for which it pauses. Return its value, or else its Handover.

        Closing this generator unwinds the pipeline.
        """
        pipeline = pausable(self._run_pipeline)
        sent: tuple[object, ...] = ()
        try:
            while True:
                with self._resumed():
                    reason = pipeline.switch(*sent)
                if pipeline.dead or isinstance(reason, Handover):
                    return reason
                sent = ((yield from answer(reason)),)
        finally:
            if self._distributed:
                self._distributed.close()
            if not pipeline.dead:
                with self._resumed():
                    pipeline.throw()

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        """Give the thread the run's state for as long as its pipeline code runs."""
        with self._torch_state.applied(), dtypes_restored_on_failure(self._vaes):
            yield

    def _wait_for_output(self, call: DenoiserCall) -> Work[object]:
        paused, step, output = time.perf_counter(), self.steps.index, None
        if self._distributed and not call.is_pause:
            call.run_state = self._distributed
            self._distributed.begin_call(call, step)
        elif not call.is_pause:
            self.metrics.count_rank_call(0, count_tokens(call.denoiser, call.args, call.kwargs))
        # Autotuning turns off if the pipeline installs hooks. No argument shows those, so speculation stops too.
        if self._speculation and step >= 0 and not call.patches and autotuned(call.denoiser) is not None:
            output = self._speculation.lookup(call, step)
        if output is None:
            try:
                output = yield call
            except Exception as error:
                if not call.may_fail or out_of_memory(error):
                    raise
                return error.with_traceback(None)
        if call.seconds is not None:
            own_seconds = call.seconds + sum(each.seconds or 0 for each in call.speculative)
            self.metrics.exclude(time.perf_counter() - paused - own_seconds)
        return output

    def _call_encoder(self, name: str, method: str, /, *args: object, **kwargs: object) -> object:
        """Call a text encoder through the embedding cache, or a language model's `generate`."""
        encoder: Any = encoder_named(name, self._model.text_encoders)
        if method == "generate":
            return encoder.generate(*args, **kwargs)
        if encoding := self._model.text_encoding:
            extras = self._request.diffusers_kwargs or {}
            return self._encode(encoding, EncoderCall.of(name, encoder, args, kwargs, self._torch_state.key, extras))
        encode = functools.partial(self._model.embeddings.encode, encoder, self._torch_state.key, args, kwargs)
        recording = current_recording.get()  # it wraps the cache, so that a hit is recorded too
        return recording.call(name, holds(recording.part, name, type(encoder)), encode) if recording else encode()

    def _encode(self, encoding: TextEncoding, call: EncoderCall) -> object:
        return encoding.encode(call)

    def _warnings(self) -> list[str]:
        of_ranks = self._distributed.warnings(self._model.checkpoint.options.ranks) if self._distributed else []
        of_accelerators = [text for each in self._accelerators for text in each.warnings(self.steps.finished_steps)]
        return self._torch_state.warnings + of_ranks + of_accelerators
