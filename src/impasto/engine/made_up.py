"""Grey images and videos and near silence, which stand in for the inputs that a warm-up needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from impasto.media.write import Audio, encode_audio
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for, skeleton
from impasto.models.memory.tiling import spatial_ratio
from impasto.models.sampling.media_arguments import media_arguments
from impasto.models.sampling.signature import Signature
from impasto.models.sampling.sizing import default_size
from impasto.request import MEDIA_FIELDS

_SIDE = 512  # where the model has no size of its own
_FRAMES = 9  # a multiple of 4 and of 8, plus 1
_SECONDS, _RATE = 1, 16_000


def made_up(name: str, signature: Signature, checkpoint: Checkpoint, values: Mapping[str, Any]) -> object:
    """Return a value for a request field or a pipeline's argument, at the size of a request's `values`, or None."""

    def number(field: str) -> Any:
        default = signature.defaults.get(signature.parameter(field) or "")
        found = (values.get(field), checkpoint.defaults.get(field), default)
        return next((each for each in found if isinstance(each, int | float) and each > 0), None)

    argument = media_arguments(signature).get(name)
    kind = MEDIA_FIELDS.get(name) or (argument and argument.kind)
    if kind == "audio":
        times = np.arange(round((number("audio_length") or _SECONDS) * _RATE))
        hum = (np.sin(times / 10) / 1000).astype(np.float32)  # not zeros, as a pipeline may divide by the loudness
        return encode_audio(Audio(hum[None], _RATE), "wav")
    if kind in (None, "tensor", "condition"):
        return None
    own = default_size(signature, checkpoint) or (_own_side(checkpoint),) * 2
    size = int(number("width") or own[0]), int(number("height") or own[1])
    if kind in ("mask", "mask video"):
        return Image.new("L", size, "white")
    grey = Image.new("RGB", size, "grey")
    if name == "control_image_path":
        return [grey] * len(checkpoint.options.controlnet_path or [None])
    return [grey] * int(number("num_frames") or _FRAMES) if kind == "video" else grey


def _own_side(checkpoint: Checkpoint) -> int:
    sides = [checkpoint.config_of(name).get("sample_size") for name in parts_for(checkpoint, "denoiser")]
    vae = skeleton(checkpoint, "vae") if "vae" in checkpoint.components else None
    ratio = spatial_ratio(vae) if vae else 1
    return sides[0] * ratio if sides and type(sides[0]) is int and ratio else _SIDE
