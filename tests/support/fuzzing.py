"""Hypothesis strategies for bad input. No text here is a hub id or a URL."""

import copy
import math
from contextlib import contextmanager

import hypothesis.strategies as st

from impasto import RequestError

NUMBERS = [0, 1, 2, -1, 16, 0.0, 0.5, 1e-320, 1e308, 2**31, 2**63 - 1, 2**64, 10**400, math.nan, math.inf]
WORDS = ["", " ", "a", "b", "0", "1e3", "none", "auto", "slow", ".", "~nobody", "a\nb", "\0", "\udcff", "猫", "x" * 300]
SCALARS = st.sampled_from([None, True, False, *NUMBERS, *WORDS])


def any_value(keys=WORDS, leaves=SCALARS):
    """A strategy for scalars, and for small nested lists and maps of them with these `keys`."""

    def nest(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*keys, 1]), inner, max_size=2)

    return leaves | st.recursive(leaves, nest, max_leaves=4)


@st.composite
def damaged(draw, document, values):
    """Draw a copy of a dict with one or two values replaced or removed, at any depth."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        holder = document
        while holder:
            key = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
            if isinstance(holder[key], dict | list) and holder[key] and draw(st.integers(0, 3)):
                holder = holder[key]
                continue
            if draw(st.integers(0, 5)):
                holder[key] = draw(values)
            else:
                del holder[key]
            break
    return document


@st.composite
def corrupted(draw, data, pieces):
    """Draw `data` with a few slices replaced by some of `pieces`."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.sampled_from(pieces)) + data[start + draw(st.sampled_from([0, 0, 1, 4, 999])) :]
    return data


@contextmanager
def taken_or_refused():
    """Allow the block to succeed, or to raise a RequestError of one short line that can be printed and sent."""
    try:
        yield
    except RequestError as error:
        assert len(str(error).encode()) < 5000 and "\n" not in str(error), str(error)
