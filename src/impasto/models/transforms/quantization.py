"""The ways to keep a denoiser's weights in fewer bits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import diffusers
import torch

from impasto.errors import RequestError
from impasto.extras import cure_for
from impasto.models.checkpoint import Checkpoint
from impasto.models.transforms import fp8
from impasto.models.transforms.base import ModelTransform
from impasto.options import ModelOptions

if TYPE_CHECKING:
    from impasto.models.model import Model

_FIELD = "quantization"


@dataclass(frozen=True)
class Method:
    """It works while diffusers loads the weights, or on a loaded denoiser, or either way."""

    package: str
    while_loading: Callable[[torch.dtype], Any] | None = None  # gives diffusers' quantization_config
    afterwards: Callable[[str, Any, torch.device], None] | None = None
    check: Callable[[Checkpoint, torch.device], None] | None = None
    width: float = 1  # in bytes, of a value


class Quantization(ModelTransform):
    """Applies `quantization`, unless loading has done it."""

    def apply(self, model: "Model") -> None:
        for name, denoiser in model.held_in_role("denoiser").items():
            quantize_loaded(name, denoiser, model.options, model.device)


def check_quantization(checkpoint: Checkpoint, denoisers: dict[str, Any], device: torch.device) -> None:
    if (method := method_of(checkpoint.options)) is None:
        return
    if cure := cure_for("quant", method.package):
        raise RequestError(f"needs {method.package}; {cure}", _FIELD)
    for name in denoisers:
        if "quantization_config" in checkpoint.config_of(name):
            raise RequestError(f"the {name} of {checkpoint.name} is quantized already; drop it", _FIELD)
    if method.check:
        method.check(checkpoint, device)


def method_of(options: ModelOptions) -> Method | None:
    return _METHODS[options.quantization] if options.quantization else None


def quantize_loaded(name: str, denoiser: Any, options: ModelOptions, device: torch.device) -> None:
    """Unless loading has done it. Given a quantizer, the single-file loader takes its file for quantized already."""
    method = method_of(options)
    if method and method.afterwards and (options.transformer_weights_path or not method.while_loading):
        method.afterwards(name, denoiser, device)


def _weight_only(scheme_name: str) -> Method:
    def scheme() -> Any:
        import torchao.quantization

        # Or it changes float32 products for the whole process.
        return getattr(torchao.quantization, scheme_name)(set_inductor_config=False)

    def afterwards(name: str, denoiser: Any, device: torch.device) -> None:
        from torchao.quantization import quantize_

        delicate = set(denoiser._keep_in_fp32_modules or ())

        def wanted(layer: Any, path: str) -> bool:
            return isinstance(layer, torch.nn.Linear) and delicate.isdisjoint(path.split("."))

        quantize_(denoiser, scheme(), wanted)

    return Method("torchao", lambda dtype: diffusers.TorchAoConfig(scheme()), afterwards)


def _check_bitsandbytes(checkpoint: Checkpoint, device: torch.device) -> None:
    options, name = checkpoint.options, checkpoint.options.quantization
    if options.dit_cpu_offload or options.dit_layerwise_offload:
        raise RequestError(f"{name} weights cannot be offloaded; use int8 or fp8", _FIELD)
    if options.transformer_weights_path:
        raise RequestError(f"{name} does not apply to transformer_weights_path; use int8 or fp8", _FIELD)
    if device.type != "cuda":
        raise RequestError(f"{name} needs a CUDA GPU, and the device is {device}; use int8", _FIELD)


def _nf4(dtype: torch.dtype) -> Any:
    return diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


_bitsandbytes = functools.partial(Method, "bitsandbytes", check=_check_bitsandbytes)
_METHODS = {
    "int8": _weight_only("Int8WeightOnlyConfig"),
    "fp8": _weight_only("Float8WeightOnlyConfig"),
    fp8.METHOD: Method("torchao", afterwards=fp8.quantize, check=fp8.check),
    "bnb-8bit": _bitsandbytes(lambda dtype: diffusers.BitsAndBytesConfig(load_in_8bit=True)),
    "bnb-4bit": _bitsandbytes(_nf4, width=0.5625),  # 4 bits, and a scale for each 64
}
