"""Triton kernels for patterns that Inductor compiles poorly. This module is imported only for a GPU."""

import torch
import triton
import triton.language as tl

_HEADS_PER_PROGRAM = 8
_WARPS = 2


@torch.library.custom_op("impasto::norm_and_rotate", mutates_args=())
def norm_and_rotate(
    pieces: list[torch.Tensor], weights: list[torch.Tensor], eps: list[float], cos: torch.Tensor, sin: torch.Tensor
) -> torch.Tensor:
    """Apply RMS norm to each piece, concatenate the pieces along the tokens, and apply RoPE, in one pass.

    Pieces are (batch, tokens, heads, width). `cos` and `sin` have one row for each token of the output.
    """
    output, start = _empty_output(pieces), 0
    batch, total, heads, width = output.shape
    cos, sin = cos.contiguous(), sin.contiguous()
    for piece, weight, epsilon in zip(pieces, weights, eps, strict=True):
        if tokens := piece.shape[1]:
            _norm_and_rotate[tokens * triton.cdiv(heads, _HEADS_PER_PROGRAM), batch](
                piece, weight.contiguous(), cos, sin, output, *piece.stride(), start, total, epsilon,
                heads, width, _HEADS_PER_PROGRAM, num_warps=_WARPS,
            )  # fmt: skip
        start += tokens
    return output


def _empty_output(pieces: list[torch.Tensor], *_: object) -> torch.Tensor:
    batch, _tokens, heads, width = pieces[0].shape
    return pieces[0].new_empty(batch, sum(piece.shape[1] for piece in pieces), heads, width)


norm_and_rotate.register_fake(_empty_output)


@triton.jit  # type: ignore[untyped-decorator]
def _norm_and_rotate(  # type: ignore[no-untyped-def]
    piece, weight, cos, sin, output, per_sample, per_token, per_head, per_value, start, total, eps,
    heads: tl.constexpr, width: tl.constexpr, group: tl.constexpr,
):  # fmt: skip
    groups: tl.constexpr = (heads + group - 1) // group
    sample, token = tl.program_id(1).to(tl.int64), (tl.program_id(0) // groups).to(tl.int64)
    head = (tl.program_id(0) % groups * group + tl.arange(0, group))[:, None]
    value = tl.broadcast_to(tl.arange(0, width)[None, :], (group, width))  # so that all loads share one layout
    source = piece + sample * per_sample + token * per_token + head * per_head + value * per_value
    x = tl.load(source, head < heads, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps) * tl.load(weight + value).to(tl.float32)
    a, b = tl.split(tl.reshape(x, (group, width // 2, 2)))
    rotated = tl.reshape(tl.join(-b, a), (group, width))
    angle = (start + token) * width + value
    x = x * tl.load(cos + angle) + rotated * tl.load(sin + angle)
    tl.store(output + ((sample * total + start + token) * heads + head) * width + value, x, head < heads)
