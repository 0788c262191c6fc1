"""The warm-up: the requests that an engine runs before it is ready, to compile and autotune."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable
from typing import Any

from PIL import Image

from impasto.engine.made_up import made_up
from impasto.engine.processor import RequestProcessor
from impasto.errors import GenerationError, ImpastoError, RequestError, warn_caller
from impasto.models.lora.registry import loras_by_stage
from impasto.models.model import Model
from impasto.models.sampling.checks import lacked_input
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.siblings import pipeline_for
from impasto.models.sampling.signature import Signature, signature_of
from impasto.request import ACCELERATOR_FIELDS, FIELDS
from impasto.result import Result

_log = logging.getLogger(__name__)
# If the warm-up request gives one of these alternatives, the field needs no default.
_ALTERNATIVES = {
    "prompt": ("prompt_path", "prompt_embeds"),
    "num_inference_steps": ("sigmas", "timesteps"),
    "speedup": ACCELERATOR_FIELDS,
}
_MAX_STEPS = 100
_SIDE_STEP = 64  # nearly every model takes a multiple of this

WarmupRun = Callable[[ResolvedRequest, int, int | None], Result | None]  # takes a batch size and a number of outputs


class Warmup:
    """The user's warm-up request, with short defaults filled in, and made-up inputs for those that the pipeline needs.

    It is skipped if it lacks an input that cannot be made up, or if the user gave none and the pipeline refuses it.
    """

    def __init__(self, processor: RequestProcessor) -> None:
        """Validate the request, which needs no weights."""
        options = processor.checkpoint.options
        self.needs: list[str] = []  # the request fields and arguments that the pipeline was found to require
        self._processor = processor
        self._values: dict[str, Any] = options.warmup_request or {}
        self._inputs: dict[str, object] = {}  # the made-up ones
        self._is_controlled = bool(options.controlnet_path and not self._values)  # they were loaded to be used
        self._request = self._resolve() if options.warmup_request is not None or options.compiling_option else None

    def run(self, attempt: Callable[[ResolvedRequest], object]) -> ResolvedRequest | None:
        """Call `attempt` until the request has all the inputs that it needs. Return it, or None if it was skipped."""
        while request := self._request:
            try:
                attempt(request)
                return request
            except ImpastoError as error:
                self._request = self._resolve() if self._mend(error, request.signature) else None
        return None

    def _resolve(self) -> ResolvedRequest | None:
        checkpoint = self._processor.checkpoint
        own = signature_of(checkpoint.pipeline_class)
        if re.search("Edit|Img2Img|ImageTo", own.name) and own.parameter("image_path"):
            self._make_up("image_path", own)
        if self._is_controlled:
            controlled = pipeline_for(checkpoint, ["control_image_path"])
            if controlled.parameter("control_image_path"):
                self._make_up("control_image_path", controlled)
        while True:
            signature = pipeline_for(checkpoint, [*self._given(), *self._inputs])
            try:
                return self._processor.admit(self._with_defaults(signature))
            except RequestError as error:
                named = RequestError(str(error), "warmup_request")
                if not self._mend(error, signature, named):
                    return None

    def _given(self) -> set[str]:
        extras = self._values.get("diffusers_kwargs")
        names = {name for name, value in self._values.items() if value is not None}
        return names | {*(extras if type(extras) is dict else ())}

    def _with_defaults(self, signature: Signature) -> dict[str, object]:
        short = {"prompt": "warm-up", "num_inference_steps": self._fewest_steps(signature)}
        defaults = {field: value for field, value in short.items() if signature.parameter(field)} | {"speedup": 1}
        values: dict[str, object] = {
            field: value
            for field, value in defaults.items()
            if self._given().isdisjoint([signature.parameter(field), *_ALTERNATIVES.get(field, ())])
        }
        values |= self._values | {name: value for name, value in self._inputs.items() if name in FIELDS}
        if extras := {name: value for name, value in self._inputs.items() if name not in FIELDS}:
            values["diffusers_kwargs"] = (self._values.get("diffusers_kwargs") or {}) | extras
        return values

    def _fewest_steps(self, signature: Signature) -> int:
        """Return 2, or more where the share of them that a strength runs would come to none."""
        sources = (self._values, self._processor.sampling, self._processor.checkpoint.defaults, signature.defaults)
        strength = next((each["strength"] for each in sources if each.get("strength")), None)
        if not (signature.parameter("strength") and isinstance(strength, float) and 0 < strength < 0.5):
            return 2
        return math.ceil(min(1 / strength, _MAX_STEPS))

    def _make_up(self, name: str, signature: Signature) -> bool:
        parameter = signature.parameter(name) if name in FIELDS else name
        if name in self._inputs or not self._given().isdisjoint([name, parameter]):
            return False
        values = self._processor.sampling | self._values
        if (value := made_up(name, signature, self._processor.checkpoint, values)) is not None:
            self._inputs[name] = value
        return value is not None

    def _mend(self, error: ImpastoError, signature: Signature, raised: ImpastoError | None = None) -> bool:
        """Make up the input that an error asks for, and return True. Else return False to skip, or raise to stop."""
        if name := lacked_input(error):
            self.needs.append(name)
            if self._make_up(name, signature):
                return True
        elif self._values or not self._is_own_fault(error):
            raise raised or error
        if self._is_controlled:  # the plain model can still be warmed up, and be found broken
            _log.warning("The ControlNets are not warmed up, as their request failed (%s)", error)
            self._is_controlled, self._inputs, self.needs = False, {}, []
            return True
        _log.warning("There is no warm-up, as its request failed (%s). --warmup-request sets another", error)
        return False

    def _is_own_fault(self, error: ImpastoError) -> bool:
        """Return whether the default request is to blame, and neither the model nor the defaults for all requests."""
        if isinstance(error, RequestError):
            defaults = self._processor.sampling.keys() - {"diffusers_kwargs", "num_inference_steps"}
            return defaults.isdisjoint(re.findall(r"\w+", str(error)))
        # Running out of memory and NaN have messages of their own.
        is_crash = re.search(r"\w failed \(\w+: ", str(error)) is not None
        return is_crash and (bool(self._inputs) or "NoneType" in str(error))


def warm_up(
    model: Model,
    processor: RequestProcessor,
    warmup: ResolvedRequest,
    max_batch_seconds: float,
    run: WarmupRun,
    on_engine_thread: Callable[[Callable[[], bool]], bool],
) -> None:
    """Run the warm-up request alone and in batches, since those are compiled separately.

    In the speed mode, what an earlier start stored is loaded first.
    """
    if autotuner := model.autotuner:
        is_restored = on_engine_thread(functools.partial(_restore, model, warmup))
        # Short calls are run all the same: a first request would feel the batches' trials and the CUDA graphs' capture.
        if not is_restored or autotuner.has_short_calls:
            first = run(warmup, 1, None)
            if 2 * autotuner.longest_call <= max_batch_seconds:
                run(warmup, 2, None)  # a step's two CFG calls
                autotuner.limit_shapes()
                run(warmup, 3, 3)
            elif first and not model.options.warmup_request:
                autotuner.limit_shapes()
                _run_smaller_batches(processor, warmup, first, max_batch_seconds / (2 * autotuner.longest_call), run)
        if not is_restored:
            autotuner.save(_cache_key(warmup))
    else:
        run(warmup, 1, None)
        if model.options.enable_torch_compile:
            run(warmup, 2, 2)
    for message in end_warm_up(model):
        warn_caller(message)


def end_warm_up(model: Model) -> list[str]:
    """Leave all later compiling to the background, and log what was chosen. Return a warning for each failure."""
    if model.compiler:
        model.compiler.end_warm_up()
    results = model.autotuner.results if model.autotuner else []
    for result in results:
        _log.info("%s", result)
    return [
        f"performance_mode: no {name} for the {result.label}: {fault}"
        for result in results
        for name, fault in result.failures.items()
    ]


def _run_smaller_batches(
    processor: RequestProcessor, warmup: ResolvedRequest, result: Result, max_share: float, run: WarmupRun
) -> None:
    """Run batches at a quarter of the result's sides, if that has at most `max_share` of its pixels.

    The model's default size is too slow to batch, but nothing says that requests will have it. Smaller ones would
    otherwise wait for their batches to be compiled.
    """
    if not ((height := result.request.height) and (width := result.request.width)):
        return
    new_height, new_width = (max(1, side // 4 // _SIDE_STEP) * _SIDE_STEP for side in (height, width))
    if new_height * new_width > max_share * height * width:
        return
    try:
        run(processor.admit(warmup.asked.given() | {"height": new_height, "width": new_width}), 3, 3)
    except (RequestError, GenerationError) as error:  # the user did not ask for this size
        _log.info("batches are compiled when they first occur, as the warm-up failed at a smaller size: %s", error)


def _restore(model: Model, warmup: ResolvedRequest) -> bool:
    assert model.autotuner is not None
    model.adapters.use(loras_by_stage(warmup.request)[0])  # a lone LoRA is merged at its first use
    return model.autotuner.restore(_cache_key(warmup))


def _cache_key(warmup: ResolvedRequest) -> object:
    """Return what decides the shapes of the warm-up's calls."""

    def plain(value: object) -> object:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, Image.Image):
            return value.size
        if dataclasses.is_dataclass(value):  # a condition
            return plain(list(vars(value).values()))
        return value if isinstance(value, int | float | str | None) else getattr(value, "shape", type(value))

    arguments = sorted((name, plain(value)) for name, value in warmup.arguments.items())
    return warmup.signature.name, arguments, bool(warmup.request.use_tiny_decoder)
