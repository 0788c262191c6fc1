"""An oracle for `speedup`, made of a stock pipeline."""

import itertools

import numpy as np


def forecast_in(pipe, computed, scale):
    """Make a transformer with two CFG calls a step compute only these steps, and extend a damped line at the others.

    Return a list that collects the share of the slope that each skipped call kept.
    """
    forward, calls, outputs, shares = pipe.transformer.forward, itertools.count(), ([], []), []

    def forecast(*args, **kwargs):
        step, branch = divmod(next(calls), 2)
        if step in computed:
            outputs[branch].append(forward(*args, **kwargs)[0])
        own, share = outputs[branch], 1
        if step in computed or len(own) == 1:
            return (own[-1],)
        if len(own) > 2:
            guided = [(u + scale * (c - u)).double().numpy().ravel() for c, u in zip(*outputs, strict=True)]
            before, after = np.diff(guided[-3:], axis=0)
            share = np.interp(before @ after / np.linalg.norm(before) / np.linalg.norm(after), [-0.5, 0], [0, 1])
        shares.append(share)
        old, new = computed[len(own) - 2 : len(own)]
        return (own[-1] + (own[-1] - own[-2]) * share * (step - new) / (new - old),)

    pipe.transformer.forward = forecast
    return shares
