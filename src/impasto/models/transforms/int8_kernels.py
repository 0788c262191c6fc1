"""The transform that gives int8 linear layers the fastest kernels for their shapes."""

import itertools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from impasto.models.components import role_of
from impasto.models.formats.stored import INT8
from impasto.models.memory.offload import offloads, streams
from impasto.models.model import Model, ModelTransform

if TYPE_CHECKING:
    from impasto.models.formats.quantized import QuantizedLinear

MIN_WEIGHTS = 2**18  # in a smaller layer, the time goes to calling the kernels


class Int8Kernels(ModelTransform):
    """Autotunes the int8 layers that quantize their inputs, whether an option or a file made them so.

    The quantizer is chosen in any mode, as that takes a second. The speed mode also chooses the denoiser's matmuls.
    """

    def apply(self, model: Model) -> None:
        options = model.options
        for name, module in model.held.items():
            is_denoiser = role_of(name, type(module)) == "denoiser"
            tunes_matmul = is_denoiser and options.performance_mode == "speed"
            if not (layers := _int8_layers(module.modules())):
                continue
            for layer in layers:
                if layer.in_features * layer.out_features >= MIN_WEIGHTS:
                    _choose_kernels(layer, model.device, tunes_matmul)
            is_resident = not (offloads(options, "denoiser") or streams(options, "denoiser"))
            if is_denoiser and is_resident and options.compiling_option and model.device.type == "cuda":
                for parent in module.modules():
                    store_siblings_together(parent)


def store_siblings_together(parent: torch.nn.Module) -> None:
    """Put the weights of a module's int8 layers in one buffer, so that a compiled graph fuses them with no copy."""
    from impasto.models.formats.quantized import frozen

    for _, group in itertools.groupby(_int8_layers(parent.children()), lambda layer: layer.in_features):
        if len(siblings := list(group)) > 1:
            buffer = torch.cat([layer.codes for layer in siblings])
            for layer, codes in zip(siblings, buffer.split([layer.out_features for layer in siblings]), strict=True):
                layer.codes = frozen(codes)


def _choose_kernels(layer: "QuantizedLinear", device: torch.device, tunes_matmul: bool) -> None:
    from impasto.compilation.int8 import autotune  # comfy-kitchen is imported only when it is needed
    from impasto.compilation.int8.linear import Kernels

    shape, group = (layer.out_features, layer.in_features), layer.rotation_group
    if device.type == "cpu":
        has_openmp = sys.platform == "linux"
        native = has_openmp and autotune.autotune_quantizer(shape[1], group, layer.dtype).chosen == autotune.NATIVE
        layer.use_kernels(Kernels(autotune.autotune_cpu_matmul(*shape).chosen if tunes_matmul else None, native))
    elif device.type == "cuda" and tunes_matmul:
        layer.use_kernels(Kernels(autotune.autotune_gpu_matmul(*shape, group, layer.dtype, device).chosen))


def _int8_layers(modules: Iterable[Any]) -> list["QuantizedLinear"]:
    return [m for m in modules if getattr(m, "quantizes_input", False) and getattr(m, "format", None) == INT8]
