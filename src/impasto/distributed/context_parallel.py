"""Sequence parallelism, by the context-parallel plans of diffusers: each rank computes a shard of the tokens."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from torch.distributed.device_mesh import DeviceMesh

from impasto.distributed.diffusers_patches import patch_attention
from impasto.models.attention.settings import INT8, SPARSE
from impasto.models.families import Family
from impasto.models.lora.layers import wrap_forward
from impasto.utils.tensors import Args, Kwargs

# diffusers logs this for an argument that only some calls give for each token, such as the timestep.
logging.getLogger("diffusers.hooks.context_parallel").addFilter(lambda r: "will not be applied" not in r.getMessage())


def obstacle(denoiser: torch.nn.Module, family: Family, ulysses: int, tensor: int, backend: str | None) -> str | None:
    """Return the reason why the denoiser's sequence cannot be divided in this way, if there is one."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    layers = _attention_layers(denoiser, family)
    if not (layers and _plan(denoiser, family)):
        return f"diffusers has no context-parallel plan for {type(denoiser).__name__}"
    if backend in (SPARSE, INT8) or (
        backend and not _AttentionBackendRegistry._is_context_parallel_available(AttentionBackendName(backend))
    ):
        return f"the attention backend {backend} cannot divide a sequence"
    for heads in {layer.heads // tensor for layer in layers if hasattr(layer, "heads")}:
        padding = -heads % ulysses  # it all falls to the last rank, which must keep a real head
        if padding >= (heads + padding) // ulysses:
            return f"{ulysses} ranks cannot share {heads} attention heads"
    return None


class ContextParallel:
    """Installs the hooks that divide one denoiser's sequence, on one rank."""

    def __init__(self, denoiser: torch.nn.Module, family: Family, mesh: DeviceMesh) -> None:
        from diffusers import ContextParallelConfig, ParallelConfig
        from diffusers.hooks.context_parallel import apply_context_parallel

        patch_attention()
        self.tokens = 0  # that this rank had in the last call
        self._alone = mesh["alone"]
        config = self._config = ContextParallelConfig(mesh["ring"].size(), mesh["ulysses"].size())
        config.ring_anything = config.ulysses_anything = True  # any length, so that no requested size has to change
        config.setup(mesh.get_rank(), mesh.size(), None, mesh)
        self._parallel = ParallelConfig(config)
        self._processors = [layer.processor for layer in _attention_layers(denoiser, family)]
        self._set_attention_config(self._parallel)
        plan = _plan(denoiser, family)
        for path, layer in denoiser.named_modules():
            if path in plan and isinstance(layer, torch.nn.Linear):
                wrap_forward(layer)  # a LoRA adds to this rank's share of the output, before that is gathered
        apply_context_parallel(denoiser, config, plan)
        self._parameters = list(inspect.signature(type(denoiser).forward).parameters.values())[1:]
        self._planned = plan.get("", {})
        denoiser.register_forward_pre_hook(self._add_defaults, with_kwargs=True)
        gathered = next(path for path, entry in plan.items() if not isinstance(entry, dict))
        denoiser.get_submodule(gathered).register_forward_pre_hook(self._count_tokens)

    @contextmanager
    def undivided(self) -> Iterator[None]:
        """Have this rank compute the whole sequence by itself."""
        together, self._config._flattened_mesh = self._config._flattened_mesh, self._alone
        self._set_attention_config(None)
        try:
            yield
        finally:
            self._config._flattened_mesh = together
            self._set_attention_config(self._parallel)

    def _set_attention_config(self, config: object) -> None:
        for processor in self._processors:
            processor._parallel_config = config

    def _add_defaults(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Pass the defaults explicitly, as diffusers' hook fails on a planned argument that the caller leaves out."""
        return args, {p.name: p.default for p in self._parameters[len(args) :] if p.name in self._planned} | kwargs

    def _count_tokens(self, module: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        self.tokens = args[0].shape[:-1].numel()


def _plan(denoiser: torch.nn.Module, family: Family) -> dict[str, Any]:
    """Return diffusers' context-parallel plan, or the family's own where diffusers has none that works."""
    if (own := family.sequence_plan) is None:
        return dict(getattr(denoiser, "_cp_plan", None) or {})
    arguments = {name: ContextParallelInput(1, rank) for name, rank in own.arguments.items()}
    pair = {place: ContextParallelInput(-2, split_output=True) for place in (0, 1)}
    return {"": arguments, **dict.fromkeys(own.rotations, pair), own.gathered: ContextParallelOutput(1)}


def _attention_layers(denoiser: torch.nn.Module, family: Family) -> list[Any]:
    own = family.sequence_plan
    return [
        layer
        for path, layer in denoiser.named_modules()
        if hasattr(vars(layer).get("processor"), "_parallel_config")
        and (own is None or path.rpartition(".")[2] in own.attention)
    ]
