"""The size of an edit: it keeps the shape of its input, or has the size that was asked for."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from impasto.errors import RequestError
from impasto.models.sampling.arguments import Draft
from impasto.models.sampling.checks import check_multiple
from impasto.models.sampling.layouts import resized
from impasto.models.sampling.sizing import Size, default_size, has_fixed_size, resizes_input, size_step, sizing_of
from impasto.request import MAX_SIDE

FROM_INPUT = "the shape of the input"  # a source of defaults
SIDES = ("width", "height")

# The arguments that the output lines up with. The first that is given sets the shape.
_SHAPED = (
    *("pose_video", "image", "video", "cond_image", "conditions"),
    *("control_image", "control_video", "conditioning_frames"),
)
_RESIZED = ("image", "mask_image", "control_image")
_OWN_AREA = 0.25, 1.5  # an input between these shares of the usual area keeps its own size
_SAME_SHAPE = 0.03  # aspect ratios this close count as one, as 832 x 480 does as 16:9
_SHAPE_OVER_AREA = 12  # in rounding, how much worse an error in the aspect ratio is than one in the area


def set_aside_size(draft: Draft) -> dict[str, int]:
    """Remove and return the size that a request asks of a pipeline which takes it only through its input."""
    if not resizes_input(draft.signature):
        return {}
    return {side: draft.values.pop(side) for side in SIDES if side in draft.values}


def fit_size(draft: Draft, arguments: dict[str, Any], sources: dict[str, str], is_capped: bool) -> list[str]:
    """Set an edit's size in the draft and the arguments, note in `sources` what was derived, and return warnings.

    `is_capped` says that a default size is also the largest area to run.
    """
    signature, values, sizing = draft.signature, draft.values, sizing_of(draft.signature)
    name = next((name for name in _SHAPED if arguments.get(name) is not None), "")
    asked = {side: values[side] for side in SIDES if side in values and side not in sources}
    if resizes_input(signature) and asked and name and not _is_pil(arguments[name]):
        cause = f"{signature.name} runs at the size of its input, and a tensor or array is not resized"
        raise RequestError(f"{cause}; resize it yourself, and drop this", next(iter(asked)))
    shape = size_of(arguments[name]) or draft.input_size if name else None  # a file may have become a tensor
    # With a crop, the size is that of the repainted part, and the output is the whole input.
    is_settled = any(arguments.get(key) is not None for key in ("latents", "padding_mask_crop"))
    if not (shape and sizing.is_edit and (signature.parameter("height") or asked)) or (is_settled and not asked):
        return []
    if resizes_input(signature):
        for side, value in asked.items():
            check_multiple(side, value, size_step(signature, draft.checkpoint), 0)
    if len(asked) < len(SIDES) and (size := _choose(draft, arguments, shape, asked, is_capped)):
        values |= dict(zip(SIDES, size, strict=True))
        sources |= {side: FROM_INPUT for side in SIDES if side not in asked}
        arguments |= {side: values[side] for side in SIDES if signature.parameter(side)}
    usual = default_size(signature, draft.checkpoint) or shape
    size = values.get("width", usual[0]), values.get("height", usual[1])
    if values.keys() >= {*SIDES}:
        if sizing.needs_resizing:
            arguments |= {key: resized(arguments[key], size) for key in _RESIZED if key in arguments}
        if "max_area" in signature.defaults:  # to which the pipeline would scale any size
            arguments.setdefault("max_area", math.prod(size))
    is_own_choice = len(asked) == len(SIDES) and not sizing.needs_resizing
    if _skew(shape, size) <= _SAME_SHAPE or is_own_choice or not sizing.stretches:
        return []
    remedy = "crop it, or leave out height or width" if len(asked) == len(SIDES) else "crop it to that shape"
    return [f"the input is {shape[0]}x{shape[1]} and the output {size[0]}x{size[1]}, which is another shape; {remedy}"]


def _choose(
    draft: Draft, arguments: Mapping[str, Any], shape: Size, asked: dict[str, int], capped: bool
) -> Size | None:
    """Return the size to run for an input of this shape, or None to leave the size as it is."""
    signature, checkpoint, values = draft.signature, draft.checkpoint, draft.values
    if has_fixed_size(signature, checkpoint):
        return (max(asked.values()),) * 2 if asked and checkpoint.family.swaps_sides else None
    step, aspect = size_step(signature, checkpoint), shape[0] / shape[1]
    if "width" in asked:
        return asked["width"], _on_grid(asked["width"] / aspect, step)
    if "height" in asked:
        return _on_grid(asked["height"] * aspect, step), asked["height"]
    usual = default_size(signature, checkpoint)
    if values.keys() & {*SIDES}:  # a default, from the load options or a preset
        other = usual or (values.get("height", 0), values.get("width", 0))
        usual = values.get("width", other[0]), values.get("height", other[1])
    if usual is None:  # the pipeline follows its input, and would fail on a control image of another size
        control = size_of(arguments.get("control_image")) or shape
        return None if control == shape else (_on_grid(shape[0], step), _on_grid(shape[1], step))
    share = math.prod(shape) / math.prod(usual)
    keeps_size = _OWN_AREA[0] <= share <= (1 if capped else _OWN_AREA[1])
    fits_grid = not (shape[0] % step or shape[1] % step)
    if _skew(shape, usual) <= (1e-3 if keeps_size and fits_grid else _SAME_SHAPE):
        return None
    size = _largest_within(math.prod(shape if keeps_size else usual), shape, step)
    if _skew(shape, size) > _SAME_SHAPE and not capped:  # the grid is too coarse for that area
        return _largest_within(int(math.prod(usual) * _OWN_AREA[1]), shape, step)
    return size


def _largest_within(area: int, shape: Size, step: int) -> Size:
    """Return the size on the grid that is closest to a shape and an area, and does not exceed the area."""
    heights = range(step, min(area // step, MAX_SIDE) + 1, step)
    widths = {height: min(height * shape[0] / shape[1], area // height // step * step) for height in heights}
    return min(
        ((_on_grid(width, step), height) for height, width in widths.items()),
        key=lambda size: _SHAPE_OVER_AREA * _skew(shape, size) + math.log(area / math.prod(size)),
        default=(step, step),
    )


def _on_grid(side: float, step: int) -> int:
    return min(max(1, round(side / step)), MAX_SIDE // step) * step


def _skew(one: Size, other: Size) -> float:
    """Return the relative difference between two aspect ratios."""
    return abs(math.log(one[0] * other[1] / (one[1] * other[0])))


def size_of(value: object) -> Size | None:
    """Return the size of an image, a video, a condition that holds one, or the first of a list. Latents have none."""
    if isinstance(value, Image.Image):
        return value.size
    if isinstance(value, list | tuple):
        return size_of(value[0]) if value else None
    if isinstance(value, np.ndarray):
        return (value.shape[-2], value.shape[-3]) if value.ndim >= 3 and value.shape[-1] == 3 and value.size else None
    if isinstance(value, torch.Tensor):
        is_rgb = value.ndim >= 3 and value.shape[-3] == 3 and (value.ndim < 5 or value.shape[1] not in (4, 16))
        return (value.shape[-1], value.shape[-2]) if is_rgb and value.numel() else None
    held = (getattr(value, name, None) for name in ("image", "video", "frames"))
    return next((size_of(each) for each in held if each is not None), None)


def _is_pil(value: object) -> bool:
    return all(map(_is_pil, value)) if isinstance(value, list | tuple) else isinstance(value, Image.Image)
