"""The table of features that `impasto check` tests. This module must not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# PSNR floors in dB. For comparison, the demo model gives 30 with one block's weights in place of another's, and 12
# with quantization scales that are off by a factor of two.
SAME, ROUNDED, LOSSY, COARSE = 50, 38, 33, 28


@dataclass(frozen=True)
class Feature:
    """A feature to test: the trial that tests it, and the options that the trial uses."""

    floor: int  # the lowest PSNR that passes, in dB
    trial: str = "generate"  # the name of a method of `Trials`
    load: Mapping[str, Any] = field(default_factory=dict)
    request: Mapping[str, Any] = field(default_factory=dict)
    slow: bool = False  # it compiles or starts processes, so --quick leaves it out
    file_format: Literal["int8", "fp8", "nvfp4"] = "int8"  # for the `quantized_file` trial


@dataclass(frozen=True)
class TrialResult:
    """The result of testing a feature. A feature is skipped if this machine's device or libraries rule it out."""

    result: Literal["ok", "FAILED", "skipped"]
    psnr: float | None = None  # infinite for equal outputs
    note: str = ""


def _loaded(floor: int, slow: bool = False, **load: object) -> Feature:
    return Feature(floor, load=load, slow=slow)


_COMPONENTS = dict(dit_cpu_offload=True, text_encoder_cpu_offload=True, vae_cpu_offload=True)
_LAYERS = dict(dit_layerwise_offload=True, text_encoder_layerwise_offload=True)
_SPARSE = dict(attention_backend="sol_attn", attention_backend_config=dict(min_tokens=1))
_BLOCK_CACHE = dict(residual_diff_threshold=0.25, max_warmup_steps=4, enable_taylorseer=True)

FEATURES = {
    "stock": Feature(ROUNDED, "stock_against_cpu"),
    "fp32": _loaded(SAME, dit_precision="fp32"),
    "bf16": _loaded(SAME, dit_precision="bf16"),
    "fp16": _loaded(SAME, dit_precision="fp16"),
    "device-noise": Feature(SAME, "device_noise"),
    "batching": Feature(ROUNDED, "batch"),
    "speedup": Feature(LOSSY, "skip_work", request=dict(speedup=2)),
    "block-cache": Feature(COARSE, "skip_work", request=dict(cache_config=_BLOCK_CACHE)),
    "lora": Feature(ROUNDED, "lora"),
    "cpu-offload": Feature(SAME, "offload", _COMPONENTS),
    "layerwise-offload": Feature(SAME, "offload", _LAYERS),
    "sleep": Feature(SAME, "sleep"),
    "out-of-memory": Feature(SAME, "out_of_memory"),
    "vae-tiling": Feature(SAME, "vae_tiling", dict(vae_tiling=True), dict(width=96)),
    **{name: _loaded(LOSSY, quantization=name) for name in ("int8", "fp8", "int8-matmul", "fp8-matmul", "bnb-8bit")},
    "bnb-4bit": _loaded(COARSE, quantization="bnb-4bit"),
    "int8-matmul-wide": Feature(40, "wide_int8_layer"),
    "int8-matmul-offload": _loaded(LOSSY, quantization="int8-matmul", dit_layerwise_offload=True),
    "int8-text-encoder": _loaded(LOSSY, text_encoder_quantization="int8-matmul"),
    "int8-file": Feature(LOSSY, "quantized_file", file_format="int8"),
    "fp8-file": Feature(LOSSY, "quantized_file", file_format="fp8"),
    "nvfp4-file": Feature(COARSE, "quantized_file", file_format="nvfp4"),
    "cudnn-attention": _loaded(ROUNDED, attention_backend="_native_cudnn"),
    "flash-attention": _loaded(ROUNDED, attention_backend="flash"),
    "sage-attention": _loaded(LOSSY, attention_backend="sage"),
    "int8-attention": Feature(LOSSY, "approximate_attention", dict(attention_backend="int8_attention")),
    "sparse-attention": Feature(LOSSY, "approximate_attention", _SPARSE),
    "sparse-attention-long": Feature(17, "sparse_kernel"),  # a cosine of 0.99, where comfy-kitchen expects 0.999
    "compile": _loaded(ROUNDED, slow=True, enable_torch_compile=True),
    "speed-mode": _loaded(ROUNDED, slow=True, performance_mode="speed"),
    "cfg-parallel": _loaded(ROUNDED, slow=True, enable_cfg_parallel=True),
    "ring-attention": _loaded(ROUNDED, slow=True, ring_degree=2),
}
