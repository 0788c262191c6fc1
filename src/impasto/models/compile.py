"""torch.compile for denoisers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.parts import parts_for

_FIELD = "enable_torch_compile"
# Graphs for one block class, over all engines of the process. Past its limit, which is 8, torch runs uncompiled.
_MAX_GRAPHS = 128


def check_compile(checkpoint: Checkpoint) -> None:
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


def compile_denoiser(denoiser: Any) -> None:
    """Graphs are built at the first call, on this thread."""
    import torch._dynamo
    import torch.fx.experimental._config as shapes

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_GRAPHS)
    shapes.use_duck_shape = False  # or sizes that happen to be equal in the warm-up would have to stay equal
    declared = getattr(denoiser, "_repeated_blocks", None) or ()
    blocks = [module for module in denoiser.modules() if type(module).__name__ in declared]
    for module in blocks or [denoiser]:
        # `forward` alone, so that offload's hooks stay outside. Dynamic, since a prompt's length is part of the
        # shape in some models, and so that a result does not depend on the sizes that came before it.
        module.forward = _without_views(torch.compile(module.forward, dynamic=True))
    denoiser._impasto_compiles_whole = not blocks


def _without_views(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A graph for a view does not serve a copy, and which of the two a block gets depends on its batch."""

    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        return forward(*args, **kwargs)

    return wrapper


def is_compiled(denoiser: Any) -> bool:
    return "_impasto_compiles_whole" in vars(denoiser)


def compiles_whole(denoiser: Any) -> bool:
    """Whether it is compiled in one piece, so that nothing may come between its blocks."""
    return bool(getattr(denoiser, "_impasto_compiles_whole", False))
