"""How close an output is to the full run's."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.result import Result

IDENTICAL_DB = 100.0
Tracks = dict[str, NDArray[Any]]


def tracks(result: Result) -> Tracks:
    """The first output's pixels (time x height x width x channels) and samples, whichever it has."""
    found: Tracks = {}
    if result.images or result.frames:
        found["pixels"] = result.frames[0] if result.frames else np.asarray(result.images[0].convert("RGB"))[None]
    if result.audio:
        found["samples"] = result.audio[0]
    return found


def psnr(output: Tracks, reference: Tracks) -> float:
    """In dB, of the worse track. Audio is measured against its own peak, so that a quiet clip is not flattered."""
    scores = []
    for name, expected in reference.items():
        peak = 255.0 if name == "pixels" else float(np.abs(expected).max())
        # A frame at a time and in floating point: bytes would wrap around.
        parts = zip(output[name], expected, strict=True)
        error = float(np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in parts]))
        scores.append(10 * math.log10(max(peak**2, 1e-30) / error) if error else IDENTICAL_DB)
    return min(IDENTICAL_DB, *scores)
