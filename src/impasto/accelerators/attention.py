"""The accelerator that applies `sol_attn` or `int8_attention` to a run."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from impasto.accelerators.base import Accelerator, DenoiserInput, SamplingLoop
from impasto.models.attention.routes import Routes, routes_of, routing_key
from impasto.models.attention.settings import INT8, SPARSE, AttentionKernels, kernels_of
from impasto.models.checkpoint import Checkpoint
from impasto.request import Request

_DENSE_SHARE = 0.2  # of the steps, unless dense_steps is given; the first ones decide the layout of the output


class ApproximateAttention(Accelerator):
    """Chooses the attention kernels of each denoiser call, and warns if one that was asked for never ran.

    Every run of a model that was loaded with one of these backends has it. A request may change `sol_attn`'s settings.
    """

    name = SPARSE

    def __init__(self, kernels: AttentionKernels) -> None:
        self._kernels = kernels
        self._dense_steps = kernels.sparse.dense_steps if kernels.sparse else 0  # None until the steps are known
        self._last_step = -1  # of those that called the denoiser
        self._routes = Routes()

    @classmethod
    def from_request(cls, request: Request, checkpoint: Checkpoint) -> Self | None:
        kernels = kernels_of(checkpoint.options, (request.accelerators or {}).get(cls.name))
        return cls(kernels) if kernels else None

    def begin_loop(self, loop: SamplingLoop) -> None:
        if self._dense_steps is None:
            self._dense_steps = math.ceil(_DENSE_SHARE * len(loop.noise_levels))

    def denoise(self, call: DenoiserInput, proceed: Callable[[DenoiserInput], object]) -> object:
        self._last_step = call.step
        kernels = replace(self._kernels, sparse=None) if self._is_dense(call.step) else self._kernels
        output = proceed(replace(call, attention=kernels))
        routes = routes_of(call.denoiser, routing_key(kernels, call.args, call.kwargs))
        self._routes.ran |= routes.ran
        self._routes.declined |= routes.declined
        return output

    def warnings(self, steps: int) -> list[str]:
        if self._last_step < 0:  # another process has the denoiser
            return []
        asked = {SPARSE: self._kernels.sparse is not None, INT8: self._kernels.int8}
        unused = [backend for backend in asked if asked[backend] and backend not in self._routes.ran]
        return [f"attention_backend: {backend} never ran, as {self._why_unused(backend)}" for backend in unused]

    def _is_dense(self, step: int) -> bool:
        return self._dense_steps is None or step < self._dense_steps

    def _why_unused(self, backend: str) -> str:
        if backend == SPARSE and self._is_dense(self._last_step):
            return "no step was computed after the dense_steps"
        if reasons := sorted(reason for name, reason in self._routes.declined if name == backend):
            return f"each attention call had {', or '.join(reasons)}"
        return "it was offered no call of torch's scaled_dot_product_attention"
