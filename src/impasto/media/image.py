"""Input images, loaded as a viewer shows them."""

import io
import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from impasto.errors import RequestError
from impasto.media.opening import MAX_IMAGE_BYTES, TooManyPiecesError, open_image
from impasto.request import MAX_SIDE
from impasto.utils.files import read_bytes, reason


def read_image(source: Any, field: str = "image_path") -> Image.Image:
    """An upright sRGB image from a path, bytes or a PIL image. White shows through where it is transparent."""
    picture = _read(source, field)
    if picture.mode == "RGB":
        picture.info.clear()  # or a pipeline that pastes onto it would pass its metadata on
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def read_mask(source: Any) -> Image.Image:
    """White where the image is to be repainted. A mask with transparency means its transparent part."""
    mask = _read(source, "mask_path").convert("RGBA")
    alpha = mask.getchannel("A")
    return mask.convert("L") if alpha.getextrema() == (255, 255) else ImageOps.invert(alpha)


def _read(source: Any, field: str) -> Image.Image:
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else "the image"
    if not is_path and not isinstance(source, bytes | Image.Image):
        raise RequestError(f"should be a path, bytes or a PIL image, not {type(source).__name__}", field)
    if is_path:
        source = read_bytes(source, field, MAX_IMAGE_BYTES)
    try:
        if isinstance(source, Image.Image):
            return as_shown(source)
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            open_image(source) as picture,
        ):
            return as_shown(picture)
    except UnidentifiedImageError as error:
        raise RequestError(f"{name} is not an image; give a PNG, JPEG or WebP file", field) from error
    except TooManyPiecesError as error:
        raise RequestError(f"{name} is {error}; save it again", field) from error
    except Image.DecompressionBombError as error:
        raise RequestError(f"{name} is over the limit of {MAX_SIDE**2:,} pixels; scale it down", field) from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        raise RequestError(f"cannot read {name} ({reason(error)}); check the file", field) from error


def as_shown(picture: Image.Image) -> Image.Image:
    """A copy, in RGBA if it has transparency and otherwise in RGB."""
    if not 0 < picture.width * picture.height <= MAX_SIDE**2:
        raise ValueError(f"{picture.width}x{picture.height} is outside the limit of 1 to {MAX_SIDE**2:,} pixels")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
        white = 1 if picture.mode == "F" else 65535
        picture = Image.fromarray((np.asarray(picture) / white * 255).clip(0, 255).round().astype(np.uint8))
    if (profile := picture.info.get("icc_profile")) and picture.mode in ("RGB", "RGBA", "CMYK"):
        try:
            mode = "RGBA" if picture.mode == "RGBA" else "RGB"
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode=mode) or picture
        except ImageCms.PyCMSError:
            pass  # viewers show an image with a broken profile as if it had none
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)
