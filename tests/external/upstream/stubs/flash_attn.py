"""The one function of flash-attn that Bagel calls, for one sequence, in plain torch."""

import torch


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
    assert len(cu_seqlens_q) == len(cu_seqlens_k) == 2
    mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if causal else None
    heads_first = [tensor.transpose(0, 1)[None].float() for tensor in (q, k, v)]
    with torch.autocast("cpu", enabled=False):
        output = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    return output[0].transpose(0, 1).to(q.dtype).contiguous()
