"""Refuses a request that would need more memory than there is, or hold the device too long in one call."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

from rich.filesize import decimal

from impasto.engine.costs import Costs
from impasto.engine.memory_budget import Memory
from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.models.components import parts_for
from impasto.models.cost.dimensions import Dimensions, has_references
from impasto.models.cost.estimator import DENOISER_SHARE
from impasto.models.sampling.arguments import as_request_fields
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.schedulers import named_scheduler
from impasto.models.sampling.signature import Signature
from impasto.models.sampling.sizing import size_step
from impasto.request import Request
from impasto.server.errors import TooLargeError
from impasto.server.protocol import Data

_LEAST_DEFAULT_SECONDS = 60
_DEFAULT_FACTOR = 8  # times the longest call at the default size; 720p takes about 4 times as long as 480p
_STALL_SHARE = 1 / 4  # of the stall timeout, since a real call can take four times its estimate
_DEFAULT_SIDE = 1024  # of a model that has not shown its own
_DIMENSION_NAMES = {"width": "width", "height": "height", "num_frames": "frames", "audio_length": "seconds"}
_COST_FIELDS = (*_DIMENSION_NAMES, "num_outputs_per_prompt", "guidance_scale", "use_tiny_decoder")
_POSITION_TABLES = ("rope_max_seq_len", "pos_embed_max_size")  # config keys: the most tokens along one axis

_Choices = Sequence[Dimensions]  # from the smallest up


class CostLimits:
    """The bounds on one request's memory and longest call."""

    def __init__(
        self, processor: RequestProcessor, costs: Costs, max_seconds: float | None, stall_timeout: float = math.inf
    ) -> None:
        self._estimator, self._budget = costs.estimator, costs.budget
        self._checkpoint, self._sampling = processor.checkpoint, processor.sampling
        self._config = next(map(self._checkpoint.config_of, parts_for(self._checkpoint, "denoiser")), {})
        self._most_positions: float = next(filter(None, map(self._config.get, _POSITION_TABLES)), math.inf)
        self._max_seconds, self._stall_timeout = max_seconds, stall_timeout
        defaults = _sizes_in(self._sampling)
        if max_seconds and defaults and (seconds := self._default_seconds(defaults)) > max_seconds:
            cause = f"a call at the default size takes over {_rounded(seconds)} s"
            raise RequestError(f"{cause}; raise it, or lower that size", "max_call_seconds")
        warmup = as_request_fields(self._checkpoint.options.warmup_request or {})
        self._own_sizes = [defaults | _sizes_in(warmup), *[defaults] * bool(defaults)]
        self._default_bound: float = 0

    @property
    def max_seconds(self) -> float:
        """The bound on one call. The default one rises if a model turns out to cost more than its configs tell."""
        if self._max_seconds:
            return self._max_seconds
        ceiling = _STALL_SHARE * self._stall_timeout
        own, usual = max(map(self._default_seconds, self._own_sizes)), self._default_seconds({})
        longest = max(own, usual) if usual <= ceiling else own  # a default that is out of reach sets no scale
        bound = min(max(_LEAST_DEFAULT_SECONDS, _DEFAULT_FACTOR * longest), max(ceiling, own))
        self._default_bound = max(self._default_bound, min(math.ceil(bound), self._stall_timeout))
        return self._default_bound

    @property
    def default_dimensions(self) -> Dimensions:
        """The size of a request that gives none."""
        return self._usual_dimensions(_sizes_in(self._sampling))

    def describe(self) -> Data:
        """Return the model card's entries."""
        most = self._budget.most_for_one()
        return {"max_call_seconds": self.max_seconds, "max_request_mb": int((most.device or most.host) / 2**20)}

    def check(self, call: ResolvedRequest, is_admitted: bool = False) -> None:
        """Refuse a request that is too large. One that was admitted earlier is not held to a later estimate of time."""
        dimensions = self._estimator.dimensions_of(call)
        if not is_admitted and (excess := self._excess_time(dimensions, call)):
            self._refuse(excess, dimensions, call)
        if self._excess_memory(dimensions, call):
            self._budget.most_for_one(look_again=True)
        if excess := self._excess_memory(dimensions, call):
            self._refuse(excess, dimensions, call)

    def precheck(self, values: Data, signature: Signature, has_clips: bool) -> None:
        """Refuse a request before its files are decoded, if they cannot change its dimensions."""
        is_stated = all(map(values.get, ("width", "height", *["num_frames"] * has_clips)))
        extras = self._sampling["diffusers_kwargs"] or values.get("diffusers_kwargs")
        guidance = {"guidance_scale": signature.defaults.get("guidance_scale")}
        values = {**guidance, **self._checkpoint.defaults, **self._sampling, **values}
        if is_stated and not (extras or has_references(signature)):
            request = Request.parse({field: values.get(field) for field in _COST_FIELDS} | {"prompt": ""})
            scheduler = named_scheduler(None, self._checkpoint)
            self.check(ResolvedRequest(request, signature, {}, scheduler, [], request, {}, {}))

    def _refuse(self, excess: str, dimensions: Dimensions, call: ResolvedRequest) -> NoReturn:
        field, remedy = self._remedy(dimensions, call)
        raise TooLargeError(f"{excess}; {remedy}", field)

    def _default_seconds(self, changes: Data) -> float:
        return self._estimator.cost(self._usual_dimensions(changes)).seconds

    def _usual_dimensions(self, changes: Data) -> Dimensions:
        estimator = self._estimator
        usual = estimator.usual(estimator.signature)
        if not usual.area and estimator.signature.kind != "sound":
            latents = self._config.get("sample_size")
            side = latents * (estimator.latent_side or 1) if type(latents) is int else _DEFAULT_SIDE
            usual = replace(usual, width=side, height=side)
        return replace(usual, **changes)

    def _excess_time(self, dimensions: Dimensions, call: ResolvedRequest) -> str | None:
        is_operators = dimensions.size_field == "diffusers_kwargs" and not call.asked.diffusers_kwargs
        limit = self._max_seconds or (self._stall_timeout if is_operators else self.max_seconds)
        if (seconds := self._estimator.cost(dimensions, call).seconds) > limit:
            return f"one call of the model would take over {_rounded(seconds)} s, and --max-call-seconds is {limit:,g}"
        return None

    def _excess_memory(self, dimensions: Dimensions, call: ResolvedRequest, is_offer: bool = False) -> str | None:
        cost = self._estimator.cost(dimensions, call)
        if is_offer:  # a refusal needs what the call is likely to take, and an offer the most that it may
            cost = replace(cost, denoiser=int(cost.denoiser / DENOISER_SHARE))
        need, most = self._budget.need([cost], cost.output * dimensions.outputs), self._budget.most_for_one()
        for kind, size, room in zip(Memory._fields, need, most, strict=True):
            if size > room:
                return f"it would need about {decimal(int(size))} of {kind} memory, and {decimal(int(room))} is at hand"
        return None

    def _remedy(self, dimensions: Dimensions, call: ResolvedRequest) -> tuple[str, str]:
        """Return the field to change, and the largest values that would fit."""
        side_step = size_step(call.signature, self._checkpoint)

        def is_too_large(each: Dimensions) -> bool:
            return bool(self._excess_time(each, call) or self._excess_memory(each, call, is_offer=True))

        def largest(choices: _Choices) -> Dimensions | None:
            choices = [each for each in choices if self._has_positions(each, side_step)]
            count = bisect.bisect_left(choices, True, key=is_too_large)
            return choices[count - 1] if count else None

        ways: list[tuple[str, _Choices, Callable[[Dimensions], str]]] = [
            ("num_outputs_per_prompt", _fewer(dimensions), lambda each: f"{each.outputs} outputs"),
            (dimensions.size_field, _smaller(dimensions, side_step), _size_text),
            ("num_frames", _shorter(dimensions, self._frame_step), lambda each: f"{each.frames} frames"),
            ("audio_length", _briefer(dimensions), lambda each: f"{each.seconds:g} seconds"),
        ]
        if found := [(field, text(fitting)) for field, choices, text in ways if (fitting := largest(choices))]:
            return found[0][0], "the most that fits is " + ", or else ".join(text for _, text in found)
        for frames in (self._estimator.usual(call.signature).frames, 1 + self._frame_step):
            shorter = replace(dimensions, frames=min(dimensions.frames, frames), outputs=1)
            if dimensions.area and (fitting := largest([*_smaller(shorter, side_step), shorter])):
                length = f" and {fitting.frames} frames" if dimensions.frames > 1 else ""
                return dimensions.size_field, f"the most that fits is {_size_text(fitting)}{length}, with one output"
        if dimensions.reference_pixels:
            return "image_path", "send fewer or smaller images"
        return dimensions.size_field, "no size fits on this server"

    def _has_positions(self, dimensions: Dimensions, side_step: int) -> bool:
        """Return whether the denoiser's table of positions, if it has one, is long enough for each axis."""
        frames = (dimensions.frames - 1) // self._frame_step + 1
        return max(dimensions.width / side_step, dimensions.height / side_step, frames) <= self._most_positions

    @property
    def _frame_step(self) -> int:
        return math.lcm(self._checkpoint.family.frame_step, self._estimator.frame_step)


def _sizes_in(values: Data) -> Data:
    sizes = Request.parse({field: values.get(field) for field in _DIMENSION_NAMES}).given()
    return {_DIMENSION_NAMES[field]: value for field, value in sizes.items()}


def _smaller(dimensions: Dimensions, step: int) -> _Choices:
    """Return the sizes on the model's grid that have about the same aspect ratio."""
    unit, longer = step * dimensions.upscale, max(dimensions.width, dimensions.height)
    counts = range(1, (longer - 1) // unit + 1)
    sides = [
        [round(side * count / longer) * unit for side in (dimensions.width, dimensions.height)] for count in counts
    ]
    return [replace(dimensions, width=width, height=height) for width, height in sides if width and height]


def _shorter(dimensions: Dimensions, step: int) -> _Choices:
    return [replace(dimensions, frames=frames) for frames in range(1 + step, dimensions.frames, step)]


def _fewer(dimensions: Dimensions) -> _Choices:
    return [replace(dimensions, outputs=count) for count in range(1, dimensions.outputs)]


def _briefer(dimensions: Dimensions) -> _Choices:
    step = max(1, int(dimensions.seconds) // 1000)
    return [replace(dimensions, seconds=seconds) for seconds in range(step, math.ceil(dimensions.seconds), step)]


def _size_text(dimensions: Dimensions) -> str:
    is_input = dimensions.size_field in ("image_path", "video_path")
    return (
        f"{'an input of ' * is_input}{dimensions.width // dimensions.upscale}x{dimensions.height // dimensions.upscale}"
    )


def _rounded(seconds: float) -> str:
    return f"{seconds:,.0f}" if seconds >= 100 else f"{seconds:.3g}"
