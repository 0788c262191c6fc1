"""Mono audio as float32 arrays."""

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]


def resample(samples: Samples, rate: int, new_rate: int) -> Samples:
    """With a low-pass filter, so that high notes do not fold down into the range of speech."""
    samples = np.array(samples, np.float32)
    if rate == new_rate or not len(samples):
        return samples
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler("flt", "mono", new_rate)
    return joined([part.to_ndarray()[0] for part in resampler.resample(frame) + resampler.resample(None)])


def joined(pieces: list[Samples]) -> Samples:
    return np.concatenate([np.zeros(0, np.float32), *pieces], dtype=np.float32)
