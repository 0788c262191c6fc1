"""The block cache's settings and step masks, in the spellings of vLLM-Omni, SGLang Diffusion and cache-dit's YAML."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, zip_longest
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from impasto.accelerators.base import AcceleratorConfig
from impasto.accelerators.block_cache.load_sections import SECTIONS, auto_degrees, resolve_auto, translate_sections
from impasto.errors import RequestError
from impasto.options import ModelOptions
from impasto.request import MAX_STEPS, Request
from impasto.utils.files import read_data
from impasto.utils.problems import Problems, errors_in
from impasto.utils.rules import Rules, each, idle_if, ignored, translate, unsupported
from impasto.utils.schema import Float, Int

Settings = Mapping[str, object]

# The defaults of vLLM-Omni and SGLang Diffusion, which apply to cache_config.
_SERVER_DEFAULTS = {
    "Fn_compute_blocks": 1,
    "residual_diff_threshold": 0.24,
    "max_warmup_steps": 4,
    "max_continuous_cached_steps": 3,
}
_KEY_ALIASES = {
    "scm_steps_mask_policy": "steps_computation_mask",
    "scm_preset": "steps_computation_mask",
    "scm_steps_policy": "steps_computation_policy",
    "scm_policy": "steps_computation_policy",
}
MASK_KEYS = {"steps_computation_mask", "scm_compute_bins", "scm_cache_bins"}
# cache-dit's other keys. Each is accepted where it changes nothing in cache-dit.
_OTHER_KEYS: Rules = {
    **each("enable_dmd enable_foca", unsupported("use enable_taylorseer", False)),
    **each("dmd_history dmd_rank dmd_ridge dmd_svd_precision enable_encoder_dmd enable_encoder_foca", ignored()),
    **each("calibrator_cache_type force_reduce_calibrator_vram", ignored()),
    "taylorseer_cache_type": idle_if(
        lambda _, given: not given.get("enable_taylorseer"), unsupported("give residual", "residual")
    ),
    "cfg_diff_compute_separate": unsupported("each CFG branch measures its own change", True),
}
_SECTIONS = ("cache_config", *SECTIONS)
MaskName = Literal["slow", "medium", "fast", "ultra"]
Bins = tuple[tuple[int, ...], tuple[int, ...]]  # runs of computed steps, and of cached steps between them

_NAMES = ("slow", "medium", "fast", "ultra")
_FULL_LENGTH = 28

# Each table serves runs of at least that many steps, and has the bins of each name in _NAMES.
_TABLES: dict[int, tuple[Bins, ...]] = {
    16: (
        ((8, 3, 3, 2, 1, 1), (1, 2, 2, 2, 3)),
        ((6, 2, 2, 2, 2, 1), (1, 3, 3, 3, 3)),
        ((6, 1, 1, 1, 1, 1), (1, 3, 4, 5, 4)),
        ((4, 1, 1, 1, 1), (2, 5, 6, 7)),
    ),
    10: (
        ((4, 2, 2, 2, 1), (1, 1, 1, 1)),
        ((4, 2, 1, 1, 1), (1, 1, 2, 2)),
        ((3, 1, 1, 1, 1), (1, 2, 2, 3)),
        ((2, 1, 1, 1, 1), (1, 2, 3, 3)),
    ),
    9: (((5, 2, 1), (1,)), ((5, 1, 1), (1, 1)), ((4, 1, 1), (1, 2)), ((3, 1, 1), (2, 2))),
    8: (((5, 1, 1), (1,)), ((4, 1, 1), (1, 1)), ((3, 1, 1), (1, 2)), ((2, 1, 1), (2, 2))),
}


class BlockSettings(AcceleratorConfig):
    """The block cache's settings for one transformer. The defaults here are those of cache-dit's YAML."""

    cache_type: Literal["DBCache", "DBPrune"] = "DBCache"
    Fn_compute_blocks: Int = Field(8, ge=1)
    Bn_compute_blocks: Int = Field(0, ge=0)
    residual_diff_threshold: Float = Field(0.08, ge=0)
    max_accumulated_residual_diff_threshold: Float | None = Field(None, ge=0)
    max_warmup_steps: Int = Field(8, ge=0)
    warmup_interval: Int = Field(1, ge=1)
    max_cached_steps: Int = Field(-1, ge=-1)
    max_continuous_cached_steps: Int = Field(-1, ge=-1)
    enable_taylorseer: bool = False
    enable_encoder_taylorseer: bool | None = None
    taylorseer_order: Int = Field(1, ge=1, le=8)
    steps_computation_mask: MaskName | list[Literal[0, 1]] | None = None
    steps_computation_policy: Literal["dynamic", "static"] = "dynamic"
    scm_compute_bins: list[NonNegativeInt] | None = None
    scm_cache_bins: list[NonNegativeInt] | None = None
    force_refresh_step_hint: Int | None = Field(None, ge=1)
    force_refresh_step_policy: Literal["once", "repeat"] = "once"
    # These four apply only to DBPrune.
    non_prune_block_ids: list[NonNegativeInt] = Field([], max_length=1000)
    enable_dynamic_prune_threshold: bool = False
    dynamic_prune_threshold_relax_ratio: Float = Field(1.25, ge=0)
    max_dynamic_prune_threshold: Float | None = Field(None, ge=0)
    # cache-dit must be told these three. They are accepted, but the engine observes them itself.
    enable_separate_cfg: bool | None = None
    cfg_compute_first: bool | None = None
    num_inference_steps: Int | None = None

    @model_validator(mode="after")
    def _one_mask(self) -> Self:
        if (self.scm_compute_bins is None) != (self.scm_cache_bins is None):
            raise ValueError("scm_compute_bins and scm_cache_bins go together; give both")
        if self.scm_compute_bins is not None and self.steps_computation_mask is not None:
            raise ValueError("the bins and the mask each make a mask; drop one")
        if sum(self.scm_compute_bins or []) + sum(self.scm_cache_bins or []) > MAX_STEPS:
            raise ValueError(f"the bins are over the limit of {MAX_STEPS} steps")
        return self

    def mask(self, steps: int) -> list[int] | None:
        """Return the step mask for a run of `steps` steps, however it was given."""
        if isinstance(self.steps_computation_mask, str):
            return named_mask(self.steps_computation_mask, steps)
        if self.scm_compute_bins is not None and self.scm_cache_bins is not None:
            return from_bins(self.scm_compute_bins, self.scm_cache_bins)
        return list(self.steps_computation_mask) if self.steps_computation_mask else None


@dataclass(frozen=True)
class BlockConfig:
    """The block cache's settings for a whole run."""

    first: BlockSettings
    second: BlockSettings  # for a second transformer
    has_secondary: bool  # whether the user gave settings for a second transformer
    extrapolate_all: bool  # if not, TaylorSeer extrapolates only the main stream, as by default in cache-dit's YAML
    mask_spans_run: bool  # True for a plan's mask; otherwise each transformer and loop starts the mask afresh


def read_cache_file(source: object) -> dict[str, Any]:
    """Return cache-dit's YAML, from a path or its data, as `_sections` does. One error lists all its faults."""
    data = _sections(source)
    found = translate_sections(data)
    options = {name: value for name, value in found.values.items() if name not in auto_degrees(found.values)}
    invalid = errors_in(ModelOptions, {"model_path": "-"} | options)
    errors = [
        *cache_config_errors(data.get("cache_config", {})),
        *(RequestError("belongs under cache_config", str(key)) for key in data if key not in _SECTIONS),
        *found.errors,
        *(RequestError(error.reason, found.origins.get(error.field or "", error.field)) for error in invalid),
    ]
    problems = Problems()
    problems.add(*(RequestError(str(error), "cache_dit_config") for error in errors))
    problems.raise_all()
    return data


def _sections(source: object) -> dict[str, Any]:
    """Return cache-dit's YAML with the cache's settings under `cache_config`, where a flat file has them at the top."""
    data = read_data(Path(source), "cache_dit_config") if isinstance(source, str | os.PathLike) else source
    if not isinstance(data, Mapping) or not isinstance(data.get("cache_config", {}), Mapping):
        raise RequestError("should be a map of cache-dit's settings, or a file of one", "cache_dit_config")
    if "cache_config" in data:
        return dict(data)
    sections = {key: value for key, value in data.items() if key in _SECTIONS}
    rest = {key: value for key, value in data.items() if key not in _SECTIONS}
    return sections | ({"cache_config": rest} if rest or not sections else {})


def load_options_in(data: Mapping[str, Any], given: Mapping[str, object]) -> dict[str, Any]:
    """Return the load options in what `read_cache_file` returned. `given` are the other load options."""
    return resolve_auto(translate_sections(data).values, given)


def cache_config_errors(given: Settings, is_second: bool = False) -> Iterator[RequestError]:
    """Yield an error for each fault in the block cache's settings."""
    found = translate(given, _OTHER_KEYS)
    yield from found.errors
    try:
        settings = canonical_settings(found.values)
    except RequestError as error:
        yield error
        return
    second: Any = {} if is_second else settings.pop("secondary", {})
    yield from errors_in(BlockSettings, settings)
    if second:
        yield from (RequestError(str(error), "secondary") for error in cache_config_errors(second, is_second=True))


def block_config(request: Request, family: Settings, family_second: Settings) -> BlockConfig | None:
    """Merge the request's settings over the model family's defaults. Return None if it asks for no block cache."""
    if planned := request.cache_plan and request.cache_plan.cache_config:
        if request.cache_backend == "cache_dit" or (request.cache_config, request.cache_dit_config) != (None, None):
            raise RequestError("has block cache settings of its own; drop it, or the other cache options", "cache_plan")
        request = request.but(cache_config=planned)
    if request.cache_dit_config is not None:
        field, base, given = "cache_dit_config", {}, _sections(request.cache_dit_config).get("cache_config")
    else:
        field, base, given = "cache_config", _SERVER_DEFAULTS | dict(family), request.cache_config
    if given is None and request.cache_backend != "cache_dit":
        return None
    try:
        first = canonical_settings(given or {})
        second = canonical_settings(first.pop("secondary", {}))
        shared = {key: value for key, value in first.items() if key not in MASK_KEYS or not MASK_KEYS & second.keys()}
        settings = BlockSettings.parse(base | first)
        extrapolate_all = settings.enable_encoder_taylorseer
        return BlockConfig(
            settings,
            BlockSettings.parse(base | dict(family_second) | shared | second),
            has_secondary="secondary" in (given or {}),
            extrapolate_all=field == "cache_config" if extrapolate_all is None else extrapolate_all,
            mask_spans_run=bool(planned),
        )
    except RequestError as error:
        raise RequestError(str(error), field) from error


def canonical_settings(given: Settings) -> dict[str, Any]:
    """Return the settings in cache-dit's spelling, without the keys that change nothing."""
    found = translate(given, _OTHER_KEYS)
    for error in found.errors:
        raise error
    settings: dict[str, Any] = {}
    for key, value in found.values.items():
        name = _KEY_ALIASES.get(key, key)
        if name in settings:
            raise RequestError(f"is another spelling of a key that is given too ({name}); keep one", key)
        if value is not None:
            settings[name] = None if name == "steps_computation_mask" and value == "none" else value
    if not isinstance(settings.get("secondary", {}), Mapping):
        raise RequestError("should be a map of settings", "secondary")
    return settings


def from_bins(computed: list[int], cached: list[int]) -> list[int]:
    return [bit for ones, zeros in zip_longest(computed, cached, fillvalue=0) for bit in [1] * ones + [0] * zeros]


def named_mask(name: MaskName, steps: int) -> list[int]:
    """Return one of cache-dit's preset masks, fitted to `steps`. The last step is always computed."""
    if steps < min(_TABLES):
        mask = [1, 1, 0, 1] if steps == 4 else [1, 1, 1, 0, 0, 1, 1][:steps]
    else:
        table = next(table for fewest, table in _TABLES.items() if steps >= fewest)
        computed, cached = map(list, table[_NAMES.index(name)])
        _grow(computed, cached, steps)
        _trim(computed, cached, steps)
        mask = from_bins(computed, cached)
    return [*mask[:-1], 1]


def _grow(computed: list[int], cached: list[int], steps: int) -> None:
    """Lengthen the bins in their order, each in proportion to itself, until they cover `steps`."""
    rate = steps / _FULL_LENGTH * 0.5
    gains = [(bins, i, max(1, int(bins[i] * rate))) for i in range(len(cached)) for bins in (computed, cached)]
    turns = cycle([*gains, (computed, -1, 1)])
    while sum(computed) + sum(cached) < steps:
        bins, index, gain = next(turns)
        bins[index] += gain


def _trim(computed: list[int], cached: list[int], steps: int) -> None:
    """Shorten the last cached bin and the last computed bin alternately, until they cover only `steps`."""
    turns = cycle((cached, computed))
    while sum(computed) + sum(cached) > steps:
        if bins := next(turns):
            bins[-1] -= 1
            if not bins[-1]:
                bins.pop()
