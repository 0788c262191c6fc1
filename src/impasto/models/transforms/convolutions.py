"""The transform for `int8_convolutions`."""

import math
import warnings

import torch

from impasto.compilation.int8.convolution import INT8, Convolution, autotune_convolution, quantize_convolution
from impasto.errors import ImpastoWarning, RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import Role, require_role, skeleton
from impasto.models.model import Model, ModelTransform

_FIELD = "int8_convolutions"
_ROLES: dict[str | None, tuple[Role, ...]] = {
    None: (),
    "denoiser": ("denoiser",),
    "vae": ("VAE",),
    "all": ("denoiser", "VAE"),
}
_MIN_CHANNELS = 32  # which leaves out the first and last layers: they are small, and the most sensitive to rounding


class Int8Convolutions(ModelTransform):
    """Quantizes the convolutions of the denoisers or the VAEs' decoders, for each shape where that is faster."""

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
                faster = [layer for layer in _convolutions(module, role) if autotune_convolution(layer).chosen == INT8]
                for layer in faster:
                    quantize_convolution(layer)
                if not faster:
                    cause = f"no convolution of the {name} is faster in int8 on this CPU"
                    warnings.warn(f"{_FIELD}: {cause}, so none is quantized", ImpastoWarning, 1)


def _convolutions(module: torch.nn.Module, role: Role) -> list[Convolution]:
    part = getattr(module, "decoder", module) if role == "VAE" else module
    return [layer for layer in part.modules() if isinstance(layer, Convolution) and _is_supported(layer)]


def _is_supported(layer: Convolution) -> bool:
    """A 1 x 1 convolution would gain little, and mostly carries the residual stream, whose range is the widest."""
    is_plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    is_large = min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS and math.prod(layer.kernel_size) > 1
    return is_plain and is_large and "weight" in layer._parameters and layer.stride != layer.kernel_size
