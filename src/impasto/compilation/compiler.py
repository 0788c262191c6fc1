"""torch.compile with Impasto's rewrites, and a cache that outlives the process."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from impasto.compilation.rewrites import rewrite

# Graphs for one block class, over all engines of the process. Past its limit, which is 8, torch runs uncompiled.
_MAX_GRAPHS = 128


def compiled(forward: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    """Graphs are built at the first call, on the thread that called this."""
    _configure()
    optimized = torch.compile(forward, dynamic=dynamic, backend=_backend)

    @functools.wraps(forward)
    def without_views(*args: Any, **kwargs: Any) -> Any:
        # A graph for a view does not serve a copy, and which of the two a block gets depends on its batch.
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        return optimized(*args, **kwargs)

    return without_views


@contextmanager
def replacing(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """`forward` alone, so that offload's hooks stay outside."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own


def _configure() -> None:
    import torch._dynamo
    import torch.fx.experimental._config as shapes
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_GRAPHS)
    torch._dynamo.config.specialize_float = True  # or each norm's epsilon is made a tensor at every call
    shapes.use_duck_shape = False  # or sizes that happen to be equal in the warm-up would have to stay equal
    # torch's own choice, which it writes there on import, is a folder that a restart empties.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "impasto", "compiled")
        if os.access(next(parent for parent in (folder, *folder.parents) if parent.exists()), os.W_OK):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    rewrite(graph)
    return build(graph, inputs)


def build(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches={"size_asserts": False})  # the guards have checked the sizes
