"""What diffusers' sequence parallelism lacks: a ring on torch's own kernels and, for lengths that do not divide, masks,
a ring of Ulysses groups and a gather that gloo can do."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from diffusers.hooks import context_parallel
from diffusers.models import attention_dispatch as dispatch


@functools.cache
def complete_attention() -> None:
    """Calls that are not divided reach none of these functions."""
    context_parallel._all_gather_anything = _gather
    dispatch._native_attention_forward_op = functools.partial(_attend, dispatch._native_attention_forward_op)
    dispatch._templated_unified_attention = _ring_of_groups
    divided = dispatch._templated_context_parallel_attention
    # The ranks tell one another their lengths, which no graph can hold. The rest of a block is still compiled.
    dispatch._templated_context_parallel_attention = torch.compiler.disable(functools.partial(_with_mask, divided))


def _attend(stock: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
    """A ring merges its parts by their log-sum-exps, which torch's public function keeps to itself."""
    *tensors, _, _, _, scale, _, wants_sums = args
    if not wants_sums:
        return stock(context, *args, **kwargs)
    query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
    kernels = torch.ops.aten
    if query.is_cpu:
        output, sums = kernels._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
    elif query.element_size() == 2 and torch.cuda.get_device_capability(query.device)[0] >= 8:
        output, sums, *_ = kernels._scaled_dot_product_flash_attention(query, key, value, scale=scale)
    else:
        output, sums, *_ = kernels._scaled_dot_product_efficient_attention(query, key, value, None, True, scale=scale)
    return output.transpose(1, 2), sums[..., : query.shape[2]].transpose(1, 2)


def _with_mask(divided: Any, query: Any, key: Any, value: Any, mask: Any = None, *settings: Any, **ops: Any) -> Any:
    """diffusers' ring takes no mask, and its Ulysses misplaces one if a rank before the last has a short share."""
    if mask is None:
        return divided(query, key, value, mask, *settings, **ops)
    config = ops["_parallel_config"]
    ranks = config.context_parallel_config
    group = ranks._flattened_mesh.get_group()
    if mask.shape[-1] == key.shape[1]:
        mask = _gather(mask, -1, group)
    if ranks.ring_degree == 1:
        return divided(query, key, value, mask, *settings, **ops)
    key, value = _gather(key, 1, group), _gather(value, 1, group)  # as its ring does too, before the first turn
    return ops["forward_op"](None, query, key, value, mask, *settings, _save_ctx=False, _parallel_config=config)


def _gather(tensor: torch.Tensor, dim: int, group: Any) -> torch.Tensor:
    """gloo gathers only parts of one size, so the short ones are padded."""
    from diffusers.models._modeling_parallel import gather_size_by_comm  # a worker's diffusers may be older

    sizes = gather_size_by_comm(tensor.shape[dim], group)
    padded = tensor.new_zeros(*tensor.shape[:dim], max(sizes), *tensor.shape[dim:][1:])
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def _ring_of_groups(*args: Any) -> Any:
    *arguments, attend, backward, config = args

    def ring(context: Any, *traded: Any, **_: Any) -> Any:
        return dispatch.TemplatedRingAnythingAttention.apply(*traded, attend, backward, config)

    return dispatch.TemplatedUlyssesAnythingAttention.apply(*arguments, ring, backward, config)
