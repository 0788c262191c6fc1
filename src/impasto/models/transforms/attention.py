"""The transform for `attention_backend`, which sets a backend of diffusers or checks one of comfy-kitchen."""

import warnings

import diffusers
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch.nn.functional import scaled_dot_product_attention

from impasto.errors import ImpastoWarning, ModelError, RequestError, one_line, suggestion
from impasto.models.attention.settings import INT8, SPARSE, AttentionKernels, SparseSettings, kernels_of
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import require_role, skeleton
from impasto.models.devices import DTYPES
from impasto.models.model import Model, ModelTransform
from impasto.options import ModelOptions

_FIELD = "attention_backend"
_DEFAULT = "native"
# The names that other servers use.
_ALIASES = {"torch_sdpa": _DEFAULT, "sdpa": _DEFAULT, "fa": "flash", "flash_attn": "flash", "sage_attn": "sage"}
_MAX_KERNEL_ERROR = 0.1  # relative; int8 explains a few hundredths, and a broken kernel gives about 1


class AttentionBackend(ModelTransform):
    """Sets `attention_backend` on every denoiser. comfy-kitchen's change no module, as each run applies them."""

    def check(self, checkpoint: Checkpoint) -> None:
        backend, kernels = backend_of(checkpoint.options), kernels_of(checkpoint.options)
        if backend is None:
            return
        for name in require_role(checkpoint, "denoiser", _FIELD):
            if not kernels and (denoiser := skeleton(checkpoint, name)) is not None:
                _set_backend(denoiser, backend)

    def prepare(self, model: Model) -> None:
        if kernels := kernels_of(model.options):
            _try_kernels(kernels, model.device, DTYPES[model.precision])
        elif backend := backend_of(model.options):
            _try_backend(backend, model.device, DTYPES[model.precision])

    def apply(self, model: Model) -> None:
        if (backend := backend_of(model.options)) and not kernels_of(model.options):
            for denoiser in model.held_in_role("denoiser").values():
                _set_backend(denoiser, backend)


def backend_of(options: ModelOptions) -> str | None:
    """Return the canonical name of the backend in the options, and refuse an unknown or untrusted one."""
    if options.attention_backend is None:
        return None
    name = options.attention_backend.lower()
    name = _ALIASES.get(name, name)
    known = [SPARSE, INT8, *(backend.value for backend in AttentionBackendName)]
    if name not in known:
        hint = suggestion(name, known, f"the backends are {', '.join(known)}")
        raise RequestError(f"there is no backend {name}; {hint}", _FIELD)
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


def _try_kernels(kernels: AttentionKernels, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a kernel of comfy-kitchen that the device lacks, or that is far from torch's attention on a small call."""
    from impasto.models.attention.kernels import int8_attention, is_available, sparse_attention

    query, key, value = torch.randn(3, 1, 2, 256, 128, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    expected, trials = scaled_dot_product_attention(query, key, value).float(), {}
    if kernels.sparse:  # with a threshold so low that every block is exact
        trials[SPARSE] = lambda: sparse_attention(query, key, value, None, SparseSettings.parse({"tau": -100}), 0)
    if kernels.int8:
        trials[INT8] = lambda: int8_attention(query, key, value, None, None)
    for backend, trial in trials.items():
        if not is_available(backend, device):
            cause = f"{backend} does not run on {device} (it needs an NVIDIA GPU from Turing on, and torch for CUDA 13)"
            raise RequestError(f"{cause}; choose another, or drop it", _FIELD)
        if not (trial() - expected).norm() <= _MAX_KERNEL_ERROR * expected.norm():
            raise ModelError(f"{backend} gives wrong values on {device}; choose another {_FIELD}, or drop it")
    if device.type != "cuda":
        cause = f"on {device}, {SPARSE} runs in its reference form, which is slower than dense attention"
        warnings.warn(f"{_FIELD}: {cause}; use it only to judge fidelity", ImpastoWarning, 1)


def _set_backend(denoiser: diffusers.ModelMixin, backend: str) -> None:
    if not any(hasattr(vars(module).get("processor"), "_attention_backend") for module in denoiser.modules()):
        if backend == _DEFAULT:
            return  # such layers already call torch's own attention
        cause = f"{type(denoiser).__name__} always calls torch's own attention"
        raise RequestError(f"{cause}; drop it, or use {SPARSE} or {INT8}", _FIELD)
    try:
        denoiser.set_attention_backend(backend)
    except Exception as error:
        cause = f"{backend} is not usable ({one_line(error, 300)})"
        raise RequestError(f"{cause}; install it, or choose another", _FIELD) from error
