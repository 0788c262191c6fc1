"""Resizes decoded images and frames, or turns them into tensors, for the pipelines that take nothing else."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from impasto.media.budget import budget
from impasto.models.sampling.media_arguments import MediaArgument

_ALL_AXES = "BTHWC"


def in_layout(value: object, argument: MediaArgument, output_size: tuple[int, int] | None) -> object:
    """Return a value with its PIL images resized or as tensors, if the argument needs that. The rest stays as it is."""
    size = output_size if argument.form.has_output_size else None
    if not argument.form.layout:
        return resized(value, size) if size else value
    if isinstance(value, Image.Image):
        return _as_tensor([value], argument, size)
    if not isinstance(value, list) or not value:
        return value
    if "T" in argument.form.layout and all(isinstance(frame, Image.Image) for frame in value):
        return _as_tensor(value, argument, size)
    return [in_layout(item, argument, output_size) for item in value]


def resized(value: object, size: tuple[int, int]) -> object:
    """Resize images as diffusers' image processor does."""
    if isinstance(value, list):
        return [resized(item, size) for item in value]
    if not isinstance(value, Image.Image) or value.size == size:
        return value
    budget().spend(4 * max(0, size[0] * size[1] - value.width * value.height), "width")  # it replaces the original
    return value.resize(size, Image.Resampling.LANCZOS)


def _as_tensor(frames: Sequence[Image.Image], argument: MediaArgument, size: tuple[int, int] | None) -> torch.Tensor:
    layout, size = argument.form.layout or _ALL_AXES, size or frames[0].size
    mode = "L" if argument.kind.startswith("mask") or "C" not in layout else "RGB"
    budget().spend(4 * len(frames) * size[0] * size[1] * len(mode), "width")
    pixels = np.stack([np.atleast_3d(np.asarray(resized(frame.convert(mode), size))) for frame in frames])
    axes = [_ALL_AXES.index(axis) for axis in layout]
    unused = [axis for axis in range(len(_ALL_AXES)) if axis not in axes]  # each has a length of 1
    tensor = torch.from_numpy(pixels)[None].permute(*axes, *unused).flatten(len(axes) - 1)
    return tensor.contiguous().float().div_(255)
