"""The environment variables of SGLang Diffusion and vLLM-Omni.

Only `impasto generate`, `impasto serve` and `DiffGenerator` read them, and turn them into ordinary options. So they
are recorded with an output, and neither `Engine` nor a worker process applies them.
"""

import json
from collections.abc import Mapping
from typing import Any

from impasto.accelerators.block_cache.settings import MASK_KEYS, BlockSettings, canonical_settings
from impasto.errors import RequestError
from impasto.peers.sglang_flags import ATTENTION_BACKEND, CACHE_BACKEND, FLAGS
from impasto.request import ACCELERATOR_FIELDS
from impasto.utils.problems import errors_in
from impasto.utils.rules import (
    Options,
    Rule,
    Rules,
    Translation,
    as_bool,
    describe_notes,
    each,
    equals,
    idle_if,
    ignored,
    renamed,
    translate,
    unsupported,
)

_PREFIXES = ("SGLANG_", "MINIMAX_H3_VAE_DECODER_", "DIFFUSION_CACHE_", "DIFFUSION_ATTENTION_BACKEND")
_CACHE, _SECOND = "SGLANG_CACHE_DIT_", "SGLANG_CACHE_DIT_SECONDARY_"
_ENABLED = f"{_CACHE}ENABLED"
_OTHER_METHODS = {*ACCELERATOR_FIELDS} - {"accelerators"}  # those, such as cfg_truncation, work beside the cache
_UNUSED = ignored("see docs/reference/moving.md")

_RULES: Rules = {
    _ENABLED: Rule(lambda value, _: {"cache_backend": "cache_dit"} if as_bool(value) else {}),
    **each("DIFFUSION_CACHE_BACKEND DIFFUSION_CACHE_ADAPTER", idle_if(lambda v, _: equals(v, "none"), CACHE_BACKEND)),
    "DIFFUSION_ATTENTION_BACKEND": ATTENTION_BACKEND,
    "SGLANG_TEST_NUM_INFERENCE_STEPS": unsupported("use --num-inference-steps"),
    "SGLANG_DIFFUSION_CFG_GATE_STEP": FLAGS["cfg_gate_step"],
    **each(
        "SGLANG_DIFFUSION_ENABLE_MXFP8_ATTENTION SGLANG_DIFFUSION_AITER_FP8_ATTN",
        unsupported("use --attention-backend int8_attention", False),
    ),
    "SGLANG_DIFFUSION_ENABLE_W8A8_FP8_GEMM": unsupported("use --quantization fp8-matmul", False),
    "SGLANG_DIFFUSION_PLATFORM_OVERRIDE": unsupported("use --device"),
    "SGLANG_EXTERNAL_MODEL_PACKAGE": unsupported(
        "a model outside diffusers needs an adapter (docs/reference/external.md)"
    ),
    "SGLANG_CLOUD_STORAGE_TYPE": unsupported("unset it, as outputs stay on disk"),
    "*": _UNUSED,  # those of its kernels, its logs and single models, and any that it gains later
}

# The block cache's settings, by the end of the variable's name.
_SETTINGS: Rules = {
    "FN": renamed("Fn_compute_blocks"),
    "BN": renamed("Bn_compute_blocks"),
    "WARMUP": renamed("max_warmup_steps"),
    "RDT": renamed("residual_diff_threshold"),
    "MC": renamed("max_continuous_cached_steps"),
    "TAYLORSEER": renamed("enable_taylorseer"),
    "TS_ORDER": renamed("taylorseer_order"),
    "DMD": unsupported(f"use {_CACHE}TAYLORSEER", False),
    "DMD_*": ignored(),
    "SCM_POLICY": renamed("steps_computation_policy"),
    # As in SGLang, the bins count only together, and then override the preset.
    "SCM_PRESET": idle_if(lambda v, given: equals(v, "none") or _has_bins(given), renamed("steps_computation_mask")),
    "SCM_COMPUTE_BINS": Rule(lambda text, given: {"scm_compute_bins": text.split(",")} if _has_bins(given) else {}),
    "SCM_CACHE_BINS": Rule(lambda text, given: {"scm_cache_bins": text.split(",")} if _has_bins(given) else {}),
    "*": _UNUSED,
}


def _has_bins(given: Options) -> bool:
    return {"SCM_COMPUTE_BINS", "SCM_CACHE_BINS"} <= given.keys()


def peer_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(environment.items()) if name.startswith(_PREFIXES) and value}


def unread_variables(environment: Mapping[str, str]) -> list[str]:
    """Return a note on the variables that are set, for a command that reads none."""
    return describe_notes(dict.fromkeys(peer_variables(environment), "this command reads no variables, so give flags"))


def is_cache_setting(name: str) -> bool:
    return name.startswith(_CACHE) and name != _ENABLED


def has_block_cache(options: Options) -> bool:
    """Return whether the options turn the block cache on with the servers' settings, and not with cache-dit's file."""
    is_on = options.get("cache_backend") in ("cache_dit", "cache-dit") or options.get("cache_config") is not None
    return is_on and options.get("cache_dit_config") is None


class Variables:
    """Options with the variables applied beneath them: an option that is given always wins."""

    def __init__(self, options: Options, variables: Mapping[str, str]) -> None:
        self.values: dict[str, Any] = dict(options)
        self.errors: list[RequestError] = []
        self.reports: list[str] = []  # lines that say what the variables did
        self.unused: dict[str, str] = {}  # why each of these has no effect
        self._cache_variables: list[str] = []
        self._apply({name: v for name, v in variables.items() if not is_cache_setting(name)})
        self._apply_cache_settings({name: value for name, value in variables.items() if is_cache_setting(name)})
        if self._cache_variables:
            settings = json.dumps(self.values.get("cache_config") or {}, default=str)
            self.reports.append(f"{', '.join(self._cache_variables)}: the block cache is on, with {settings}")
        self.reports += describe_notes(self.unused)

    def _apply(self, variables: Mapping[str, str]) -> None:
        given = {name for name, value in self.values.items() if value is not None}
        overridden = {"DIFFUSION_ATTENTION_BACKEND": given & {"attention_backend"}}
        overridden |= dict.fromkeys(
            (_ENABLED, "DIFFUSION_CACHE_BACKEND", "DIFFUSION_CACHE_ADAPTER"), given & _OTHER_METHODS
        )
        for name, winners in overridden.items():
            if winners and name in variables and not equals(variables[name], False):
                self.unused[name] = f"{min(winners)} is given, and overrides it"
        found = translate({name: value for name, value in variables.items() if not overridden.get(name)}, _RULES)
        self._take(found)
        self.values |= found.values
        for field, name in found.origins.items():
            if field == "cache_backend":
                self._cache_variables.append(name)
            else:
                self.reports.append(f"{name}: {field} is {found.values[field]}")

    def _apply_cache_settings(self, variables: Mapping[str, str]) -> None:
        """Merge cache_config over SGLang's cache_dit_params, and those over the variables, if the cache is on."""
        values = self.values
        params, config = values.pop("cache_dit_params", None), values.get("cache_config")
        if not has_block_cache(values) or not isinstance(config, Mapping | None):
            if params:
                self.unused["cache_dit_params"] = "they count only with enable_cache_dit"
            return
        second = self._settings({name: value for name, value in variables.items() if name.startswith(_SECOND)}, _SECOND)
        first = self._settings({n: v for n, v in variables.items() if not n.startswith(_SECOND)}, _CACHE)
        if not (first or second or params is not None):
            return
        for field, given in (("cache_dit_params", params), ("cache_config", config)):
            try:
                if not isinstance(given, Mapping | None):
                    raise RequestError("should be a map of the block cache's settings")
                layer = canonical_settings(given or {})
                layer_second = canonical_settings(layer.pop("secondary", {}))
            except RequestError as error:
                self.errors.append(RequestError(str(error), field))
                values.pop("cache_config", None)
                return
            # What is given for both transformers also overrides a variable for the second.
            first, second = _without(first, layer) | layer, _without(second, layer | layer_second) | layer_second
        values["cache_config"] = first | ({"secondary": second} if second else {})

    def _settings(self, variables: Mapping[str, str], prefix: str) -> dict[str, object]:
        """Return the settings that the variables with this prefix give, with their proper types."""
        given = {name.removeprefix(prefix): value for name, value in variables.items() if name.startswith(prefix)}
        found = translate(given, _SETTINGS)
        invalid = list(errors_in(BlockSettings, found.values))
        found.errors += [RequestError(error.reason, found.origins.get(error.field or "", "*")) for error in invalid]
        self._take(found, prefix)
        self._cache_variables += [prefix + name for name in found.origins.values()]
        return {} if invalid else BlockSettings.parse(found.values).model_dump(exclude_unset=True)

    def _take(self, found: Translation, prefix: str = "") -> None:
        self.errors += [RequestError(error.reason, f"{prefix}{error.field}") for error in found.errors]
        self.unused |= {prefix + name: note for name, note in found.notes.items()}


def _without(settings: dict[str, object], over: Options) -> dict[str, object]:
    """Return the settings that `over` does not replace. Any form of a mask replaces any other."""
    replaced = {*over, *(MASK_KEYS if MASK_KEYS & over.keys() else ())}
    return {key: value for key, value in settings.items() if key not in replaced}
