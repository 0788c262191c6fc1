"""The settings of the attention backends from comfy-kitchen."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from impasto.errors import RequestError
from impasto.options import ModelOptions
from impasto.utils.schema import Float, Int, Schema

SPARSE, INT8 = "sol_attn", "int8_attention"


def _expand_ranges(value: object) -> object:
    """Read SGLang's forms of a list of layers: one number, or text such as "0,1,47-49"."""
    if not isinstance(value, int | str):
        return value
    ranges = [re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part) for part in str(value).replace(",", " ").split()]
    layers = [range(int(found[1]), int(found[2] or found[1]) + 1) if found else () for found in ranges]
    if not all(layers):
        raise ValueError(f"should be numbers and ranges, such as 0,1,47-49, not {str(value)[:50]!r}")
    return sorted({layer for each in layers for layer in each})


class SparseSettings(Schema):
    """The settings of `sol_attn`. docs/reference/attention.md describes them."""

    tau: Float = Field(1.0, ge=-100, le=100)
    topk_ratio: Float | None = Field(None, gt=0, lt=1)
    min_tokens: Int = Field(12288, ge=1)
    dense_steps: Int | None = Field(None, ge=0)
    dense_layers: Annotated[tuple[Annotated[Int, Field(ge=0)], ...], BeforeValidator(_expand_ranges)] = (0, 1)
    dense_backend: Literal["torch_sdpa", "fa", "int8_attention"] = "torch_sdpa"  # torch picks flash attention itself
    sink_tokens: Int | None = Field(None, ge=0)
    sink_start: Int | None = Field(None, ge=0)
    # SGLang's keys, with the only values that describe comfy-kitchen's kernel.
    thresh_type: Literal["diag"] = "diag"
    kv_splits: Literal["auto"] = "auto"


@dataclass(frozen=True)
class AttentionKernels:
    """The kernels that one denoiser call may use. Each SDPA call goes to the first that takes it, or else to torch."""

    sparse: SparseSettings | None = None
    int8: bool = False


def kernels_of(options: ModelOptions, overrides: Mapping[str, object] | None = None) -> AttentionKernels | None:
    """Return the kernels that the options ask for, or None for a backend of diffusers. `overrides` are a request's."""
    backend = (options.attention_backend or "").lower()
    if backend != SPARSE:
        if options.attention_backend_config:
            raise RequestError(f"only {SPARSE} has settings; drop it", "attention_backend_config")
        if overrides is not None:
            raise RequestError(f"{SPARSE} needs a model loaded with --attention-backend {SPARSE}", "accelerators")
        return AttentionKernels(int8=True) if backend == INT8 else None
    try:
        settings = SparseSettings.parse({**(options.attention_backend_config or {}), **(overrides or {})})
        if "dense_backend" in (overrides or {}):
            raise RequestError("is chosen when loading; drop it", "dense_backend")
    except RequestError as error:
        if overrides:
            raise RequestError(f"{SPARSE}: {error}", "accelerators") from None
        raise RequestError(str(error), "attention_backend_config") from None
    return AttentionKernels(settings, settings.dense_backend == INT8)
