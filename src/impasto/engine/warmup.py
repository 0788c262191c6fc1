"""The requests that an engine makes of itself before it is ready."""

import logging
import re
import warnings
from collections.abc import Callable
from typing import Any

from PIL import Image

from impasto.engine.processor import RequestProcessor
from impasto.errors import ImpastoWarning, RequestError
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.signature import REQUIRED, signature_of
from impasto.request import CACHE_FIELDS

_log = logging.getLogger(__name__)
# What a warm-up request may give, so that it needs no default for a field.
_IN_PLACE_OF = {
    "prompt": ("prompt_path", "prompt_embeds"),
    "num_inference_steps": ("sigmas", "timesteps"),
    "speedup": CACHE_FIELDS,
}


def warmup_call(processor: RequestProcessor) -> ResolvedRequest | None:
    options = processor.checkpoint.options
    if options.warmup_request is None and not options.compiling_option:
        return None
    values = options.warmup_request or {}
    signature = signature_of(processor.checkpoint.pipeline_class)
    short: dict[str, Any] = {"prompt": "warm-up", "num_inference_steps": 2}
    defaults = {field: value for field, value in short.items() if signature.parameter(field)}
    picture = signature.parameter("image_path")
    if picture and (signature.defaults[picture] is REQUIRED or re.search("Edit|Img2Img|ImageTo", signature.name)):
        defaults["image_path"] = Image.new("RGB", (512, 512), "grey")
    extras = values.get("diffusers_kwargs")
    given = {name for name, value in values.items() if value is not None} | {*(extras if type(extras) is dict else ())}
    defaults = {
        field: value
        for field, value in (defaults | {"speedup": 1}).items()
        if given.isdisjoint([signature.parameter(field), *_IN_PLACE_OF.get(field, ())])
    }
    try:
        return processor.admit(defaults | values)
    except RequestError as error:
        raise RequestError(str(error), "warmup_request") from error


def warm_up(model: Model, longest_batch: float, rehearse: Callable[[int, int | None], None]) -> None:
    """`rehearse` runs the request in batches of a size, for a number of outputs. A batch has graphs of its own."""
    rehearse(1, None)
    if (speed := model.speed) is None:
        if model.checkpoint.options.enable_torch_compile:
            rehearse(2, 2)
        return
    batches = 2 * speed.longest_call <= longest_batch
    if batches:
        rehearse(2, None)  # a step's guidance calls
    speed.settle()
    if batches:
        rehearse(3, 3)
    for race in speed.races:
        _log.info("%s", race)
        for name, fault in race.faults.items():
            warnings.warn(f"performance_mode: no {name} for the {race.what}: {fault}", ImpastoWarning, 4)
