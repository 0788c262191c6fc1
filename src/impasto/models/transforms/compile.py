"""The transform for `enable_torch_compile`."""

from weakref import WeakSet

import torch

from impasto.compilation.compiler import compile_forward
from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import require_role
from impasto.models.model import Model, ModelTransform
from impasto.utils.blocks import repeated_blocks

_FIELD = "enable_torch_compile"
_COMPILED: WeakSet[torch.nn.Module] = WeakSet()


class Compile(ModelTransform):
    """Compiles each denoiser by blocks, or whole if it declares none. The speed mode does its own compiling."""

    def check(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.options.enable_torch_compile:
            return
        for name, model_class in require_role(checkpoint, "denoiser", _FIELD).items():
            if checkpoint.options.dit_layerwise_offload and not getattr(model_class, "_repeated_blocks", None):
                cause = f"the {name} declares no repeated blocks, so it compiles whole"
                remedy = "drop one, or use dit_cpu_offload"
                raise RequestError(f"{cause}, which rules out dit_layerwise_offload; {remedy}", _FIELD)

    def apply(self, model: Model) -> None:
        if model.options.enable_torch_compile and model.options.performance_mode != "speed":
            for denoiser in model.held_in_role("denoiser").values():
                # Only `forward`, so that offload's hooks stay uncompiled. Dynamic, since the prompt's length is part
                # of the shape in some models, and so that a result does not depend on earlier requests' sizes.
                for module in repeated_blocks(denoiser) or [denoiser]:
                    vars(module)["forward"] = compile_forward(module.forward, dynamic=True)
                _COMPILED.add(denoiser)


def is_compiled(denoiser: torch.nn.Module) -> bool:
    return denoiser in _COMPILED


def compiles_whole(denoiser: torch.nn.Module) -> bool:
    """Whether the denoiser is compiled as one graph, so that nothing can be inserted between its blocks."""
    return is_compiled(denoiser) and not repeated_blocks(denoiser)
