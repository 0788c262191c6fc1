"""The operator's limits on a request's sizes and counts, whether it states them or its inputs imply them."""

import re
from collections.abc import Iterator, Mapping

from PIL import Image

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.signature import Signature
from impasto.models.sampling.sizing import upscale_factor
from impasto.request import Request
from impasto.server.options import Limits
from impasto.server.protocol import Data
from impasto.server.worker.diffusion.extras import leaves
from impasto.utils.schema import listed

_MAX_TOKENS = 2048  # a prompt is padded to its length, and the encoder's memory grows with the square of that
_MAX_NEW_TOKENS = 16_384  # of a language model that rewrites a prompt


def check_asked_size(values: Data, limits: Limits, signature: Signature) -> None:
    """Refuse a size before the inputs are decoded and brought to it. A missing side may yet follow an input's shape."""
    sides = ["width", "height"] if values.get("width") and values.get("height") else []
    # First, or `Request` would refuse a very large value with its own limit, and the next try would meet the server's.
    _check_amounts({k: v for k, v in values.items() if k in sides or k not in ("width", "height")}, limits, signature)
    asked = Request.parse({field: values.get(field) for field in (*sides, "num_frames", "audio_length")})
    check_limits(asked, limits, signature)


def check_call(call: ResolvedRequest, limits: Limits, checkpoint: Checkpoint) -> None:
    """Refuse a resolved request that is over a limit, or whose inputs would take its output over one."""
    request, signature = call.request, call.signature
    check_limits(request, limits, signature)
    _check("video_path", call.input_frames, limits.max_frames, "frames")
    field = "image_path" if request.video_path is None else "video_path"
    inputs = call.arguments.get(signature.parameter(field) or "")
    if field == "image_path" and isinstance(inputs, list) and not signature.parameter("prompt"):
        batch = sum(isinstance(each, Image.Image) for each in inputs)  # a list of lists is the grid of one output
        _check(field, batch * (request.num_outputs_per_prompt or 1), limits.max_outputs, "outputs", "send fewer")
    if (factor := upscale_factor(signature, checkpoint)) > 1:
        areas = [each.width * each.height for each in leaves(inputs) if isinstance(each, Image.Image)]
        area = request.width * request.height if request.width and request.height else max(areas, default=0)
        _check(field, area * factor**2, limits.max_pixels, "pixels once upscaled", "scale it down")


def check_limits(request: Request, limits: Limits, signature: Signature) -> None:
    """Refuse a request over the operator's limits. It is resolved, so its fields include those given as extras."""
    _check_amounts(request.given(), limits, signature)
    by_name = {
        r"(^|_)steps(_list)?$": (limits.max_steps, "steps"),
        r"frames$|video_length$": (limits.max_frames, "frames"),
        r"(height|width|resolution|^frame_size)$": (int(limits.max_pixels**0.5), "pixels a side"),
        r"sequence_length|text_length": (max_tokens(signature), "tokens"),
        r"new_tokens$|^(max|min)_length$": (_MAX_NEW_TOKENS, "tokens"),
        r"area$|pixels$": (limits.max_pixels, "pixels"),
        r"_in_s$|duration|seconds": (limits.max_audio_length, "seconds"),
        r"^(ensemble_size|num_beams|num_return_sequences)$": (limits.max_outputs, "outputs"),
    }
    for key, value in _members(request.diffusers_kwargs or {}):
        numbers = [abs(item) for item in listed(value) or () if isinstance(item, int | float)]
        for pattern, (limit, unit) in by_name.items():
            if re.search(pattern, key) and max(numbers, default=0) > limit:
                raise RequestError(f"{key} is over the limit of {limit:,} {unit}; lower it", "diffusers_kwargs")
        if key.endswith(("sigmas", "timesteps")) and len(numbers) > limits.max_steps:
            raise RequestError(f"{key} is over the limit of {limits.max_steps} steps; shorten it", "diffusers_kwargs")


def _check_amounts(values: Data, limits: Limits, signature: Signature) -> None:
    """Refuse a size or a count over the lower of the operator's limit and the field's own."""
    numbers = {field: value for field, value in values.items() if isinstance(value, int | float)}
    width, height = numbers.get("width") or numbers.get("height", 0), numbers.get("height") or numbers.get("width", 0)
    _check("width" if width >= height else "height", width * height, limits.max_pixels, "pixels")
    for field, limit, unit in (
        ("num_frames", limits.max_frames, "frames"),
        ("num_inference_steps", limits.max_steps, "steps"),
        ("num_outputs_per_prompt", limits.max_outputs, "outputs"),
        ("audio_length", limits.max_audio_length, "seconds"),
        ("max_sequence_length", max_tokens(signature), "tokens"),
    ):
        own = next(rule.le for rule in Request.model_fields[field].metadata if hasattr(rule, "le"))
        _check(field, numbers.get(field), min(limit, own), unit)


def max_tokens(signature: Signature) -> int:
    usual = signature.defaults.get(signature.parameter("max_sequence_length") or "")
    return max(_MAX_TOKENS, usual if isinstance(usual, int) else 0)


def _members(values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yield the keys and values of an object, and of the objects inside it."""
    for key, value in values.items():
        yield key, value
        for item in listed(value) or ():
            if isinstance(item, dict):
                yield from _members(item)


def _check(field: str, amount: float | None, limit: float, unit: str, remedy: str = "lower it") -> None:
    if amount is not None and amount > limit:
        raise RequestError(f"{amount:,.10g} {unit} is over the limit of {limit:,.10g}; {remedy}", field)
