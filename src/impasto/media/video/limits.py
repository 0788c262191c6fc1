"""The limits of one video, which are counted while it is decoded, as its header can be wrong."""

from dataclasses import dataclass

from impasto.errors import RequestError
from impasto.media.budget import budget

BYTES_PER_PIXEL = 4  # as Pillow holds RGB
# Frames that a lower rate drops, or that are scaled down, cost time though no memory. So more may be decoded than kept.
_DECODED_PER_KEPT_FRAME, _DECODED_PER_KEPT_BYTE = 16, 64


@dataclass
class Limits:
    """The stricter of the caller's limits and the request's budget."""

    field: str
    max_frames: float
    max_bytes: float
    max_pixels: float
    _decoded_frames: int = 0
    _decoded_bytes: int = 0

    def __post_init__(self) -> None:
        self.max_frames = min(self.max_frames, budget().max_frames)
        self.max_bytes = min(self.max_bytes, budget().bytes_left)
        self.max_pixels = min(self.max_pixels, budget().max_pixels)

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            message = f"a frame of {width}x{height} is over the limit of {self.max_pixels:,} pixels; scale it down"
            raise RequestError(message, self.field)

    def count_decoded(self, width: int, height: int) -> None:
        """Count a frame that is about to be decoded, whether or not it will be kept."""
        self.check_size(width, height)
        self._decoded_frames += 1
        self._decoded_bytes += width * height * BYTES_PER_PIXEL
        if self._decoded_frames > _DECODED_PER_KEPT_FRAME * max(
            self.max_frames, 64
        ) or self._decoded_bytes > _DECODED_PER_KEPT_BYTE * max(self.max_bytes, 2**24):
            raise RequestError("is over the limit on decoding work; shorten it or scale it down", self.field)

    def fit(self, count: int, size: tuple[int, int]) -> bool:
        return count * size[0] * size[1] * BYTES_PER_PIXEL <= self.max_bytes

    def check_kept(self, count: int, size: tuple[int, int]) -> None:
        if count > self.max_frames:
            raise RequestError(f"is over the limit of {self.max_frames:,} frames; shorten it", self.field)
        if not self.fit(count, size):
            self.spend(count, size)  # whose error names the request's limit, if that is the one
            limit = f"{self.max_bytes / 2**20:,.4g} MB once decoded, at frame {count:,} of {size[0]}x{size[1]}"
            raise RequestError(f"is over the limit of {limit}; shorten it or scale it down", self.field)

    def spend(self, count: int, size: tuple[int, int]) -> None:
        budget().spend(count * size[0] * size[1] * BYTES_PER_PIXEL, self.field)
