"""HEIC and AVIF images load as a viewer shows them."""

import io
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from impasto import RequestError
from impasto.media.image import read_image, read_mask
from impasto.media.sniff import kind_of

P3 = dict(color_primaries=12, transfer_characteristics=13, matrix_coefficients=6, full_range_flag=1)
ORANGE, ORANGE_IN_P3 = (255, 128, 0), (239, 135, 51)
BOTH = pytest.mark.parametrize("format", ["HEIF", "AVIF"])


def encoded(image, format, **settings):
    pillow_heif.register_heif_opener()
    image.save(file := io.BytesIO(), format, quality=95, **settings)
    return file.getvalue()


def quarters(width=66, height=34):
    image = Image.new("RGB", (width, height), (30, 30, 200))
    image.paste((200, 30, 30), (0, 0, width // 2, height // 2))
    return image


def is_close(found, expected):
    return found.size == expected.size and np.abs(np.array(found, int) - expected).mean() < 4


@BOTH
@pytest.mark.parametrize(
    ("orientation", "turn"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_270"), (8, "ROTATE_90")],
)
def test_the_orientation_is_applied_once(format, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(quarters(), format, exif=exif.tobytes())
    assert b"irot" in data or b"imir" in data
    assert kind_of(data) == "image" and is_close(read_image(data), quarters().transpose(Image.Transpose[turn]))


@BOTH
def test_transparency(format):
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 255))
    image.paste((0, 0, 0, 0), (0, 0, 16, 32))
    expected = Image.new("L", (32, 32))
    expected.paste(255, (0, 0, 16, 32))
    data = encoded(image, format)
    assert is_close(read_mask(data), expected) and is_close(read_image(data), expected.convert("RGB"))


def test_a_grid_of_tiles(monkeypatch):
    monkeypatch.setattr(pillow_heif.options, "GRID_TILE_SIZE", 64)
    data = encoded(quarters(150, 100), "HEIF")
    assert b"grid" in data and is_close(read_image(data), quarters(150, 100))


def test_ten_bits():
    pixels = np.full((32, 32, 3), np.array(ORANGE) * 257, "<u2")
    pillow_heif.encode("RGB;16", (32, 32), pixels.tobytes(), file := io.BytesIO(), quality=95)
    assert pillow_heif.open_heif(file).info["bit_depth"] == 10
    assert read_image(file.getvalue()).getpixel((5, 5)) == pytest.approx(ORANGE, abs=2)


def test_display_p3_by_its_tags():
    stored = Image.new("RGB", (32, 32), ORANGE_IN_P3)
    avif = encoded(stored, "AVIF")
    assert avif.count(b"nclx\0\1") == 1
    for data in (encoded(stored, "HEIF", **P3), avif.replace(b"nclx\0\1", b"nclx\0\x0c")):
        *red_and_green, blue = read_image(data).getpixel((5, 5))
        assert red_and_green == pytest.approx(ORANGE[:2], abs=2) and blue < 10  # where the curve is steep


@BOTH
def test_an_icc_profile(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")  # red is blue
    data = encoded(Image.new("RGB", (32, 32), (200, 100, 50)), format, icc_profile=swapped)
    assert read_image(data).getpixel((5, 5)) == pytest.approx((50, 100, 200), abs=3)


@BOTH
def test_a_truncated_file_is_refused(format):
    with pytest.raises(RequestError, match="image_path: "):
        read_image(encoded(quarters(), format)[:-30])


def test_an_environment_without_the_library_is_told_of_it(monkeypatch):
    data = encoded(quarters(), "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(RequestError, match="pip install pillow-heif"):
        read_image(data)
