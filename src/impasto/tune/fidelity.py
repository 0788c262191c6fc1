"""Measures how close an output is to that of the full run, and stores the full runs' outputs for that."""

import math
import os
import tempfile
import weakref

import numpy as np
from numpy.typing import NDArray

from impasto.errors import OutputError
from impasto.result import Result
from impasto.utils.files import reason

IDENTICAL_DB = 100.0
Tracks = dict[str, NDArray[np.uint8 | np.float32]]


def tracks(result: Result) -> Tracks:
    """Return the first output's pixels (time x height x width x channels) and audio samples, whichever it has."""
    found: Tracks = {}
    if result.images or result.frames:
        found["pixels"] = result.frames[0] if result.frames else np.asarray(result.images[0].convert("RGB"))[None]
    if result.audio:
        found["samples"] = result.audio[0]
    return found


def psnr(output: Tracks, reference: Tracks) -> float:
    """Return the worse track's PSNR in dB. Audio is measured against its own peak, or a quiet clip would score high."""
    scores = []
    for name, expected in reference.items():
        peak = 255.0 if name == "pixels" else float(np.abs(expected).max())
        # A frame at a time and in floating point: bytes would wrap around.
        parts = zip(output[name], expected, strict=True)
        error = float(np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in parts]))
        scores.append(10 * math.log10(max(peak**2, 1e-30) / error) if error else IDENTICAL_DB)
    return min(IDENTICAL_DB, *scores)


class References:
    """The outputs of the full runs, on disk as each may be a long video. The file is unlinked, so it cannot leak."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[dict[str, int]] = []

    def append(self, tracks: Tracks) -> None:
        starts = {}
        try:
            for name, values in tracks.items():
                starts[name] = self._file.seek(0, os.SEEK_END)
                np.save(self._file, values)
        except OSError as error:
            remedy = "free some space, or set TMPDIR to another place"
            raise OutputError(
                f"cannot keep a full run in {tempfile.gettempdir()} ({reason(error)}); {remedy}"
            ) from error
        self._starts.append(starts)

    def __getitem__(self, number: int) -> Tracks:
        tracks = {}
        for name, start in self._starts[number].items():
            self._file.seek(start)
            tracks[name] = np.load(self._file)
        return tracks
