"""Loading transformers models for a stage, and fitting their KV cache into memory."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers

from impasto.errors import ImpastoWarning, ModelError, RequestError
from impasto.models import sources
from impasto.models.devices import DTYPES, choose_device, default_precision
from impasto.options import Precision


@contextmanager
def loading(name: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    with sources.loading(name, is_local=os.path.exists(name)):
        yield


@contextmanager
def hushed() -> Iterator[None]:
    """For warnings that are no news to the user, such as the weights that another stage holds."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def load(kind: Any, name: str, device: str, precision: Precision | None, **options: Any) -> Any:
    place = choose_device(str(device))
    if precision is not None and precision not in DTYPES:
        raise RequestError(f"should be one of {', '.join(DTYPES)}, not {precision}", "precision")
    if place.type == "cpu" and torch.cuda.device_count():
        cure = "to use the GPU, give its stage one with ROLE_gpu"
        warnings.warn(f"{name} is loading on the CPU; {cure}", ImpastoWarning, stacklevel=1)
    dtype = DTYPES[precision or default_precision(place, weight_bytes=0)]
    with loading(name), hushed():
        model, report = kind.from_pretrained(
            name, dtype=dtype, device_map=place, trust_remote_code=False, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise ModelError(f"{name} lacks {len(missing)} weights, such as {missing[0]}; check its files")
    return model.eval().requires_grad_(False)


def cache_keyword(model: Any) -> str:
    """transformers renamed this argument within version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def cache_capacity(model: Any, config: Any, fraction: float | None) -> float:
    """How many tokens of KV cache fit beside the weights in this share of the device's memory."""
    if fraction is None:
        return float("inf")
    device = model.device
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    weights = model.get_memory_footprint()
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * heads * head * model.dtype.itemsize
    allowed = fraction * total
    if allowed - weights < 64 * per_token:
        sizes = f"allows {allowed / 2**20:.0f} MB, and the weights take {weights / 2**20:.0f} MB"
        raise RequestError(f"{sizes}, which leaves no room for a reply; raise it", "mem_fraction_static")
    return float((allowed - weights) // per_token)
