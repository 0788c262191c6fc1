"""torch.compile for denoisers."""

from typing import TYPE_CHECKING, Any

from impasto.compilation.compiler import compiled
from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.transforms.base import ModelTransform
from impasto.utils.blocks import repeated_blocks

if TYPE_CHECKING:
    from impasto.models.model import Model

_FIELD = "enable_torch_compile"


class Compile(ModelTransform):
    """Applies `enable_torch_compile`, unless the speed mode does."""

    def check(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.options.enable_torch_compile:
            return
        if not (denoisers := parts_for(checkpoint, "denoiser")):
            raise RequestError(f"{checkpoint.name} has no denoiser; drop it", _FIELD)
        for name, found in denoisers.items():
            if checkpoint.options.dit_layerwise_offload and not getattr(found, "_repeated_blocks", None):
                raise RequestError(
                    f"the {name} declares no repeated blocks, so it compiles whole, which rules out "
                    "dit_layerwise_offload; drop one, or use dit_cpu_offload",
                    _FIELD,
                )

    def apply(self, model: "Model") -> None:
        if model.options.enable_torch_compile and model.options.performance_mode != "speed":
            for denoiser in model.held_in_role("denoiser").values():
                compile_denoiser(denoiser)


def compile_denoiser(denoiser: Any) -> None:
    """Graphs are built at the first call, on this thread."""
    blocks = repeated_blocks(denoiser)
    for module in blocks or [denoiser]:
        # `forward` alone, so that offload's hooks stay outside. Dynamic, since a prompt's length is part of the
        # shape in some models, and so that a result does not depend on the sizes that came before it.
        module.forward = compiled(module.forward, dynamic=True)
    denoiser._impasto_compiles_whole = not blocks


def is_compiled(denoiser: Any) -> bool:
    return "_impasto_compiles_whole" in vars(denoiser)


def compiles_whole(denoiser: Any) -> bool:
    """Whether it is compiled in one piece, so that nothing may come between its blocks."""
    return bool(getattr(denoiser, "_impasto_compiles_whole", False))
