"""Converts wide-gamut and HDR pixels to sRGB. Primaries and transfer curves have their codes from ITU-T H.273."""

import functools

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PQ, HLG = 16, 18
_LEVELS = 2**16
_WHITE_NITS, _PEAK_NITS = 203, 1000  # the reference white and display of ITU-R BT.2408
_KNEE = 0.5  # light above this share of white is compressed
_ROWS = 64  # converted at a time, to stay in the CPU's cache

# The x and y of red, green and blue. Players show the primaries of SD video as they are, so those are left out.
_SRGB = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_BT2020 = ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046))
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_WIDE_PRIMARIES = {9: _BT2020, 11: _P3, 12: _P3}
_D65 = (0.3127, 0.3290)


def needs_conversion(primaries: int, transfer: int) -> bool:
    return primaries in _WIDE_PRIMARIES or transfer in (PQ, HLG)


def to_srgb(pixels: NDArray[np.uint8] | NDArray[np.uint16], primaries: int, transfer: int) -> Image.Image:
    """Return an 8-bit image from RGB or RGBA pixels of 8 or 16 bits. HDR is tone-mapped."""
    result = np.empty(pixels.shape, np.uint8)
    light_of = _decoding_table(transfer)[:: 257 if pixels.dtype == np.uint8 else 1]
    source = _to_xyz(_WIDE_PRIMARIES.get(primaries, _SRGB))
    matrix = np.linalg.solve(_to_xyz(_SRGB), source).T.astype(np.float32)
    for top in range(0, len(pixels), _ROWS):
        rows = slice(top, top + _ROWS)
        light = light_of[pixels[rows, :, :3]]
        if transfer == HLG:  # its signal is the scene's light, to which a display applies a gamma of 1.2
            light *= (light @ source[1].astype(np.float32))[..., None] ** 0.2 * (_PEAK_NITS / _WHITE_NITS)
        light = light @ matrix
        if transfer in (PQ, HLG):
            light *= _highlight_gain(np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]))[..., None]
        result[rows, :, :3] = _encoding_table()[(light.clip(0, 1) * (_LEVELS - 1) + 0.5).astype(np.uint16)]
    result[..., 3:] = pixels[..., 3:] >> 8 * (pixels.itemsize - 1)
    return Image.fromarray(result)


def srgb_encoded(light: NDArray[np.floating]) -> NDArray[np.floating]:
    """Apply sRGB's transfer curve to linear light from 0 to 1."""
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def _highlight_gain(brightest: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the gain of Reinhard's curve above the knee, which takes the peak to 1 and keeps each pixel's hue."""
    level = np.maximum(brightest, _KNEE)
    excess, most = (level - _KNEE) / (1 - _KNEE), (_PEAK_NITS / _WHITE_NITS - _KNEE) / (1 - _KNEE)
    compressed = np.minimum(excess * (1 + excess / most**2) / (1 + excess), 1)
    return np.asarray((_KNEE + (1 - _KNEE) * compressed) / level, np.float32)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> NDArray[np.float64]:
    *colors, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, _D65))
    columns = np.stack(colors, axis=1)
    return np.asarray(columns * np.linalg.solve(columns, white), np.float64)


@functools.cache
def _decoding_table(transfer: int) -> NDArray[np.float32]:
    """Return the linear light of each 16-bit level, by the curves of ITU-R BT.2100. Any SDR curve counts as sRGB."""
    signal = np.linspace(0, 1, _LEVELS)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _WHITE_NITS
    elif transfer == HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


@functools.cache
def _encoding_table() -> NDArray[np.uint8]:
    return (srgb_encoded(np.linspace(0, 1, _LEVELS)) * 255).round().astype(np.uint8)
