"""Every patch of a private diffusers name that parallelism needs. A test fails when diffusers changes one of them.

diffusers' sequence parallelism lacks ring attention on torch's own kernels. For lengths that do not divide evenly, it
also lacks masks, a ring of Ulysses groups, and an all-gather that gloo can do.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from diffusers.hooks import context_parallel
from diffusers.models import attention_dispatch as dispatch
from torch import Tensor

Attention = Callable[..., Tensor]


@contextmanager
def allow_tensor_parallel_on(device_type: str) -> Iterator[None]:
    """diffusers does not list the CPU as supported, although torch's own layers, which do the work, run there."""
    from diffusers.hooks import tensor_parallel

    supported, tensor_parallel._SUPPORTED_TP_DEVICES = tensor_parallel._SUPPORTED_TP_DEVICES, (device_type,)
    try:
        yield
    finally:
        tensor_parallel._SUPPORTED_TP_DEVICES = supported


@functools.cache
def patch_attention() -> None:
    """Patch diffusers for the rest of the process. Calls that are not divided reach none of these functions."""
    context_parallel._all_gather_anything = _gather
    dispatch._native_attention_forward_op = functools.partial(_attend, dispatch._native_attention_forward_op)
    dispatch._templated_unified_attention = _ring_of_groups
    divided = dispatch._templated_context_parallel_attention
    # The ranks tell one another their lengths, which no graph can hold. The rest of a block is still compiled.
    dispatch._templated_context_parallel_attention = torch.compiler.disable(functools.partial(_with_mask, divided))


def _attend(stock: Attention, context: object, *args: Any, **kwargs: object) -> object:
    """Return the log-sum-exps too if asked. Ring attention needs them, and torch's public function hides them."""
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


def _with_mask(
    divided: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *settings: object,
    **ops: Any,
) -> object:
    """diffusers' ring takes no mask, and its Ulysses misplaces one if a rank before the last has a short shard."""
    if mask is None:
        return divided(query, key, value, mask, *settings, **ops)
    config = ops["_parallel_config"]
    ranks = config.context_parallel_config
    group = ranks._flattened_mesh.get_group()
    if mask.shape[-1] == key.shape[1]:
        mask = _gather(mask, -1, group)
    if ranks.ring_degree == 1:
        return divided(query, key, value, mask, *settings, **ops)
    key, value = _gather(key, 1, group), _gather(value, 1, group)  # as its ring does too, before its first round
    return ops["forward_op"](None, query, key, value, mask, *settings, _save_ctx=False, _parallel_config=config)


def _gather(tensor: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    """gloo gathers only parts of one size, so the short ones are padded."""
    from diffusers.models._modeling_parallel import gather_size_by_comm  # a worker's diffusers may be older

    sizes = gather_size_by_comm(tensor.shape[dim], group)
    padded = tensor.new_zeros(*tensor.shape[:dim], max(sizes), *tensor.shape[dim:][1:])
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def _ring_of_groups(*args: object) -> object:
    """Run Ulysses attention inside each group, and ring attention between the groups."""
    *arguments, attend, backward, config = args

    def ring(context: object, *traded: object, **_: object) -> object:
        return dispatch.TemplatedRingAnythingAttention.apply(*traded, attend, backward, config)

    return dispatch.TemplatedUlyssesAnythingAttention.apply(*arguments, ring, backward, config)
