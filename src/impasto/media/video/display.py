"""Turns a decoded frame into the image that a player shows, by the tags on its color, pixel shape and rotation."""

import struct
from fractions import Fraction
from typing import cast

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image, ImageOps

from impasto.media.color import HLG, PQ, needs_conversion, to_srgb
from impasto.media.video.limits import Limits
from impasto.media.video.timing import Warn

_BT709, _BT601, _BT2020 = 1, 6, 9  # the codes of these matrices. The last is also that of its primaries
_UNTAGGED = (0, 2, 3)


class Display:
    """Renders the frames of one track."""

    def __init__(self, pixel_aspect: Fraction | None, limits: Limits, warn: Warn) -> None:
        self._pixel_aspect = pixel_aspect or 1
        self._limits = limits
        self._warn = warn
        self._reformatter = VideoReformatter()

    def render(self, frame: av.VideoFrame) -> Image.Image:
        """Return an sRGB image, in RGBA if the frame has alpha and otherwise in RGB."""
        width = max(1, round(frame.width * self._pixel_aspect))
        self._limits.check_size(max(width, frame.width), frame.height)
        image = self._in_srgb(frame)
        if width != image.width:
            image = image.resize((width, image.height), Image.Resampling.LANCZOS)
        return self._upright(image, frame)

    def _in_srgb(self, frame: av.VideoFrame) -> Image.Image:
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        primaries, transfer = frame.color_primaries, frame.color_trc
        if transfer in (PQ, HLG):
            self._warn(f"it is HDR ({'PQ' if transfer == PQ else 'HLG'}), and was tone-mapped to SDR")
            primaries = _BT2020 if primaries in _UNTAGGED else primaries
        if not frame.format.is_rgb and frame.colorspace in _UNTAGGED:
            is_hd = frame.width >= 1280 or frame.height > 576
            frame.colorspace = _BT2020 if primaries == _BT2020 else _BT709 if is_hd else _BT601
        if needs_conversion(primaries, transfer):
            return to_srgb(self._pixels(frame, "rgba64le" if has_alpha else "rgb48le"), primaries, transfer)
        return Image.fromarray(self._pixels(frame, "rgba" if has_alpha else "rgb24"))

    def _pixels(self, frame: av.VideoFrame, format: str) -> NDArray[np.uint8] | NDArray[np.uint16]:
        # Without these flags, FFmpeg repeats chroma samples and rounds differently on each kind of CPU.
        flags = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        converted = self._reformatter.reformat(frame, format=format, interpolation=flags)
        return cast(NDArray[np.uint8] | NDArray[np.uint16], converted.to_ndarray())

    def _upright(self, image: Image.Image, frame: av.VideoFrame) -> Image.Image:
        # `frame.side_data` would make a reference cycle, which keeps the frame until the next garbage collection.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        if matrix is None:
            return image
        a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))  # (x, y) is shown at (ax + cy, bx + dy)
        if abs(b) > abs(a):
            image, (a, b, d) = image.transpose(Image.Transpose.TRANSPOSE), (c, a, b)
        if abs(b) > abs(a) / 100:
            self._warn("its rotation is not a right angle, so it was turned by the nearest one")
        image = ImageOps.mirror(image) if a < 0 else image
        return ImageOps.flip(image) if d < 0 else image
