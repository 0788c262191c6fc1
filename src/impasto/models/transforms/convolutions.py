"""The transform for `int8_convolutions`."""

import math
import warnings
from collections.abc import Iterable

import torch

from impasto.compilation.int8.convolution import INT8, STOCK, Convolution, autotune_convolution, quantize_convolution
from impasto.errors import ImpastoWarning, RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import Role, require_role, skeleton
from impasto.models.model import Model, ModelTransform
from impasto.models.transforms.quantization import PEFT_FACTORS
from impasto.options import ModelOptions
from impasto.utils.module_paths import matches_any

_FIELD = "int8_convolutions"
_ROLES: dict[str | None, tuple[Role, ...]] = {
    None: (),
    "denoiser": ("denoiser",),
    "vae": ("VAE",),
    "all": ("denoiser", "VAE"),
}
_MIN_CHANNELS = 32  # which leaves out the first and last layers: they are small, and the most sensitive to rounding


class Int8Convolutions(ModelTransform):
    """Quantizes the convolutions of the denoisers or the VAEs' decoders, if that is faster."""

    def check(self, checkpoint: Checkpoint) -> None:
        options, device = checkpoint.options, checkpoint.device
        if options.int8_convolutions and (device is None or device.type != "cpu"):
            cause = "runs only on a CPU, as torch has no such kernel for a GPU"
            raise RequestError(f"{cause}; drop it, and use vae_precision bf16 for a faster decode", _FIELD)
        if options.int8_convolutions and options.parallel_fields:
            raise RequestError(f"would choose for each rank apart; drop it, or {options.parallel_fields[0]}", _FIELD)
        for role in _ROLES[options.int8_convolutions]:
            for name in require_role(checkpoint, role, _FIELD):
                if (module := skeleton(checkpoint, name)) is not None and not _convolutions(module, role):
                    raise RequestError(f"the {name} has no convolutions that it applies to; leave that out", _FIELD)

    def apply(self, model: Model) -> None:
        for role in _ROLES[model.options.int8_convolutions]:
            modules = model.held_in_role(role)
            modules |= {"tiny decoder": model.tiny_decoder} if role == "VAE" and model.tiny_decoder else {}
            for name, module in modules.items():
                layers = convolutions_for(model.options, module, role).values()
                faster = _all_if_faster(layers)
                for layer in faster:
                    quantize_convolution(layer)
                if layers and not faster:
                    cause = f"the convolutions of the {name} are no faster in int8 on this CPU"
                    warnings.warn(f"{_FIELD}: {cause}, so none is quantized", ImpastoWarning, 1)


def convolutions_for(options: ModelOptions, module: torch.nn.Module, role: Role) -> dict[str, Convolution]:
    """Return the convolutions of a component that the options ask to quantize, by path."""
    layers = _convolutions(module, role) if role in _ROLES[options.int8_convolutions] else {}
    ignored = options.quantization_ignored_layers if role == "denoiser" else None
    return {path: layer for path, layer in layers.items() if not matches_any(path, [*(ignored or ()), *PEFT_FACTORS])}


def _all_if_faster(layers: Iterable[Convolution]) -> list[Convolution]:
    """Return all the layers whose int8 kernel is correct, or none if together they are no faster with it.

    A choice for each shape would change the output between starts, since some shapes are about as fast either way.
    """
    results = {layer: result for layer in layers if INT8 in (result := autotune_convolution(layer)).seconds}
    is_faster = sum(result.seconds[STOCK] - result.seconds[INT8] for result in results.values()) > 0
    for result in results.values():
        result.excluded = {STOCK if is_faster else INT8}
    return list(results) if is_faster else []


def _convolutions(module: torch.nn.Module, role: Role) -> dict[str, Convolution]:
    part = getattr(module, "decoder", module) if role == "VAE" else module
    return {path: m for path, m in part.named_modules() if isinstance(m, Convolution) and _is_supported(m)}


def _is_supported(layer: Convolution) -> bool:
    """A 1 x 1 convolution would gain little, and mostly carries the residual stream, whose range is the widest."""
    is_plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    is_large = min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS and math.prod(layer.kernel_size) > 1
    return is_plain and is_large and "weight" in layer._parameters and layer.stride != layer.kernel_size
