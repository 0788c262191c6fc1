"""Input images load as a viewer shows them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from impasto import RequestError
from impasto.media.image import read_image, read_mask

import tiny
from helpers import QUICK, arrays, same


def encoded(image, format="PNG", **settings):
    buffer = io.BytesIO()
    image.save(buffer, format, **settings)
    return buffer.getvalue()


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (encoded(Image.new("L", (4, 4), 100)), (100, 100, 100)),
        (encoded(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (encoded(Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))), (100, 100, 100)),
        (encoded(Image.fromarray(np.full((4, 4), 200, np.uint16)), "TIFF"), (1, 1, 1)),
        (encoded(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
        (encoded(palette()), (10, 200, 30)),
        (encoded(palette(), "GIF", transparency=1), (255, 255, 255)),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(Image.new("LA", (4, 4), (0, 51))), (204, 204, 204)),
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", quality=100), (255, 0, 0)),
        (encoded(Image.new("RGB", (4, 4), (1, 2, 3)), icc_profile=b"broken"), (1, 2, 3)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_modes(data, shown):
    image = read_image(data)
    assert (image.mode, image.getpixel((1, 1))) == ("RGB", shown)


def test_an_image_from_memory_is_left_as_it_was_and_passes_no_metadata_on():
    given = Image.new("RGB", (4, 4))
    given.info["comment"] = "mine"
    assert (read_image(given).info, given.info) == ({}, {"comment": "mine"})


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@pytest.mark.parametrize(
    ("format", "place", "empty"),
    [
        ("PNG", 33, chunk(b"abCd")),
        ("PNG", 33, chunk(b"IDAT")),
        ("PNG", -12, chunk(b"abCd")),
        ("JPEG", 2, b"\xff\xfe\0\2"),
        ("GIF", 25, b"!\xfe\0"),
    ],
    ids=["chunks", "pixels", "after the pixels", "segments", "comments"],
)
def test_too_many_empty_chunks_are_refused(format, place, empty):
    data = encoded(Image.new("RGB", (4, 4)), format)
    assert read_image(data[:place] + empty * 1000 + data[place:]).size == (4, 4)
    with pytest.raises(RequestError, match=r"image_path: the image is over the limit of [\d,]+ pieces"):
        read_image(data[:place] + empty * 100_000 + data[place:])


def test_too_many_strips_are_refused_and_a_format_that_is_read_by_the_pixel_is_not():
    with pytest.raises(RequestError, match="pieces"):
        read_image(encoded(Image.new("L", (1, 60_000)), "TIFF", tiffinfo={278: 1}))
    runs = b"\1\0\1\1" * 128 + b"\0\0"  # a row of single pixels, black and blue in turn
    header = struct.pack("<2sI4xIIiiHHI12xII", b"BM", 0, 62, 40, 256, 256, 1, 8, 1, 2, 0) + b"\0\0\0\0\xff\0\0\0"
    assert read_image(header + runs * 256).getpixel((255, 0)) == (0, 0, 255)


def test_exif_orientation():
    stored = Image.new("RGB", (32, 16))
    stored.paste((255, 255, 255), (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # the left side is the top
    image = read_image(encoded(stored, "JPEG", exif=exif))
    assert (image.size, image.getpixel((8, 4)), image.getpixel((8, 28))) == ((16, 32), (255,) * 3, (0,) * 3)


def test_a_mask_is_white_or_transparent_where_it_repaints():
    white, holed = Image.new("RGBA", (2, 1), "black"), Image.new("RGBA", (2, 1), "red")
    white.putpixel((0, 0), (255, 255, 255, 255))
    holed.putpixel((0, 0), (0, 0, 0, 0))
    assert read_mask(white).tobytes() == read_mask(holed).tobytes() == bytes([255, 0])


def test_a_path_bytes_and_an_image_are_the_same(demo, tmp_path):
    tiny.GRADIENT.save(tmp_path / "in.png")
    sources = (tmp_path / "in.png", str(tmp_path / "in.png"), encoded(tiny.GRADIENT), [tiny.GRADIENT])
    first, *rest = (arrays(demo.generate(image_path=source, **QUICK)) for source in sources)
    assert all(same(first, other) for other in rest)
    assert not same(first, arrays(demo.generate(image_path=tiny.GRADIENT.rotate(90), **QUICK)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"not an image", "is not an image"),
        (encoded(tiny.GRADIENT)[:80], "cannot read"),
        ("missing.png", "cannot read missing.png"),
        (encoded(Image.new("1", (9000, 9000))), "limit"),
        (3, "a path, bytes, a PIL image or a tensor"),
    ],
    ids=["garbage", "truncated", "missing", "huge", "number"],
)
def test_an_unreadable_image_is_refused(source, message, demo):
    with pytest.raises(RequestError, match=f"image_path: .*{message}"):
        demo.submit(image_path=source, **QUICK)
