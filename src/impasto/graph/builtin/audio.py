"""Resampling and joining mono float32 audio."""

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]


def resample(samples: Samples, rate: int, new_rate: int) -> Samples:
    """Resample with a low-pass filter, so that high frequencies do not alias into the range of speech."""
    samples = np.array(samples, np.float32)
    if rate == new_rate or not len(samples):
        return samples
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler("flt", "mono", new_rate)
    return concatenate_audio([part.to_ndarray()[0] for part in resampler.resample(frame) + resampler.resample(None)])


def concatenate_audio(chunks: list[Samples]) -> Samples:
    return np.concatenate([np.zeros(0, np.float32), *chunks], dtype=np.float32)
