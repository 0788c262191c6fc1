"""Decodes the video track of a container, such as an MP4, to frames with their times."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, cast

import av
import av.filter
from av.container import InputContainer
from av.video import VideoStream
from av.video.codeccontext import VideoCodecContext

from impasto.media.container import decoder_limit, file_error, video_stream
from impasto.media.truncation import is_truncated
from impasto.media.video.display import Display
from impasto.media.video.limits import Limits
from impasto.media.video.timing import Frame, Timeline, Warn, frame_rate

_TimedFrame = tuple[av.VideoFrame, float, float]  # with its start and duration

_PACKETS_AHEAD, _BYTES_AHEAD = 1000, 64 * 2**20  # read before decoding starts, to find the frame rate
_REORDERED = 16  # the most frames that a codec can store out of order
_MAX_THREADS = 4  # each holds frames of its own
_MAX_BROADCAST_GAP = 10  # seconds; a longer one is a jump of the stream's clock
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore a WebM's alpha
_DAMAGED = "parts of the file are damaged, so frames are missing or wrong; check it"


def read_track(container: InputContainer, file: BinaryIO, limits: Limits, warn: Warn) -> Timeline:
    stream = video_stream(container)
    if stream is None:
        raise file_error(file, "has no video track; give a video", limits.field)
    if stream.codec_context is None:
        raise file_error(file, "has a codec that cannot be decoded; convert it to H.264", limits.field)
    limits.check_size(stream.width, stream.height)
    fps, packets = _read_ahead(container.demux(stream), stream)
    frames = _decoded(packets, _decoder(stream, limits), file, limits, warn)
    display = Display(stream.sample_aspect_ratio, limits, warn)
    timed = _deinterlaced(_timed(frames, stream, fps))
    shown = (Frame(start, duration, functools.partial(display.render, frame)) for frame, start, duration in timed)
    return Timeline(shown, fps)


def _read_ahead(packets: Iterator["av.Packet[Any]"], stream: VideoStream) -> tuple[float, Iterator["av.Packet[Any]"]]:
    """Return the frame rate, and all the packets again. The rate does not depend on how many frames are wanted."""
    ahead, size, is_whole = [], 0, True
    for packet in packets:
        ahead.append(packet)
        size += packet.size
        if len(ahead) >= _PACKETS_AHEAD or size >= _BYTES_AHEAD:
            is_whole = False
            break
    tick = float(stream.time_base or 0)
    stamps = (_stamp(packet, stream) for packet in ahead if packet.size and not packet.is_discard)
    times = sorted(stamp * tick for stamp in stamps if stamp is not None)
    stated = [float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate and rate > 0]
    return frame_rate(times if is_whole else times[:-_REORDERED], tick, stated), itertools.chain(ahead, packets)


def _stamp(item: "av.Packet[Any] | av.VideoFrame", stream: VideoStream) -> int | None:
    """Return the time at which to show an item, in ticks. An AVI stores only the times at which to decode."""
    return item.dts if stream.container.format.name == "avi" else item.pts


def _decoder(stream: VideoStream, limits: Limits) -> VideoCodecContext:
    decoder = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and decoder.name in _ALPHA_DECODERS:
        plain, decoder = decoder, cast(VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r"))
        decoder.color_primaries, decoder.color_trc = plain.color_primaries, plain.color_trc
    decoder.options = decoder_limit(limits.max_pixels)
    decoder.thread_type, decoder.thread_count = "AUTO", _MAX_THREADS
    return decoder


def _decoded(
    packets: Iterable["av.Packet[Any]"], decoder: VideoCodecContext, file: BinaryIO, limits: Limits, warn: Warn
) -> Iterator[av.VideoFrame]:
    """Decode past any damage, as a player does, and report it."""
    try:
        for packet in packets:
            if packet.size:  # an empty one would end the decoding
                limits.count_decoded(decoder.width, decoder.height)
                yield from _decode(decoder, packet, warn)
    except av.InvalidDataError:
        warn(_DAMAGED)
    yield from _decode(decoder, None, warn)
    if is_truncated(file):
        warn("the file is cut short, so the end of the video is missing; copy it again")


def _decode(decoder: VideoCodecContext, packet: "av.Packet[Any] | None", warn: Warn) -> list[av.VideoFrame]:
    try:
        frames = decoder.decode(packet)
    except av.FFmpegError:
        warn(_DAMAGED)
        return []
    if (packet is not None and packet.is_corrupt) or any(frame.is_corrupt for frame in frames):
        warn(_DAMAGED)
    return frames


def _timed(frames: Iterable[av.VideoFrame], stream: VideoStream, fps: float) -> Iterator[_TimedFrame]:
    """Give frames times that start at 0 and never go back. One with no usable timestamp follows the one before it."""
    tick = float(stream.time_base or 0)
    longest = _MAX_BROADCAST_GAP if stream.container.format.name in ("mpegts", "mpeg") else math.inf
    end = (stream.start_time or 0) + stream.duration if stream.duration else math.inf
    start, origin = -1 / fps, None
    for frame in frames:
        stamp = _stamp(frame, stream)
        if stamp is not None and origin is not None and 0 <= (stamp * tick - origin) - start + tick / 2 <= longest:
            start = stamp * tick - origin
        else:
            start += 1 / fps
            origin = origin if stamp is None else stamp * tick - start
        # With B-frames, an MP4 may give the last frame the duration of another.
        yield frame, start, min(frame.duration or 0, end - (stamp or 0)) * tick


def _deinterlaced(timed: Iterable[_TimedFrame]) -> Iterator[_TimedFrame]:
    """Replace each interlaced frame by one progressive frame."""

    def layout(item: _TimedFrame) -> tuple[int, int, str] | None:
        frame = item[0]
        return (frame.width, frame.height, frame.format.name) if frame.interlaced_frame else None

    for key, run in itertools.groupby(timed, layout):
        if key is None:
            yield from run
        else:
            yield from _through_bwdif(run, *key)


def _through_bwdif(run: Iterable[_TimedFrame], width: int, height: int, format: str) -> Iterator[_TimedFrame]:
    graph = av.filter.Graph()
    source = graph.add("buffer", video_size=f"{width}x{height}", pix_fmt=format, time_base="1/1000")
    graph.link_nodes(source, graph.add("bwdif", mode="send_frame"), graph.add("buffersink")).configure()
    waiting: deque[_TimedFrame] = deque()
    for item in itertools.chain(run, [None]):
        waiting.extend([item] if item else [])
        graph.vpush(item[0] if item else None)
        with suppress(av.BlockingIOError, av.EOFError):  # it needs the next frame, or has given its last
            while waiting:
                frame, (original, start, duration) = graph.vpull(), waiting.popleft()
                frame.colorspace, frame.color_range = original.colorspace, original.color_range
                yield frame, start, duration
