"""torch.compile with Impasto's graph rewrites, and with a kernel cache that survives a reboot."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from impasto.compilation.cache import cache_folder
from impasto.compilation.rewrites import rewrite

# The limit for one block class, over all engines of the process. Past its default of 8, torch would run uncompiled.
_MAX_GRAPHS = 128


def compile_forward(forward: Callable[..., object], dynamic: bool | None) -> Callable[..., object]:
    """Return `forward` compiled. Graphs are built at the first call, which must be made on this thread.

    If `dynamic` is None, none is built: a call runs the graphs that exist, or else uncompiled.
    """
    configure()
    optimized = (
        torch._dynamo.run(forward) if dynamic is None else torch.compile(forward, dynamic=dynamic, backend=backend)
    )

    @functools.wraps(forward)
    def without_views(*args: object, **kwargs: object) -> object:
        # Dynamo needs separate graphs for a view and a copy, and which of the two a block gets depends on its batch.
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        return optimized(*args, **kwargs)

    return without_views


@contextmanager
def replace_forwards(forwards: Mapping[torch.nn.Module, Callable[..., object]]) -> Iterator[None]:
    """Temporarily replace each module's `forward`, and not its `__call__`, so that offload's hooks stay uncompiled."""
    members = list(map(vars, forwards))
    before = [each.get("forward") for each in members]
    for each, forward in zip(members, forwards.values(), strict=True):
        each["forward"] = forward
    try:
        yield
    finally:
        for each, own in zip(members, before, strict=True):
            if own is None:
                del each["forward"]
            else:
                each["forward"] = own


def is_disabled() -> bool:
    """Whether the user has turned compiling off, in one of the ways that torch.compile itself obeys."""
    is_eager = torch._dynamo.eval_frame._stance.stance == "force_eager"
    return is_eager or torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def configure() -> None:
    import torch._dynamo
    import torch.fx.experimental._config as shapes
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if torch.__version__ < "2.14" and not torch.cuda.is_available():
        _keep_fake_cuda_guard()
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_GRAPHS)
    torch._dynamo.config.specialize_float = True  # otherwise each norm's epsilon becomes a tensor at every call
    shapes.use_duck_shape = False  # otherwise sizes that happen to be equal in the warm-up must stay equal
    # On import, torch sets this variable to its default, a temporary folder that a reboot empties.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        folder = cache_folder() / "compiled"
        if os.access(next(parent for parent in (folder, *folder.parents) if parent.exists()), os.W_OK):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


@functools.cache
def _keep_fake_cuda_guard() -> None:
    """Have a thread that never ends make the CUDA device guard with which torch traces where there is no GPU.

    Older torch frees it with the first thread that traced, so the next engine's trace crashes (pytorch/pytorch#178950).
    """
    made = threading.Event()

    def make_and_stay() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            made.set()
        threading.Event().wait()

    threading.Thread(target=make_and_stay, name="impasto-cuda-guard", daemon=True).start()
    made.wait()


def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor], **_: object) -> object:
    rewrite(graph)
    return build(graph, inputs)


def build(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> object:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches={"size_asserts": False})  # the guards have checked the sizes
