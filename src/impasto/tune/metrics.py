"""The metrics that score an output against its full run. A higher score is closer."""

from typing import ClassVar

from impasto.tune.tracks import Tracks
from impasto.utils.psnr import psnr

IDENTICAL_DB = 100.0


class Metric:
    """A way to compare two outputs."""

    name: ClassVar[str]  # the value of `--metric`
    title: ClassVar[str]

    def score(self, output: Tracks, reference: Tracks) -> float:
        raise NotImplementedError

    def decibels(self, score: float) -> float:
        """Return a score as -10 log10 of an error, where independent errors add. That is at most IDENTICAL_DB."""
        raise NotImplementedError

    def text(self, score: float) -> str:
        """Return a score as it is printed, with its unit."""
        raise NotImplementedError


class PSNR(Metric):
    """The PSNR of the worse track, in dB."""

    name, title = "psnr", "PSNR"

    def score(self, output: Tracks, reference: Tracks) -> float:
        return min(IDENTICAL_DB, *(psnr(output[name], expected) for name, expected in reference.items()))

    def decibels(self, score: float) -> float:
        return score

    def text(self, score: float) -> str:
        return f"{score:.1f} dB"
