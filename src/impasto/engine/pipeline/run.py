"""One call of a pipeline, for one output, paused wherever it needs the denoiser."""

import functools
import itertools
import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from impasto.accelerators.forecast.forecast import Forecast
from impasto.engine.batching.speculative_cfg import SpeculativeCFG
from impasto.engine.executor.run_state import DistributedRunState
from impasto.engine.metrics import RunMetrics, tokens_in
from impasto.engine.pipeline.denoiser_call import DenoiserCall, pausable
from impasto.engine.pipeline.external_proxy import viewing_external
from impasto.engine.pipeline.preview import PreviewDecoder, PreviewLatents
from impasto.engine.pipeline.proxy import Hooks, viewing
from impasto.engine.pipeline.record_replay import Handover, Recording, RecordingHooks, playing
from impasto.engine.pipeline.step_hooks import StepHooks
from impasto.engine.pipeline.torch_state import TorchState
from impasto.engine.shortcuts import block_cache_for
from impasto.errors import GenerationError, ImpastoError, RequestError, one_line
from impasto.external import ExternalModel
from impasto.models.devices import device_limit, out_of_memory
from impasto.models.model import Model
from impasto.models.outputs import Media, NotFiniteError, read_latents, read_output
from impasto.models.partial_load import holds
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.transforms.speed import fast_route
from impasto.models.two_stage import first_stage, in_two_stages
from impasto.request import Request

# What these log during a run goes into the warnings of its result.
_WARNING_LOGGERS = [logging.getLogger(name) for name in ("diffusers", "impasto.models")]
# What diffusers logs whenever a guider is made, a scheduler changes class, or SDXL's VAE is cast.
_ROUTINE = ("Guiders are currently an experimental", "Scheduler, but are not expected", "kept in float32: [].")


class Run:
    def __init__(
        self,
        model: Model,
        call: ResolvedRequest,
        request: Request,
        forecast: Forecast | None,
        meter: RunMetrics,
        glimpse: PreviewLatents | None = None,
        tape: Recording | None = None,
    ) -> None:
        """`request` is one of `call.request.outputs()`. With a `glimpse`, the run only decodes that.

        With a `tape`, it does one process's part, and gives no media unless that is the last.
        """
        assert request.seed is not None
        self._model = model
        self._call = call
        self._request = request
        self._meter = meter
        self._warnings = _Warnings()
        self._generator = torch.Generator(request.generator_device or "cpu").manual_seed(request.seed)
        if "generator" in call.arguments:
            self._generator = call.arguments["generator"].clone_state()
        self._ambient = TorchState(model, request)
        self.seam = StepHooks(forecast, block_cache_for(request, model), self._ambient, meter, self._generator)
        options = model.checkpoint.options
        self._course = DistributedRunState(request, meter) if options.ranks > 1 else None
        self._pairing = SpeculativeCFG() if model.speed and options.batching_max_size > 1 and not self._course else None
        self._glimpse = glimpse
        self._writings: list[Any] = []
        if tape and tape.part == "decode":
            glimpse = PreviewLatents({latent.shape: latent.to(model.device) for latent in tape.latents}, {})
        hooks: Hooks = PreviewDecoder(glimpse, self._ambient, self._generator) if glimpse else self.seam
        self._tape, self._hooks = tape, RecordingHooks(tape, hooks) if tape else hooks

    def work(
        self,
        report: Callable[[int, int | None], None] | None = None,
        show: Callable[[int, PreviewLatents], Generator[Any, Any, None]] | None = None,
    ) -> Generator[Any, Any, Media]:
        """Yields what the pipeline waits for, and is sent each answer. Closing it unwinds the pipeline."""
        pipeline = pausable(self._call_pipeline)
        answer: tuple[Any, ...] = ()
        shown = itertools.count()
        try:
            while True:
                with self._turn():
                    question = pipeline.switch(*answer)
                if pipeline.dead:
                    media: Media = question
                    return media
                if isinstance(question, Handover):
                    self._check_latent()
                    self._meter.end_run()
                    return Media(warnings=self._all_warnings())
                if report:
                    report(self.seam.steps, self.seam.expected)
                paused = time.perf_counter()
                if show and isinstance(question, PreviewLatents):
                    yield from show(next(shown), replace(question, writings=self._writings))
                    self._meter.waited(time.perf_counter() - paused)
                    answer = ()
                    continue
                self._book(question)
                answer = (self._guessed(question),)
                if answer[0] is None:
                    answer = ((yield question),)
                if (own := getattr(question, "seconds", None)) is not None:
                    own += sum(guess.seconds or 0 for guess in question.guesses)
                    self._meter.waited(time.perf_counter() - paused - own)
        except RequestError:
            raise
        except Exception as error:
            raise self._explain(error) from error
        finally:
            if self._course:
                self._course.end()
            if not pipeline.dead:
                with self._turn():
                    pipeline.throw()

    def _book(self, question: Any) -> None:
        if not isinstance(question, DenoiserCall) or question.is_pause:
            return
        if self._course:
            question.course = self._course
            self._course.reach(self.seam.index)
        else:
            self._meter.computed(0, tokens_in(question.denoiser, question.args, question.kwargs))

    def _guessed(self, question: Any) -> Any:
        if not (self._pairing and isinstance(question, DenoiserCall) and self.seam.index >= 0):
            return None
        # Without its fast route, a denoiser has hooks of the pipeline's, which no argument shows.
        if question.blocks is not None or fast_route(question.denoiser) is None:
            return None
        return self._pairing.answer(question, self.seam.index)

    def _all_warnings(self) -> list[str]:
        ranks = self._model.checkpoint.options.ranks
        return self._ambient.warnings + self._warnings.messages + (self._course.warnings(ranks) if self._course else [])

    @contextmanager
    def _turn(self) -> Iterator[None]:
        for logger in _WARNING_LOGGERS:
            logger.addHandler(self._warnings)
        try:
            with self._ambient.modes(), self._ambient.randomness():
                yield
        finally:
            for logger in _WARNING_LOGGERS:
                logger.removeHandler(self._warnings)

    def _call_pipeline(self) -> Media:
        call, model = self._call, self._model
        self._meter.begin_run()
        playing.set(self._tape)
        pipeline = model.pipeline_as(call.signature.pipeline_class)
        with (
            viewing_external(pipeline, self._hooks, self._ambient)
            if isinstance(pipeline, ExternalModel)
            else viewing(pipeline, model, call.scheduler, self._hooks, self._read)
        ) as view:
            media = self._call_view(view)
        media.warnings += self._all_warnings()
        self._meter.end_run()
        return media

    def _call_view(self, view: Any) -> Media:
        call, upsampler, arguments = self._call, self._model.upsampler, self._arguments()
        if call.pipeline_config:
            view.register_to_config(**call.pipeline_config)
        if self._request.guidance_scale is not None and not call.signature.parameter("guidance_scale"):
            view.guider = view.guider.new(guidance_scale=self._request.guidance_scale)
        # A preview needs one step, but a mask's outside is clean only at the last.
        if self._glimpse and isinstance(self._hooks, PreviewDecoder) and self._request.mask_path is None:
            self._hooks.on_step = functools.partial(setattr, view, "_interrupt", True)
        if upsampler is None:
            output = view(**arguments)
        elif self._glimpse:
            output = view(**first_stage(arguments, call.signature.defaults))
        else:
            output = in_two_stages(
                view, upsampler, arguments, call.signature.defaults, self._ambient.begin_second_stage
            )
        self._check_latent()
        return read_latents(output) if arguments.get("output_type") == "latent" else read_output(output, view)

    def _check_latent(self) -> None:
        if isinstance(self.seam.latent, torch.Tensor) and not self.seam.latent.isfinite().all():
            raise NotFiniteError  # which the pipeline may have hidden by clipping or rounding

    def _arguments(self) -> dict[str, Any]:
        # Pipelines write into the dicts and lists that they are given.
        arguments = {
            key: value.copy() if type(value) in (dict, list) else value
            for key, value in self._call.arguments.items()
            if not (self._glimpse and key.startswith("callback"))
        }
        if "prompt" in arguments:
            arguments["prompt"] = self._request.prompt
        if "generator" in self._call.signature.defaults:
            arguments["generator"] = self._generator
        return arguments

    def _read(self, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        reader, place = self._model.text_encoders[name], len(self._writings)
        if method != "generate":
            encode = functools.partial(self._model.embeddings.encode, reader, self._ambient.state, args, kwargs)
            tape = self._tape  # outside the cache, so that a hit is recorded too
            return tape.call(name, holds(tape.part, name, type(reader)), encode) if tape else encode()
        earlier = self._glimpse.writings[place:] if self._glimpse else ()
        self._writings.append(earlier[0] if earlier else reader.generate(*args, **kwargs))
        return self._writings[-1]

    def _explain(self, error: Exception) -> ImpastoError:
        name, text = self._call.signature.name, one_line(error)
        if isinstance(error, NotFiniteError):
            wider = "--dit-precision and --vae-precision fp32"
            if {self._model.precision, self._model.vae_precision} == {"fp32"}:
                wider = "less guidance, or check the weights, as the precision is fp32 already"
            return GenerationError(f"the output is not finite (NaN or infinity); try {wider}")
        if isinstance(error, ImpastoError):
            return GenerationError(str(error))
        if out_of_memory(error):
            error.__traceback__ = None  # a hooked module's frame holds its tensors in a closure, even when cleared
            return GenerationError(f"{self._model.device} ran out of memory; lower the size, frames or precision")
        if limit := device_limit(error):
            return GenerationError(f"{name} cannot run, as {limit}")
        if refusal := self._call.scheduler.refusal(error, name):
            return refusal
        if isinstance(error, ValueError) and self.seam.index < 0:
            return RequestError(f"{name} refuses the request: {text.rstrip('.')}{_nearest_size(text, self._request)}")
        suspects = [field for field in ("height", "width", "num_frames", "image_path") if getattr(self._request, field)]
        cure = f"check that this model supports the {', '.join(suspects) or 'arguments'} given"
        cure += _nearest_size(" ".join(self._warnings.messages), self._request)  # it may have rounded a side to nothing
        return GenerationError(f"{name} failed ({type(error).__name__}: {text}); {cure}")


def _nearest_size(complaint: str, request: Request) -> str:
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


class _Warnings(logging.Handler):
    """Collects what the pipeline logs, such as a truncated prompt or an argument that it ignores."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread and not any(text in record.getMessage() for text in _ROUTINE):
            self.messages.append(one_line(record.getMessage()))
