"""Opening an image file with a bound on the work that its structure can cause.

Pillow walks a file's chunks, segments and strips in Python, so millions of empty ones take it many seconds. Each
costs a read, in every format, so reads are what is counted.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from PIL import Image, TiffImagePlugin

MAX_IMAGE_BYTES = 512 * 2**20  # the most pixels, at 16 bits in four channels
_FREE_PIECES = 50_000  # enough for a chunk to each of 8,192 rows
_BYTES_A_PIECE = 256
_PIECES_A_PIXEL = 4


class TooManyPiecesError(ValueError):
    """The file is cut into far more pieces than its size explains."""


class _CountedFile(io.BytesIO):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.limit = _FREE_PIECES + len(data) // _BYTES_A_PIECE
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
    """Only its header has been read. Reading its pixels can raise TooManyPiecesError too."""
    file = _CountedFile(data)
    if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        file.count(_strips(file))
    with Image.open(file, formats=None if formats is None else tuple(formats)) as picture:
        if any(tile[0] in Image.DECODERS for tile in picture.tile):  # written in Python, and read pixel by pixel
            file.limit += _PIECES_A_PIXEL * picture.width * picture.height
        yield picture


def _strips(file: _CountedFile) -> int:
    """About how many a TIFF lists. Pillow would make an object for each before it reads any."""
    header = file.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v1(header if header[2] == ord("+") else header[:8])
    file.seek(tags.next)
    tags.load(file)
    return (
        sum(len(tags.tagdata.get(tag, b"")) for tag in (TiffImagePlugin.STRIPOFFSETS, TiffImagePlugin.TILEOFFSETS)) // 4
    )
