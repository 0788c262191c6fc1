"""The transform for `enable_torch_compile`, which also gives the speed mode its compiler."""

import json
from weakref import WeakSet

import torch

from impasto.compilation.autotune import Tolerance
from impasto.compilation.cache import digest
from impasto.compilation.compiler import compile_forward
from impasto.compilation.forwards import Compiler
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
        options = model.options
        if not options.compiling_option:
            return
        compiler = model.compiler = Compiler(_cache_key(model), model.device, options.enable_torch_compile)
        for denoiser in model.held_in_role("denoiser").values() if options.performance_mode != "speed" else ():
            # Only `forward`, so that offload's hooks stay uncompiled. Dynamic, since the prompt's length is part
            # of the shape in some models, and so that a result does not depend on earlier requests' sizes.
            modules = repeated_blocks(denoiser) or [denoiser]
            if model.shard:  # ranks exchange tensors inside a block, so none may run an extra call to check a graph
                forwards = {module: compile_forward(module.forward, dynamic=True) for module in modules}
            else:
                forwards = dict(compiler.forwards(modules, True, Tolerance.of(denoiser)))
            for module, forward in forwards.items():
                vars(module)["forward"] = forward
            mark_compiled(denoiser)


def _cache_key(model: Model) -> str:
    """Identify the model in the cache, by its load options and the classes and configs of its denoisers and VAEs."""
    options = model.options.model_dump(exclude={"warmup_request"})
    parts = {}
    for name, module in (model.held_in_role("denoiser") | model.held_in_role("VAE")).items():
        config = {key: value for key, value in getattr(module, "config", {}).items() if not key.startswith("_")}
        parts[name] = type(module).__name__, config
    return digest(json.dumps([options, parts, model.precision, model.vae_precision], sort_keys=True, default=str))


def mark_compiled(denoiser: torch.nn.Module) -> None:
    _COMPILED.add(denoiser)


def is_compiled(denoiser: torch.nn.Module) -> bool:
    return denoiser in _COMPILED


def compiles_whole(denoiser: torch.nn.Module) -> bool:
    """Whether the denoiser is compiled as one graph, so that nothing can be inserted between its blocks."""
    return denoiser._compiled_call_impl is not None or (is_compiled(denoiser) and not repeated_blocks(denoiser))
