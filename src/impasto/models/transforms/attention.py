"""The transform for `attention_backend`, which selects one of diffusers' attention backends."""

import diffusers
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

from impasto.errors import RequestError, one_line, suggestion
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import require_role, skeleton
from impasto.models.devices import DTYPES
from impasto.models.model import Model, ModelTransform
from impasto.options import ModelOptions

_FIELD = "attention_backend"
_DEFAULT = "native"
# The names that other servers use.
_ALIASES = {"torch_sdpa": _DEFAULT, "sdpa": _DEFAULT, "fa": "flash", "flash_attn": "flash", "sage_attn": "sage"}


class AttentionBackend(ModelTransform):
    """Sets `attention_backend` on every denoiser."""

    def check(self, checkpoint: Checkpoint) -> None:
        if (backend := backend_of(checkpoint.options)) is None:
            return
        for name in require_role(checkpoint, "denoiser", _FIELD):
            if (denoiser := skeleton(checkpoint, name)) is not None:
                _set_backend(denoiser, backend)

    def prepare(self, model: Model) -> None:
        if backend := backend_of(model.options):
            _try_backend(backend, model.device, DTYPES[model.precision])

    def apply(self, model: Model) -> None:
        if backend := backend_of(model.options):
            for denoiser in model.held_in_role("denoiser").values():
                _set_backend(denoiser, backend)


def backend_of(options: ModelOptions) -> str | None:
    """Return diffusers' name for the backend in the options, and refuse an unknown or untrusted one."""
    if options.attention_backend is None:
        return None
    name = options.attention_backend.lower()
    name = _ALIASES.get(name, name)
    known = [backend.value for backend in AttentionBackendName]
    if name not in known:
        hint = suggestion(name, known, f"the backends are {', '.join(known)}")
        raise RequestError(f"diffusers has no backend {name}; {hint}", _FIELD)
    if name.endswith("_hub") and not options.trust_remote_code:
        raise RequestError(f"{name} downloads a kernel and runs it; pass --trust-remote-code to allow that", _FIELD)
    return name


def _try_backend(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    """Run one small attention: most backends take only some devices and dtypes, and say so only when called."""
    tokens = torch.zeros(1, 128, 2, 64, device=device, dtype=dtype)
    try:
        dispatch_attention_fn(tokens, tokens, tokens, backend=AttentionBackendName(backend))
    except Exception as error:
        cause = f"{backend} does not run on {device} in {dtype} ({one_line(error, 200)})"
        raise RequestError(f"{cause}; choose another, or drop it", _FIELD) from error


def _set_backend(denoiser: diffusers.ModelMixin, backend: str) -> None:
    if not any(hasattr(vars(module).get("processor"), "_attention_backend") for module in denoiser.modules()):
        if backend == _DEFAULT:
            return  # such layers already call torch's own attention
        raise RequestError(f"{type(denoiser).__name__} always calls torch's own attention; drop it", _FIELD)
    try:
        denoiser.set_attention_backend(backend)
    except Exception as error:
        cause = f"{backend} is not usable ({one_line(error, 300)})"
        raise RequestError(f"{cause}; install it, or choose another", _FIELD) from error
