"""Loading transformers models for a stage, and bounding their KV cache."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

from impasto.errors import ImpastoWarning, ModelError, RequestError
from impasto.models import sources
from impasto.models.devices import DTYPES, choose_device, default_precision
from impasto.options import Precision


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn errors from loading `name` into one-line errors, and hide progress bars."""
    transformers.logging.disable_progress_bar()
    with sources.loading(name, is_local=os.path.exists(name)):
        yield


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Suppress transformers' expected warnings, such as about unused weights that another stage holds."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def load_model(
    model_class: type[PreTrainedModel], name: str, device: str, precision: Precision | None, **options: object
) -> PreTrainedModel:
    target = choose_device(str(device))
    if precision is not None and precision not in DTYPES:
        raise RequestError(f"should be one of {', '.join(DTYPES)}, not {precision}", "precision")
    if target.type == "cpu" and torch.cuda.device_count():
        remedy = "to use the GPU, give its stage one with ROLE_gpu"
        warnings.warn(f"{name} is loading on the CPU; {remedy}", ImpastoWarning, stacklevel=1)
    dtype = DTYPES[precision or default_precision(target, weight_bytes=0)]
    with loading(name), quiet_transformers():
        model, report = model_class.from_pretrained(
            name, dtype=dtype, device_map=target, trust_remote_code=False, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise ModelError(f"{name} lacks {len(missing)} weights, such as {missing[0]}; check its files")
    return model.eval().requires_grad_(False)


def cache_keyword(model: PreTrainedModel) -> str:
    """Return the name of `forward`'s KV cache argument, which transformers renamed within version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def kv_cache_capacity(model: PreTrainedModel, config: PretrainedConfig, fraction: float | None) -> float:
    """Return how many tokens of KV cache fit beside the weights in `fraction` of the device's memory."""
    if fraction is None:
        return float("inf")
    device = model.device
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    weights = model.get_memory_footprint()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    bytes_per_token = 2 * config.num_hidden_layers * kv_heads * head_dim * model.dtype.itemsize
    allowed = fraction * total
    if allowed - weights < 64 * bytes_per_token:
        sizes = f"allows {allowed / 2**20:.0f} MB, and the weights take {weights / 2**20:.0f} MB"
        raise RequestError(f"{sizes}, which leaves too little for the KV cache; raise it", "mem_fraction_static")
    return float((allowed - weights) // bytes_per_token)
