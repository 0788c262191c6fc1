"""The metrics that score an output against its full run. A higher score is closer."""

import math
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from impasto.errors import RequestError, suggestion
from impasto.media.formats import OutputKind
from impasto.tune.features import PatchFeatures
from impasto.tune.tracks import Tracks
from impasto.utils.psnr import psnr

IDENTICAL_DB = 100.0
DINOV2_MODEL = "facebook/dinov2-small"
SCORED_FRAMES = 8  # of a video, by DINOv2

# The constants of SSIM (Wang et al., 2004), for values from 0 to 1.
_WINDOW, _SIGMA, _C1, _C2 = 11, 1.5, 0.01**2, 0.03**2


class Metric:
    """A way to compare two outputs."""

    name: ClassVar[str]  # the value of `--metric`
    title: ClassVar[str]
    description: ClassVar[str]  # for a reader of the report
    scores_audio: ClassVar[bool]
    identical: ClassVar[float]  # the score of equal outputs, which is the highest
    model: str | None = None  # the pretrained one that it uses

    def score(self, output: Tracks, reference: Tracks) -> float:
        raise NotImplementedError

    def decibels(self, score: float) -> float:
        """Return a score as -10 log10 of an error, where independent errors add. That is at most IDENTICAL_DB."""
        raise NotImplementedError

    def from_decibels(self, decibels: float) -> float:
        """Return the score that has these decibels."""
        raise NotImplementedError

    def text(self, score: float) -> str:
        """Return a score as it is printed, with its unit."""
        raise NotImplementedError

    def check_floor(self, floor: float) -> None:
        """Refuse a floor that is outside the metric's range."""
        if not 0 < floor <= self.identical:
            limits = f"above 0 and at most {self.identical:g}, which identical outputs score"
            raise RequestError(f"should be {limits} in {self.title}, not {floor:g}", "min_score")


class PSNR(Metric):
    """The PSNR of the worse track, in dB."""

    name, title = "psnr", "PSNR"
    description = "PSNR measures how far each pixel or audio sample is from the full run's. Every 6 dB halves that gap."
    scores_audio, identical = True, IDENTICAL_DB

    def score(self, output: Tracks, reference: Tracks) -> float:
        return min(IDENTICAL_DB, *(psnr(output[name], expected) for name, expected in reference.items()))

    def decibels(self, score: float) -> float:
        return min(score, IDENTICAL_DB)

    def from_decibels(self, decibels: float) -> float:
        return min(decibels, IDENTICAL_DB)

    def text(self, score: float) -> str:
        return f"{score:.1f} dB"


class _Similarity(Metric):
    """A score that is 1 minus an error of the pixels. It leaves out a video's audio."""

    scores_audio, identical = False, 1.0

    def score(self, output: Tracks, reference: Tracks) -> float:
        if "pixels" not in reference:  # not every pipeline declares its kind of output
            raise _needs_pixels(self.name)
        return 1 - self._error(np.asarray(output["pixels"], np.uint8), np.asarray(reference["pixels"], np.uint8))

    def _error(self, frames: NDArray[np.uint8], reference: NDArray[np.uint8]) -> float:
        raise NotImplementedError

    def decibels(self, score: float) -> float:
        return min(-10 * math.log10(1 - score), IDENTICAL_DB) if score < 1 else IDENTICAL_DB

    def from_decibels(self, decibels: float) -> float:
        return 1 - math.pow(10, -decibels / 10) if decibels < IDENTICAL_DB else 1.0

    def text(self, score: float) -> str:
        # Close scores differ only after their leading nines.
        digits = max(3, min(int(self.decibels(score) / 10) + 2, 6)) if score < 1 else 3
        return f"{score:.{digits}f}"


class SSIM(_Similarity):
    """The structural similarity, averaged over the colour channels and all frames."""

    name, title = "ssim", "SSIM"
    description = "SSIM compares the brightness, contrast and texture around each pixel with the full run's."

    def _error(self, frames: NDArray[np.uint8], reference: NDArray[np.uint8]) -> float:
        # A frame at a time, as a video is large in floating point.
        return 1 - float(np.mean([_ssim(*pair) for pair in zip(frames, reference, strict=True)]))


class DINOv2(_Similarity):
    """1 minus the root mean square of the cosine distances between DINOv2's features of corresponding patches.

    The class token misses a change near a border, and the patches' plain mean ranks a shift of a few pixels as worse
    than a small object that was replaced. Squaring weighs the few patches that changed much.
    """

    name, title = "dinov2", "DINOv2 similarity"
    description = (
        "DINOv2 similarity compares what a vision model sees in each part of the image with what it sees in the full "
        "run's. A changed object costs more than a slight shift."
    )

    def __init__(self, model: str = DINOV2_MODEL) -> None:
        self.model = model
        self._features = PatchFeatures(model)

    def _error(self, frames: NDArray[np.uint8], reference: NDArray[np.uint8]) -> float:
        squares = [self._mean_square(frames[index], reference[index]) for index in _sampled_frames(len(reference))]
        return math.sqrt(np.mean(squares))

    def _mean_square(self, frame: NDArray[np.uint8], reference: NDArray[np.uint8]) -> float:
        if np.array_equal(frame, reference):
            return 0.0
        # For unit vectors this is 1 minus the cosine, without the rounding of that subtraction.
        distances = (self._features(frame) - self._features(reference)).square().sum(-1) / 2
        return float(distances.square().mean())


_METRICS: dict[str, type[Metric]] = {metric.name: metric for metric in (PSNR, SSIM, DINOv2)} | {"perceptual": DINOv2}


def metric_named(name: str, model: str | None, kind: OutputKind | None) -> Metric:
    """Return the metric for outputs of this kind, with its model loaded if it has one."""
    if (metric := _METRICS.get(name.lower())) is None:
        remedy = suggestion(name.lower(), _METRICS, "give psnr, ssim or dinov2")
        raise RequestError(f"there is no metric {name!r}; {remedy}", "metric")
    if kind == "sound" and not metric.scores_audio:
        raise _needs_pixels(metric.name)
    if model is None:
        return metric()
    if metric is not DINOv2:
        raise RequestError(f"the metric {metric.name} uses no model; leave this out, or use dinov2", "metric_model")
    return DINOv2(model)


def _needs_pixels(name: str) -> RequestError:
    return RequestError(f"{name} compares images, and this model makes only audio; use psnr", "metric")


def _sampled_frames(count: int) -> list[int]:
    """Return a frame from each equal part of a video. An even stride could always hit the VAE's same phase."""
    random = np.random.default_rng(0)
    return [int(random.choice(part)) for part in np.array_split(np.arange(count), min(count, SCORED_FRAMES))]


def _ssim(frame: NDArray[np.uint8], reference: NDArray[np.uint8]) -> float:
    x, y = (torch.from_numpy(pixels.astype(np.float32)) / 255 for pixels in (frame, reference))
    # In terms of the sum and the difference, so that float32 keeps the small errors of close images.
    both = torch.stack([x + y, x - y]).permute(0, 3, 1, 2)  # channels stay last in memory, which convolves faster
    squared_means = _local_means(both).square()
    variances = _local_means(both.square()) - squared_means
    luminance = 1 - squared_means[1] / (squared_means.mean(0) + _C1)
    structure = 1 - variances[1] / (variances.mean(0) + _C2)
    return float((luminance * structure).mean(dtype=torch.float64))


def _local_means(images: torch.Tensor) -> torch.Tensor:
    """Return the mean in each Gaussian window that fits. The window is cut to a side that is shorter than it."""
    channels = images.shape[1]
    for axis, shape in ((2, (-1, 1)), (3, (1, -1))):
        size = min(_WINDOW, images.shape[axis])
        offsets = torch.arange(size, dtype=images.dtype, device=images.device) - (size - 1) / 2
        window = (-offsets.square() / (2 * _SIGMA**2)).softmax(0).view(shape)
        images = functional.conv2d(images, window.repeat(channels, 1, 1, 1), groups=channels)
    return images
