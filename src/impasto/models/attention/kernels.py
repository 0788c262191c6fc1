"""comfy-kitchen's attention kernels, behind SDPA's conventions: tensors are (batch, heads, tokens, width)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from impasto.models.attention.settings import INT8, SparseSettings
from impasto.utils.kitchen import comfy_kitchen, has_gpu_kernels

MAX_INT8_WIDTH = 256
_BLOCK = 64  # tokens
_EAGER_WIDTH = 128  # the only head width that the eager form of sol_attn takes
_WIDTHS = range(32, 257, 32)


def is_available(backend: str, device: torch.device) -> bool:
    """Whether the backend can run on the device. Only `sol_attn` has an eager form, which a GPU is never given."""
    if device.type != "cuda":
        return backend != INT8
    check = comfy_kitchen.int8_attention_is_available if backend == INT8 else comfy_kitchen.sol_attn_is_available
    return has_gpu_kernels() and bool(check(device))


def sparse_width(width: int, device: torch.device) -> int | None:
    """Return the narrowest head width that `sol_attn` is built for and that holds `width`, if there is one."""
    if device.type != "cuda":
        return _EAGER_WIDTH if width <= _EAGER_WIDTH else None
    return next((each for each in _WIDTHS if each >= width and comfy_kitchen.sol_attn_is_available(device, each)), None)


def sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, settings: SparseSettings, sink_tokens: int
) -> Tensor:
    """Compute self-attention by `sol_attn`. The sink tokens attend to all, and are attended to by all, exactly."""
    _, heads, _, width = query.shape
    padding = (sparse_width(width, query.device) or width) - width  # zeros change neither the scores nor the routing
    # The kernel takes one range of sinks. If the text may be at either end, a rotation brings both ends together.
    shift = sink_tokens if settings.sink_start is None else 0
    start = settings.sink_start or 0
    sinks = [start // _BLOCK, -(-(start + shift + sink_tokens) // _BLOCK)] if sink_tokens else None

    def prepared(x: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        x = x.bfloat16() if x.is_cuda and x.dtype == torch.float32 else x  # the kernel rounds to int8 anyway
        x = x.repeat_interleave(heads // x.shape[2], 2) if x.shape[2] != heads else x
        x = x.roll(shift, 1) if shift else x
        return (pad(x, (0, padding)) if padding else x).contiguous()

    output: Tensor = comfy_kitchen.sol_attn(
        *map(prepared, (query, key, value)),
        tau=settings.tau,
        topk_ratio=settings.topk_ratio or 0,
        scale=width**-0.5 if scale is None else scale,
        sink_blocks=sinks,
        sink_q=sinks,
    )[..., :width]
    return (output.roll(-shift, 1) if shift else output.contiguous()).to(query.dtype).transpose(1, 2)


def int8_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    tensors = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    output: Tensor = comfy_kitchen.int8_attention(*tensors, scale=scale, attn_mask=mask)
    return output
