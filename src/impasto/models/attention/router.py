"""The rules by which each SDPA call of a forward pass goes to `sol_attn`, to `int8_attention` or to torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.nn import Module

from impasto.compilation.intercept import intercept_attention
from impasto.models.attention.kernels import MAX_INT8_WIDTH, int8_attention, sparse_attention, sparse_width
from impasto.models.attention.routes import Routes
from impasto.models.attention.settings import INT8, SPARSE, AttentionKernels, SparseSettings


class AttentionRouter:
    """Handles the SDPA calls of one denoiser call, and records in `routes` where they went."""

    def __init__(self, kernels: AttentionKernels, latent_tokens: int, routes: Routes) -> None:
        """`latent_tokens` counts the latent's tokens over all rows. The rest of a sequence is text or conditioning."""
        self._kernels, self._latent_tokens, self._routes = kernels, latent_tokens, routes
        self._layer = -1  # counts the long self-attention calls, since compiled blocks cannot tell their own number

    @contextmanager
    def applied(self, denoiser: Module) -> Iterator[None]:
        with denoiser.register_forward_pre_hook(self._begin_pass), intercept_attention(self._attend):
            yield

    def _begin_pass(self, *_: object) -> None:
        self._layer = -1  # a call that is autotuned or captured makes several forward passes

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
    ) -> Tensor | None:
        sparse = self._kernels.sparse
        if sparse and self._accepts(SPARSE, self._why_not_sparse(sparse, query, key, value, mask)):
            return sparse_attention(query, key, value, scale, sparse, self._sink_tokens(sparse, query))
        if self._kernels.int8 and self._accepts(INT8, _why_not_int8(query, key, value)):
            return int8_attention(query, key, value, mask, scale)
        return None

    def _accepts(self, backend: str, obstacle: str | None) -> bool:
        if obstacle:
            self._routes.declined.add((backend, obstacle))
        else:
            self._routes.ran.add(backend)
        return not obstacle

    def _why_not_sparse(
        self, settings: SparseSettings, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> str | None:
        _, _, tokens, width = query.shape
        if tokens < settings.min_tokens:
            return f"fewer tokens than min_tokens ({settings.min_tokens})"
        if key.shape[2] != tokens:
            return "keys from another sequence"
        self._layer += 1
        if self._layer in settings.dense_layers:
            return "its layer in dense_layers"
        if mask is not None:
            return "a mask"
        if sparse_width(width, query.device) is None:
            return f"heads {width} wide"
        sinks = self._sink_tokens(settings, query)
        if sinks * (2 if settings.sink_start is None else 1) >= tokens:
            return "only sink tokens"
        if (settings.sink_start or 0) + sinks > tokens:
            return "too few tokens for sink_start"
        return _why_irregular(query, key, value)

    def _sink_tokens(self, settings: SparseSettings, query: Tensor) -> int:
        rows, _, tokens, _ = query.shape
        return max(0, tokens - self._latent_tokens // rows) if settings.sink_tokens is None else settings.sink_tokens


def _why_not_int8(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    return f"heads {query.shape[3]} wide" if query.shape[3] > MAX_INT8_WIDTH else _why_irregular(query, key, value)


def _why_irregular(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    """SDPA also takes broadcast or empty tensors, and values of another width. The kernels do not."""
    is_regular = key.shape == value.shape and key.shape[0] == query.shape[0] and query.numel() and key.numel()
    return None if is_regular and query.shape[1] % key.shape[1] == 0 else "keys or values of an irregular shape"
