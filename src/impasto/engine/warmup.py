"""The warm-up: the requests that an engine runs before it is ready, to compile and autotune."""

import functools
import logging
import re
import warnings
from collections.abc import Callable

from PIL import Image

from impasto.engine.processor import RequestProcessor
from impasto.errors import GenerationError, ImpastoWarning, RequestError
from impasto.models.lora.registry import loras_by_stage
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.signature import REQUIRED, signature_of
from impasto.request import ACCELERATOR_FIELDS
from impasto.result import Result

_log = logging.getLogger(__name__)
# If the warm-up request gives one of these alternatives, the field needs no default.
_ALTERNATIVES = {
    "prompt": ("prompt_path", "prompt_embeds"),
    "num_inference_steps": ("sigmas", "timesteps"),
    "speedup": ACCELERATOR_FIELDS,
}
_SIDE_STEP = 64  # nearly every model takes a multiple of this

WarmupRun = Callable[[ResolvedRequest, int, int | None], Result | None]  # takes a batch size and a number of outputs


def resolve_warmup(processor: RequestProcessor) -> ResolvedRequest | None:
    """Return the user's warm-up request with short defaults filled in, or None if no warm-up is needed."""
    options = processor.checkpoint.options
    if options.warmup_request is None and not options.compiling_option:
        return None
    values = options.warmup_request or {}
    signature = signature_of(processor.checkpoint.pipeline_class)
    short: dict[str, object] = {"prompt": "warm-up", "num_inference_steps": 2}
    defaults = {field: value for field, value in short.items() if signature.parameter(field)}
    image = signature.parameter("image_path")
    if image and (signature.defaults[image] is REQUIRED or re.search("Edit|Img2Img|ImageTo", signature.name)):
        defaults["image_path"] = Image.new("RGB", (512, 512), "grey")
    extras = values.get("diffusers_kwargs")
    given = {name for name, value in values.items() if value is not None} | {*(extras if type(extras) is dict else ())}
    defaults = {
        field: value
        for field, value in (defaults | {"speedup": 1}).items()
        if given.isdisjoint([signature.parameter(field), *_ALTERNATIVES.get(field, ())])
    }
    try:
        return processor.admit(defaults | values)
    except RequestError as error:
        raise RequestError(str(error), "warmup_request") from error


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
        warnings.warn(message, ImpastoWarning, 4)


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
        return value if isinstance(value, int | float | str | None) else getattr(value, "shape", type(value))

    arguments = sorted((name, plain(value)) for name, value in warmup.arguments.items())
    return warmup.signature.name, arguments, bool(warmup.request.use_tiny_decoder)
