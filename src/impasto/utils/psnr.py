"""Peak signal-to-noise ratio."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def psnr(output: NDArray[Any], reference: NDArray[Any]) -> float:
    """Return the PSNR in dB, which is infinite for equal arrays.

    The peak of bytes is 255. That of other values is the reference's own, or quiet audio would score high.
    """
    peak = 255.0 if reference.dtype == np.uint8 else float(np.abs(reference).max())
    # A slice at a time, as a video is large in floating point.
    slices = zip(output, reference, strict=True)
    error = float(np.mean([np.square(ours.astype(np.float32) - theirs).mean() for ours, theirs in slices]))
    return 10 * math.log10(max(peak**2, 1e-30)) - 10 * math.log10(error) if error else math.inf
