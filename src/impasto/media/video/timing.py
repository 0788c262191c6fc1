"""Finds a video's frame rate from its timestamps, and resamples its frames to a constant rate."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from PIL import Image

Warn = Callable[[str], None]

_DEFAULT_FPS = 25.0
_MAX_VARIABLE_FPS = 120.0


@dataclass(frozen=True)
class Frame:
    """A decoded frame, with its times in seconds from the first. Only frames that are kept are rendered."""

    start: float
    duration: float  # 0 if unknown. Only the last frame's counts, as any other lasts until the next
    render: Callable[[], Image.Image]


@dataclass(frozen=True)
class Timeline:
    frames: Iterator[Frame]
    fps: float | None  # None if the frames have an order but no times


def frame_rate(times: Sequence[float], tick: float, stated: Sequence[float] = ()) -> float:
    """Return the rate of frames at `times`, which were rounded to `tick`. If it varies, take that of the faster parts.

    A rate that the file states is used only if the times agree, as it may be an average or just the clock's rate.
    """
    gaps = sorted(later - earlier for earlier, later in itertools.pairwise(sorted(set(times))))
    if not gaps:
        return stated[0] if stated else _DEFAULT_FPS
    typical = gaps[len(gaps) // 4]
    regular = [gap for gap in gaps if 0.55 * typical < gap < 1.45 * typical]
    rate = 1 / statistics.fmean(regular)
    if len(regular) < len(gaps) and rate > 1.02 * _MAX_VARIABLE_FPS:
        return _MAX_VARIABLE_FPS
    for candidate in stated:
        if abs(candidate / rate - 1) < 0.02:
            return candidate
    whole = max(round(rate), 1)
    is_whole = abs(rate / whole - 1) < 0.02 and abs(len(regular) / whole - sum(regular)) < tick
    return float(whole) if is_whole else rate


def resampled(frames: Iterable[Frame], own_fps: float, fps: float, warn: Warn) -> Iterator[Frame]:
    """Yield the frame that is on screen at each multiple of 1 / `fps`, with times first rounded to its own rate."""
    count = 0
    for index, (frame, end) in enumerate(_with_ends(frames, own_fps)):
        if end != index + 1:
            warn(f"its frame rate varies, so frames were repeated or dropped to give {fps:.5g} a second")
        while count < end * fps / own_fps - 0.01 or count == 0 < end:  # the margin lets 29.97 stand for 30000/1001
            yield frame
            count += 1


def _with_ends(frames: Iterable[Frame], fps: float) -> Iterator[tuple[Frame, int]]:
    for frame, following in itertools.pairwise(itertools.chain(frames, [None])):
        assert frame
        if following:
            yield frame, math.floor(following.start * fps + 0.5)
        else:
            yield frame, math.floor(frame.start * fps + 0.5) + max(1, round(frame.duration * fps))
