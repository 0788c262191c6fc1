"""Decodes an input video."""

from dataclasses import dataclass

from PIL import Image

from impasto.errors import RequestError
from impasto.media.container import open_container, subject, video_stream
from impasto.media.image import read_mask
from impasto.request import MAX_SIDE

MAX_FRAMES = 10_000
MAX_DECODED_BYTES = 4 * 2**30


@dataclass(frozen=True)
class InputVideo:
    frames: list[Image.Image]  # all of one size, in RGB, or in L for a mask
    fps: float | None  # None for a folder of frames or a still image, unless the caller gave one
    size: tuple[int, int]  # the width and height that a player shows, even if the frames were scaled down
    has_more: bool  # the video goes on after `num_frames`
    warnings: list[str]


def read_video(
    source: object,
    field: str = "video_path",
    *,
    fps: float | None = None,
    num_frames: int | None = None,
    min_size: tuple[int, int] | None = None,
    mask: bool = False,
    max_frames: int = MAX_FRAMES,
    max_bytes: int = MAX_DECODED_BYTES,
    max_pixels: int = MAX_SIDE**2,
) -> InputVideo:
    """Decode a path or bytes to frames."""
    frames: list[Image.Image] = []
    has_more = False
    with open_container(source, field, "video") as container:
        stream = video_stream(container)
        if stream is None:
            raise RequestError(f"{subject(source)}has no video track; give a video", field)
        own = float(stream.guessed_rate or 25)
        for index, frame in enumerate(container.decode(stream)):
            while not has_more and (len(frames) + 1e-6) / (fps or own) < (index + 1) / own:
                if not (has_more := len(frames) == num_frames):
                    frames.append(read_mask(frame.to_image(), field) if mask else frame.to_image())
                pixels = frame.width * frame.height
                if len(frames) > max_frames or pixels > max_pixels or len(frames) * pixels * 4 > max_bytes:
                    raise RequestError("is over the limit; give a shorter or smaller video", field)
            if has_more:
                break
    if not frames:
        raise RequestError(f"{subject(source)}has no frames; check the file", field)
    return InputVideo(frames, fps or own, frames[0].size, has_more, [])
