"""How a pipeline sizes its output, which no signature tells. It is read from the pipeline's source and configs."""

import inspect
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import diffusers

from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for, skeleton
from impasto.models.controls.pipelines import control_component
from impasto.models.memory.tiling import spatial_ratio
from impasto.models.sampling.signature import Signature

Size = tuple[int, int]  # width and height, as in Pillow

_RATIOS: WeakKeyDictionary[Checkpoint, int | None] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sizing:
    """What a pipeline does with the size of its input image or video."""

    is_edit: bool = False  # the output lines up with the input, which is more than a reference for its content
    chooses_size: bool = False  # given no size, it derives one from the input
    stretches: bool = False  # in an output of another shape, the input is stretched or cropped
    needs_resizing: bool = False  # it runs at the input's size, whatever size it is given


@cache
def sizing_of(signature: Signature) -> Sizing:
    source, call = _sources(signature.pipeline_class)
    if issubclass(signature.pipeline_class, diffusers.ModularPipeline):
        return _modular_sizing(signature)
    starts_from_input = any(map(signature.parameter, ("strength", "mask_path")))
    is_controlled = control_component(signature.pipeline_class) is not None
    if not call or not (starts_from_input or is_controlled or re.search(r"(vae|movq)\.encode\(", source)):
        return Sizing()
    is_upscaler = re.search("Upscal|SuperRes", signature.name)
    keeps_size = re.search(r"image_processor\.preprocess\((image|i)\)|\n +height = image_height", call)
    computes_size = re.search(r"\n +height = (height or )?(image|calculated)_height", call)
    chooses_size = bool(keeps_size or computes_size) or _default_side(signature, "height") is None
    is_reference = (chooses_size and not keeps_size) or "max_area" in signature.defaults
    return Sizing(
        is_edit=True,
        chooses_size=chooses_size,
        stretches=is_controlled or "strength" in signature.defaults or not is_reference,
        needs_resizing=bool(keeps_size) and not is_upscaler and "max_area" not in signature.defaults,
    )


def resizes_input(signature: Signature) -> bool:
    """Whether a pipeline has no `height` and `width`, and the engine delivers a size by resizing its input."""
    return not signature.parameter("height") and sizing_of(signature).needs_resizing


def default_size(signature: Signature, checkpoint: Checkpoint) -> Size | None:
    """Return the size that a pipeline makes when it is given none, if that is known and is not its input's."""
    config, ratio, sides = _denoiser_config(checkpoint), _vae_ratio(checkpoint), []
    for side in ("width", "height"):
        default = None if sizing_of(signature).chooses_size else _default_side(signature, side)
        if isinstance(default, str):
            fixed = re.search(rf"self\.{default} = (\d+)", _sources(signature.pipeline_class)[0])
            latents = int(fixed[1]) if fixed else config.get(default.removeprefix("default_"))
            default = latents * ratio if isinstance(latents, int) and ratio else None
        sides.append(default)
    width, height = sides
    return (width, height) if width and height else None


def upscale_factor(signature: Signature, checkpoint: Checkpoint) -> int:
    """Return how many times longer an upscaler makes each side of its input, or 1 for any other pipeline."""
    if re.search("LatentUps", signature.name):
        return 2
    if re.search("Upscal|SuperRes", signature.name) and not signature.parameter("height"):
        return _vae_ratio(checkpoint) or 4  # its latents have the input's size
    return 1


def has_fixed_size(signature: Signature, checkpoint: Checkpoint) -> bool:
    """Whether a pipeline would fail at a size that follows its input."""
    if checkpoint.family.swaps_sides and signature.parameter("strength"):
        return True
    return bool(_denoiser_config(checkpoint).get("use_learned_positional_embeddings"))


def size_step(signature: Signature, checkpoint: Checkpoint) -> int:
    """Return a number whose multiples the pipeline runs as they are, as a height or width."""
    source, ratio = _sources(signature.pipeline_class)[0], _vae_ratio(checkpoint) or 8
    patch = _denoiser_config(checkpoint).get("patch_size") or 1
    patch = patch[-1] if isinstance(patch, list | tuple) else patch
    steps = [ratio * patch, ratio * 2 if "vae_scale_factor * 2" in source else 1, checkpoint.family.edit_step]
    steps.append(checkpoint.family.size_step * (2 if checkpoint.two_stages else 1))
    # Checks and roundings, such as `height % (self.vae_scale_factor * 2)` and `height // 16 * 16`.
    for rule in re.findall(r"\bheight (?:%|//(?= \d+\)? \*)) (\d+|\([\w. *]+\))", source):
        factors = [term.strip("( )") for term in rule.split("*")]
        known = (int(f) if f.isdigit() else ratio if "vae" in f else patch if "patch" in f else 1 for f in factors)
        steps.append(math.prod(known))
    return math.lcm(*steps)


def _modular_sizing(signature: Signature) -> Sizing:
    """A modular pipeline is taken for an edit only if one of its blocks resizes an image to a default size."""
    resizes = r"\bblock_state\.(image|video)\b", r'height or components\.default_height|"height".*default=\d'
    blocks = _block_sources(signature.pipeline_class)
    is_edit = any(all(re.search(pattern, block) for pattern in resizes) for block in blocks)
    return Sizing(is_edit=is_edit, stretches=is_edit)


def _default_side(signature: Signature, side: str) -> int | str | None:
    """Return a side's default in pixels, or else the name of the setting that holds it in latents."""
    if isinstance(default := signature.defaults.get(side), int):
        return default
    if size := getattr(signature.pipeline_class, "default_size", None):
        return int(size[side])
    first = re.search(rf"\n +(?:\w+, )?{side}(?:, \w+)? = (.*)", _sources(signature.pipeline_class)[1])
    found = first and re.match(rf"(?:{side} or )?(?:(\d+)$|self\.(?:\w+\.config\.)?(\w*sample_\w+) \*)", first[1])
    return (int(found[1]) if found[1] else found[2]) if found else None


@cache
def _sources(pipeline_class: type) -> tuple[str, str]:
    """Return the source of a pipeline's class or blocks, and of its `__call__`."""
    if issubclass(pipeline_class, diffusers.DiffusionPipeline):
        with suppress(OSError, TypeError):
            bases = pipeline_class.__mro__[: pipeline_class.__mro__.index(diffusers.DiffusionPipeline)]
            files = dict.fromkeys(map(inspect.getmodule, bases))  # a class's own source takes far longer to find
            source = "".join(inspect.getsource(file) for file in files if file)
            return source, inspect.getsource(inspect.unwrap(pipeline_class.__call__))
    return "".join(_block_sources(pipeline_class)), ""


@cache
def _block_sources(pipeline_class: type) -> list[str]:
    with suppress(OSError, TypeError):
        return [inspect.getsource(block) for block in getattr(pipeline_class, "block_types", ())]
    return []


def _denoiser_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return next(map(checkpoint.config_of, parts_for(checkpoint, "denoiser")), {})


def _vae_ratio(checkpoint: Checkpoint) -> int | None:
    if checkpoint not in _RATIOS:
        vae = next((skeleton(checkpoint, name) for name in checkpoint.vae_names), None)
        _RATIOS[checkpoint] = None if vae is None else spatial_ratio(vae)
    return _RATIOS[checkpoint]
