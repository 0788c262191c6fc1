"""A reference block cache without Impasto: every layer runs, and a cached step replaces the last layer's output."""

from collections import Counter
from contextlib import contextmanager


@contextmanager
def reference_block_cache(layers, mask, denoising):
    """Cache the steps where `mask` is 0. `denoising(kwargs)` returns a call's KV cache (its CFG branch), or None."""
    starts, residuals, steps = {}, {}, Counter()

    def first(layer, args, kwargs, output):
        starts[id(denoising(kwargs))] = output[0]

    def last(layer, args, kwargs, output):
        if not mask or (cache := denoising(kwargs)) is None:
            return output
        branch = id(cache)
        steps[branch] += 1
        if mask[steps[branch] - 1]:
            residuals[branch] = output[0] - starts[branch]
            return output
        return starts[branch] + residuals[branch], *output[1:]

    with (
        layers[0].register_forward_hook(first, with_kwargs=True),
        layers[-1].register_forward_hook(last, with_kwargs=True),
    ):
        yield
