"""The block cache's arithmetic with no Impasto: every layer runs, and a cached step replaces the last one's output."""

from collections import Counter
from contextlib import contextmanager


@contextmanager
def reusing(layers, mask, denoising):
    """`denoising` tells from a layer's keywords which KV cache, and so which branch, it is denoising for, if any."""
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
