"""comfy-kitchen's kernels for normalization and RoPE, with the arguments that diffusers' patterns have.

The functions take tensors or FX proxies. Tokens are (batch, tokens, heads, width), and tables (1, tokens, 1, width).
"""

import torch
from torch import Tensor

from impasto.utils.kitchen import has_gpu_kernels

__all__ = ["adaln", "has_gpu_kernels", "norm_and_rotate", "rms_adaln", "rotate"]

_ops = torch.ops.comfy_kitchen


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    output: Tensor = _ops.apply_rope1.default(x.contiguous(), _matrices(cos, sin))
    return output


def norm_and_rotate(pieces: list[Tensor], weights: list[Tensor], eps: list[float], cos: Tensor, sin: Tensor) -> Tensor:
    matrices, start, outputs = _matrices(cos, sin), 0, []
    for piece, weight, epsilon in zip(pieces, weights, eps, strict=True):
        outputs.append(_ops.rms_rope1.default(piece, matrices.narrow(1, start, piece.shape[1]), weight, epsilon))
        start = start + piece.shape[1]
    return torch.cat(outputs, 1) if outputs[1:] else outputs[0]


def adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    # Its output is always contiguous, but it tells the compiler that the output has the strides of `x`.
    output: Tensor = _ops.adaln.default(x.contiguous(), scale, shift, eps)
    return output


def rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    output: Tensor = _ops.rms_adaln.default(x.contiguous(), scale, shift, eps)
    return output


def _matrices(cos: Tensor, sin: Tensor) -> Tensor:
    """Return the 2 x 2 rotation matrix of each pair of channels."""
    entries = [cos[..., 0::2], -sin[..., 0::2], sin[..., 1::2], cos[..., 1::2]]
    return torch.unflatten(torch.stack(entries, -1), -1, (2, 2))
