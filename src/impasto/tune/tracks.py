"""One output as arrays, which is how tuning stores and compares it."""

import numpy as np
from numpy.typing import NDArray

from impasto.result import Result

# "pixels" are bytes, as time x height x width x channels. "samples" are audio, as channels x time.
Tracks = dict[str, NDArray[np.uint8 | np.float32]]


def tracks_of(result: Result) -> Tracks:
    """Return the first output's pixels and audio samples, whichever it has."""
    found: Tracks = {}
    if result.images or result.frames:
        found["pixels"] = result.frames[0] if result.frames else np.asarray(result.images[0].convert("RGB"))[None]
    if result.audio:
        found["samples"] = result.audio[0]
    # safetensors saves an array's memory as it lies, so a transposed one would be scrambled.
    return {name: np.ascontiguousarray(track) for name, track in found.items()}
