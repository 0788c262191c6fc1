"""Choosing one of diffusers' attention backends."""

from typing import TYPE_CHECKING, Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

from impasto.errors import RequestError, one_line, suggestion
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for, skeleton
from impasto.models.transforms.base import ModelTransform
from impasto.options import ModelOptions

if TYPE_CHECKING:
    from impasto.models.model import Model

_FIELD = "attention_backend"
_DEFAULT = "native"
# As other servers spell them.
_SPELLINGS = {"torch_sdpa": _DEFAULT, "sdpa": _DEFAULT, "fa": "flash", "flash_attn": "flash", "sage_attn": "sage"}


class AttentionBackend(ModelTransform):
    """Sets `attention_backend` on every denoiser."""

    def check(self, checkpoint: Checkpoint) -> None:
        if (backend := backend_of(checkpoint.options)) is None:
            return
        if not (denoisers := parts_for(checkpoint, "denoiser")):
            raise RequestError(f"{checkpoint.name} has no denoiser; drop it", _FIELD)
        for name in denoisers:
            if (shape := skeleton(checkpoint, name)) is not None:
                set_attention(shape, backend)

    def apply(self, model: "Model") -> None:
        if backend := backend_of(model.options):
            for denoiser in model.held_in_role("denoiser").values():
                set_attention(denoiser, backend)


def backend_of(options: ModelOptions) -> str | None:
    if options.attention_backend is None:
        return None
    name = options.attention_backend.lower()
    name = _SPELLINGS.get(name, name)
    known = [backend.value for backend in AttentionBackendName]
    if name not in known:
        hint = suggestion(name, known, f"the backends are {', '.join(known)}")
        raise RequestError(f"diffusers has no backend {name}; {hint}", _FIELD)
    if name.endswith("_hub") and not options.trust_remote_code:
        raise RequestError(f"{name} downloads a kernel and runs it; pass --trust-remote-code to allow that", _FIELD)
    return name


def try_attention(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    """Most backends take only some devices and precisions, and say so only when they are called."""
    tokens = torch.zeros(1, 128, 2, 64, device=device, dtype=dtype)
    try:
        dispatch_attention_fn(tokens, tokens, tokens, backend=AttentionBackendName(backend))
    except Exception as error:
        cause = f"{backend} does not run on {device} in {dtype} ({one_line(error, 200)})"
        raise RequestError(f"{cause}; choose another, or drop it", _FIELD) from error


def set_attention(denoiser: Any, backend: str) -> None:
    if not any(hasattr(vars(module).get("processor"), "_attention_backend") for module in denoiser.modules()):
        if backend == _DEFAULT:
            return  # which is what such layers call
        raise RequestError(f"{type(denoiser).__name__} always calls torch's own attention; drop it", _FIELD)
    try:
        denoiser.set_attention_backend(backend)
    except Exception as error:
        cause = f"{backend} is not usable ({one_line(error, 300)})"
        raise RequestError(f"{cause}; install it, or choose another", _FIELD) from error
