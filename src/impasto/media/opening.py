"""Opens an image file, with a bound on the work that its structure can cause.

Pillow walks a file's chunks, segments and strips in Python, so millions of empty ones take it many seconds. In
every format each such piece costs a read, so reads are counted.
"""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from PIL import Image, TiffImagePlugin

MAX_IMAGE_BYTES = 512 * 2**20  # the largest allowed image, at 16 bits in four channels
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")  # some others need outside programs
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif")
_HEIF_START = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_OTHER_STARTS = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8|BM|II[*+]\0|MM\0[*+]|....ftypavi[fs]", re.DOTALL)
_COLOR_BOX = re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)", re.DOTALL)  # the first is that of the main image
_AVIF_HEADER_BYTES = 2**16
_FREE_PIECES = 50_000  # enough for a chunk to each of 8,192 rows
_BYTES_PER_PIECE = 256
_PIECES_PER_PIXEL = 4
_BYTES_PER_GIF_PIECE = 32  # its pixels come in blocks of 255 bytes, which are read again on each pass over the frames


class TooManyPiecesError(ValueError):
    """The file has far more chunks, segments or strips than its size explains."""


class _CountedFile(io.BytesIO):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.limit = _FREE_PIECES + len(data) // _BYTES_PER_PIECE
        self._pieces = 0

    def count(self, pieces: int) -> None:
        self._pieces += pieces
        if self._pieces > self.limit:
            raise TooManyPiecesError(f"over the limit of {self.limit:,} pieces for a file of its size")

    def read(self, size: int | None = -1) -> bytes:
        self.count(1)
        return super().read(size)


@contextmanager
def open_image(data: bytes, formats: Sequence[str] | None = None) -> Iterator[Image.Image]:
    """Open an image and read only its header. Reading its pixels later can raise TooManyPiecesError too."""
    file = _CountedFile(data)
    if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        file.count(_count_strips(file))
    if _HEIF_START.match(data):
        _register_heif()
    if formats is not None:
        Image.init()
        formats = [name for name in formats if name in Image.OPEN]
    with Image.open(file, formats=None if formats is None else tuple(formats)) as image:
        if image.format == "AVIF" and (tags := _COLOR_BOX.search(data, 0, _AVIF_HEADER_BYTES)):  # Pillow omits them
            image.info["nclx_profile"] = {"color_primaries": tags[1][0], "transfer_characteristics": tags[2][0]}
        if image.format == "GIF":
            file.limit += len(data) // _BYTES_PER_GIF_PIECE
        if any(tile[0] in Image.DECODERS for tile in image.tile):  # these Python decoders read pixel by pixel
            file.limit += _PIECES_PER_PIXEL * image.width * image.height
        yield image


def is_image(head: bytes) -> bool:
    """Say whether a file starts as one of IMAGE_FORMATS does."""
    return bool(_HEIF_START.match(head) or _OTHER_STARTS.match(head))


def _register_heif() -> None:
    """Add the HEIC plugin to Pillow. It is imported late, as the environment of an external model may lack it."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError as error:
        raise ValueError("HEIC needs `pip install pillow-heif`") from error
    Image.init()  # so that the AVIF plugin comes first, for the brands that both accept
    register_heif_opener()


def _count_strips(file: _CountedFile) -> int:
    """Estimate how many strips and tiles a TIFF lists. Pillow would make an object for each before it reads any."""
    header = file.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v1(header if header[2] == ord("+") else header[:8])
    file.seek(tags.next)
    tags.load(file)
    offset_tags = (TiffImagePlugin.STRIPOFFSETS, TiffImagePlugin.TILEOFFSETS)
    return sum(len(tags.tagdata.get(tag, b"")) for tag in offset_tags) // 4


def is_animated(image: Image.Image) -> bool:
    """Say whether an image has frames in time. The pages of a TIFF and the previews in a JPEG are not such."""
    return image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)
