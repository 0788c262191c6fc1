"""A request's run: one call of the unmodified pipeline for one output, which becomes media or a one-line error."""

import copy
import functools
import itertools
import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from impasto.accelerators.base import Accelerator
from impasto.accelerators.registry import file_at_fault
from impasto.engine.job_state import Work
from impasto.engine.pipeline.base_run import BaseRun
from impasto.engine.pipeline.decoding import RunDecoder
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.engine.pipeline.missing_input import missing_input
from impasto.engine.pipeline.preview import PreviewDecoder, PreviewLatents
from impasto.engine.pipeline.proxy import PipelineHooks, ProxyFactory
from impasto.engine.pipeline.record_replay import Handover, Recording, RecordingHooks, current_recording
from impasto.engine.pipeline.torch_state import TorchState
from impasto.engine.pipeline.truncation import DIFFUSERS_LOG, Truncations
from impasto.errors import GenerationError, ImpastoError, RequestError, one_line
from impasto.external import ExternalModel
from impasto.models.devices import DTYPES, device_limit, out_of_memory
from impasto.models.model import Model
from impasto.models.outputs import Media, NotFiniteError, read_latents, read_output
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.run_arguments import run_arguments
from impasto.models.transforms.vae_hooks import decode_hook, encode_hook
from impasto.models.two_stage import first_stage, in_two_stages
from impasto.request import MEDIA_FIELDS, Request
from impasto.utils.tensors import Kwargs

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

# What these log during a run goes into the warnings of its result.
_WARNING_LOGGERS = [logging.getLogger(name) for name in ("diffusers", "impasto.models")]
# diffusers logs these whenever a guider is made, or a scheduler changes class.
_ROUTINE_LOGS = ("Guiders are currently an experimental", "Scheduler, but are not expected")


class Run(BaseRun):
    """The call of the pipeline that makes one output of a request."""

    def __init__(
        self,
        model: Model,
        resolved: ResolvedRequest,
        request: Request,
        accelerators: Sequence[Accelerator] = (),
        *,
        previews: int = 0,
        decode_only: PreviewLatents | None = None,
        one_frame: bool = False,
        recording: Recording | None = None,
    ) -> None:
        """`request` is one of `resolved.request.outputs()`. `previews` is how many times to pause for a preview.

        With `one_frame`, only a video's middle frame is decoded.
        With a `recording`, the run does one process's part of the pipeline, and gives no media unless that is the last.
        """
        assert request.seed is not None
        super().__init__(model, request, TorchState(model, request), accelerators, previews)
        self._resolved = resolved
        self._logs, self._truncations = _LogCollector(), Truncations()
        self._generator = torch.Generator(request.generator_device or "cpu").manual_seed(request.seed)
        if "generator" in resolved.arguments:
            self._generator = resolved.arguments["generator"].clone_state()
        self._preview, self._recording = decode_only, recording
        is_tiny = model.tiny_decoder is not None and bool(decode_only or request.use_tiny_decoder)
        self._decoder = RunDecoder(model, is_tiny, one_frame) if is_tiny or one_frame else None
        self._generations: list[object] = []
        self._encodings: list[object] = []
        self._has_previews = previews > 0
        if recording and recording.part == "decode":
            decode_only = PreviewLatents({latent.shape: latent.to(model.device) for latent in recording.latents}, {})
        hooks: PipelineHooks = PreviewDecoder(decode_only, self._torch_state) if decode_only else self.steps
        self._hooks = RecordingHooks(recording, hooks) if recording else hooks

    def work(
        self,
        on_progress: Callable[[int, int | None], None] | None = None,
        on_preview: Callable[[int, PreviewLatents], Work[None]] | None = None,
    ) -> Generator[Any, object, Media]:
        """Run the pipeline. Yield each reason for which it pauses, usually a DenoiserCall, and receive the answer.

        Closing this generator unwinds the pipeline.
        """
        preview_numbers = itertools.count()

        def answer(reason: Any) -> Work[object]:
            if on_progress:
                on_progress(*self.steps.progress)
            if isinstance(reason, DenoiserCall) and reason.output is not None:  # a checkpoint has answered it
                if self._distributed:  # the other ranks' block caches must count it
                    self._distributed.begin_call(reason, self.steps.index)
                return reason.output
            if isinstance(reason, DenoiserCall):
                return (yield from self._wait_for_output(reason))
            if not (on_preview and isinstance(reason, PreviewLatents)):
                return (yield reason)
            paused = time.perf_counter()
            latents = replace(reason, generations=self._generations, encodings=self._encodings)
            yield from on_preview(next(preview_numbers), latents)
            self.metrics.exclude(time.perf_counter() - paused)
            return None

        try:
            outcome: Media | Handover = yield from self._drive(answer)
            if not isinstance(outcome, Handover):
                return outcome
            self._check_finite()
            self.metrics.end_run()
            return Media(warnings=self._warnings())
        except RequestError:
            raise
        except Exception as error:
            raise self._explain(error) from error

    def _warnings(self) -> list[str]:
        truncated = self._truncations.warnings(self._resolved.arguments | {"prompt": self._request.prompt})
        logged = [text for text in self._logs.messages if not (truncated and DIFFUSERS_LOG in text)]
        return truncated + logged + super()._warnings()

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        for logger in _WARNING_LOGGERS:
            logger.addHandler(self._logs)
        try:
            with super()._resumed():
                yield
        finally:
            for logger in _WARNING_LOGGERS:
                logger.removeHandler(self._logs)

    def _run_pipeline(self) -> Media:
        self.metrics.begin_run()
        current_recording.set(self._recording)
        decode_hook.set(self._decoder)
        if self._preview:
            encode_hook.set(functools.partial(_replay_encoding, iter(self._preview.encodings)))
        elif self._has_previews:
            encode_hook.set(self._record_encoding)
        pipeline = self._model.pipeline_as(self._resolved.signature.pipeline_class)
        self._truncations.expect(pipeline, self._resolved.signature.defaults | self._resolved.arguments)
        factory = ProxyFactory(self._model, self._hooks, self._generator, self._truncations)
        with (
            factory.external_proxy(pipeline, self._torch_state)
            if isinstance(pipeline, ExternalModel)
            else factory.diffusers_proxy(pipeline, self._resolved.scheduler, self._call_encoder)
        ) as proxy:
            media = self._call_proxy(proxy)
        media.warnings += self._warnings()
        self.metrics.end_run()
        return media

    def _call_proxy(self, proxy: "DiffusionPipeline") -> Media:
        resolved, upsampler, arguments = self._resolved, self._model.upsampler, self._arguments()
        defaults = resolved.signature.defaults
        if resolved.pipeline_config:
            proxy.register_to_config(**resolved.pipeline_config)
        if self._request.guidance_scale is not None and not resolved.signature.parameter("guidance_scale"):
            proxy.guider = proxy.guider.new(guidance_scale=self._request.guidance_scale)
        # One step is enough for a preview, except with a mask, whose unmasked area is clean only at the last step.
        if self._preview and isinstance(self._hooks, PreviewDecoder) and self._request.mask_path is None:
            self._hooks.on_step = functools.partial(setattr, proxy, "_interrupt", True)
        if upsampler is None:
            output = proxy(**arguments)
        elif self._preview:
            output = proxy(**first_stage(arguments, defaults))
        else:
            output = in_two_stages(proxy, upsampler, arguments, defaults, self._torch_state.begin_second_stage)
        self._check_finite()
        if arguments.get("output_type") == "latent":
            return read_latents(output)
        if self._request.use_tiny_decoder and self._decoder and not self._decoder.was_called:
            raise GenerationError(f"use_tiny_decoder: {resolved.signature.name} does not decode with its VAE; drop it")
        return read_output(output, proxy)

    def _check_finite(self) -> None:
        """Check the last latent, as the pipeline may hide NaN in its output by clipping or rounding."""
        if isinstance(self.steps.latent, torch.Tensor) and not self.steps.latent.isfinite().all():
            raise NotFiniteError

    def _arguments(self) -> Kwargs:
        model = self._model
        copies = run_arguments(self._resolved, model.device, DTYPES[model.precision], DTYPES[model.vae_precision])
        arguments = {key: value for key, value in copies.items() if not (self._preview and key.startswith("callback"))}
        if "prompt" in arguments:
            arguments["prompt"] = self._request.prompt
        if "generator" in self._resolved.signature.defaults:
            arguments["generator"] = self._generator
        return arguments

    def _call_encoder(self, name: str, method: str, /, *args: object, **kwargs: object) -> object:
        """A preview gets what the run's language models have generated, and does not generate it again."""
        call = functools.partial(super()._call_encoder, name, method, *args, **kwargs)
        if method != "generate":
            return call()
        earlier = self._preview.generations[len(self._generations) :] if self._preview else ()
        self._generations.append(earlier[0] if earlier else call())
        return self._generations[-1]

    def _record_encoding(self, encode: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Call the VAE's `encode`, and keep a copy of its output for previews, as the pipeline may write into it."""
        output = encode(*args, **kwargs)
        if self.steps.index < 0:  # a preview skips steps and callbacks, so its later calls may be other ones
            self._encodings.append(copy.deepcopy(output))
        return output

    def _explain(self, error: Exception) -> ImpastoError:
        """Turn what a pipeline raised into one line with the cause and a remedy."""
        name, text = self._resolved.signature.name, one_line(error)
        if isinstance(error, NotFiniteError):
            remedy = "--dit-precision and --vae-precision fp32"
            if {self._model.precision, self._model.vae_precision} == {"fp32"}:
                remedy = "less guidance, or check the weights, as the precision is fp32 already"
            return GenerationError(f"the output is not finite (NaN or infinity); try {remedy}")
        if isinstance(error, ImpastoError):
            return GenerationError(str(error))
        if out_of_memory(error):
            error.__traceback__ = None  # a hooked module's frame holds its tensors in a closure, even when cleared
            return GenerationError(f"{self._model.device} ran out of memory; lower the size, frames or precision")
        if file := file_at_fault(error):
            return GenerationError(f"the accelerator in {file} raised {type(error).__name__}: {text}; correct it")
        if limit := device_limit(error):
            return GenerationError(f"{name} cannot run, as {limit}")
        if refusal := self._resolved.scheduler.refusal(error, name):
            return refusal
        signature, arguments = self._resolved.signature, self._resolved.arguments
        if self.steps.finished_steps <= 0 and (
            lack := missing_input(error, signature, arguments, self.steps.index == 0)
        ):
            return lack
        if isinstance(error, ValueError) and self.steps.index < 0:
            return RequestError(f"{name} refuses the request: {text.rstrip('.')}{_nearest_size(text, self._request)}")
        given = [field for field in ("height", "width", "num_frames", *MEDIA_FIELDS) if field in self._request.given()]
        given += self._request.diffusers_kwargs or ()
        remedy = f"check that this model supports the {', '.join(given) or 'arguments'} given"
        remedy += _nearest_size(" ".join(self._logs.messages), self._request)  # it may have rounded a side to zero
        return GenerationError(f"{name} failed ({type(error).__name__}: {text}); {remedy}")


def _replay_encoding(
    recorded: Iterator[object], encode: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    output = next(recorded, None)
    return encode(*args, **kwargs) if output is None else copy.deepcopy(output)


def _nearest_size(complaint: str, request: Request) -> str:
    """Suggest the nearest sizes if a pipeline's message says that they must be multiples of some number."""
    rule = re.search(r"(?:divisible by|multiples? of) ([1-9]\d*)", complaint)
    if not rule or "height" not in complaint:
        return ""
    unit = int(rule[1])
    sides = {"height": request.height, "width": request.width}
    nearest = [
        f"{name} {' or '.join(str(n) for n in (side - side % unit, side - side % unit + unit) if n)}"
        for name, side in sides.items()
        if side and side % unit
    ]
    return f"; try {' and '.join(nearest)}" if nearest else ""


class _LogCollector(logging.Handler):
    """Collects what the pipeline logs, such as a truncated prompt or an argument that it ignores."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread and not any(text in record.getMessage() for text in _ROUTINE_LOGS):
            self.messages.append(one_line(record.getMessage()))
