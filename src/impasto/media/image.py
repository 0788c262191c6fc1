"""Decodes input images and masks as an image viewer shows them: upright, in sRGB, and with 8 bits a channel."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from impasto.errors import RequestError
from impasto.media.budget import budget
from impasto.media.color import needs_conversion, to_srgb
from impasto.media.opening import MAX_IMAGE_BYTES, TooManyPiecesError, open_image
from impasto.request import MAX_SIDE
from impasto.utils.files import read_bytes, reason
from impasto.utils.this_thread import warnings_ignored


def read_image(source: object, field: str = "image_path") -> Image.Image:
    """Return an RGB image from a path, bytes or a PIL image. Transparent parts become white."""
    return over_white(_read(source, field))


def read_mask(source: object, field: str = "mask_path") -> Image.Image:
    """Return a mask that is white where the image is repainted. A source with transparency marks those parts by it."""
    mask = _read(source, field).convert("RGBA")
    return mask.convert("L") if is_opaque(mask) else ImageOps.invert(mask.getchannel("A"))


def over_white(image: Image.Image) -> Image.Image:
    """Return an RGB or RGBA image as RGB, with no metadata."""
    if image.mode == "RGB":
        image.info.clear()  # or a pipeline that pastes onto it would pass its metadata on
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def is_opaque(image: Image.Image) -> bool:
    return image.getchannel("A").getextrema() == (255, 255)


def _read(source: object, field: str) -> Image.Image:
    name = "the image"
    if isinstance(source, str | os.PathLike):
        name, source = os.fspath(source), read_bytes(source, field, MAX_IMAGE_BYTES)
    if not isinstance(source, bytes | Image.Image):
        raise RequestError(f"should be a path, bytes or a PIL image, not {type(source).__name__}", field)
    with decoding(source, name, field) as image:
        budget().check_frame(*image.size, field)
        budget().spend(4 * image.width * image.height, field)
        return as_shown(image)


@contextmanager
def decoding(source: bytes | Image.Image, name: str, field: str) -> Iterator[Image.Image]:
    """Open an image. Pillow's errors, in the caller's block too, become a RequestError."""
    try:
        with ExitStack() as stack:
            if isinstance(source, bytes):
                with warnings_ignored(Image.DecompressionBombWarning):
                    source = stack.enter_context(open_image(source))
            yield source
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        raise RequestError(f"{name} is not an image; give a PNG, JPEG, WebP, HEIC or AVIF file", field) from error
    except TooManyPiecesError as error:
        raise RequestError(f"{name} is {error}; save it again", field) from error
    except Image.DecompressionBombError as error:
        raise RequestError(f"{name} is over the limit of {MAX_SIDE**2:,} pixels; scale it down", field) from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        raise RequestError(f"cannot read {name} ({reason(error)}); check the file", field) from error


def as_shown(image: Image.Image) -> Image.Image:
    """Return an upright sRGB copy, in RGBA if the image has transparency and otherwise in RGB."""
    if not 0 < image.width * image.height <= MAX_SIDE**2:
        raise ValueError(f"{image.width}x{image.height} is outside the limit of 1 to {MAX_SIDE**2:,} pixels")
    tags = None if image.info.get("icc_profile") else image.info.get("nclx_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray((np.asarray(image) / white * 255).clip(0, 255).round().astype(np.uint8))
    if (profile := image.info.get("icc_profile")) and image.mode in ("RGB", "RGBA", "CMYK"):
        try:
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode) or image
        except ImageCms.PyCMSError:
            pass  # viewers show an image with a broken profile as if it had none
    mode = "RGBA" if image.has_transparency_data else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if tags and needs_conversion(*(color := (tags["color_primaries"], tags["transfer_characteristics"]))):
        return to_srgb(np.asarray(image), *color)
    return image
