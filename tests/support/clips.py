"""Makes video and audio files whose content is known."""

import io
from fractions import Fraction

import av
import numpy as np


def numbered(count, width=32, height=16):
    """Return gray frames whose level tells their index, even after lossy coding."""
    return [np.full((height, width, 3), 20 + 8 * index, np.uint8) for index in range(count)]


def numbers(video):
    return [round((np.median(frame) - 20) / 8) for frame in video.frames]


def noise(count, width=33, height=17, channels=3):
    return list(np.random.default_rng(0).integers(0, 256, (count, height, width, channels), np.uint8))


def encoded(
    frames, muxer="mp4", codec="libx264", pix_fmt="yuv420p", *, rate=10, times=None, setup=None, flags=None, **options
):
    """Encode arrays or PyAV frames. `times` are in seconds, `setup` edits the stream, and `flags` are the muxer's."""
    frames = [as_frame(frame) for frame in frames]
    tick = Fraction(1, 6000) if times else 1 / Fraction(rate)
    with av.open(file := io.BytesIO(), "w", format=muxer, options=flags) as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pix_fmt
        stream.codec_context.time_base = tick
        if setup:
            setup(stream)
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = round(times[index] / tick) if times else index, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def as_frame(frame):
    if isinstance(frame, av.VideoFrame):
        return frame
    return av.VideoFrame.from_ndarray(frame, "rgba" if frame.shape[2] == 4 else "rgb24")


def tone(rate, seconds=1.0, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def add_sound(container, samples, rate, codec, start=0):
    """Add a stream for channels x samples, and return its packets."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    stream = container.add_stream(codec, rate=rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, round(start * rate), Fraction(1, rate)
    return [*stream.encode(frame), *stream.encode(None)]


def sound(samples, rate, muxer="wav", codec="pcm_f32le"):
    with av.open(file := io.BytesIO(), "w", format=muxer) as container:
        container.mux(add_sound(container, np.atleast_2d(samples), rate, codec))
    return file.getvalue()


def with_sound(samples, rate, muxer="mp4", codec="aac", start=0, picture_start=0):
    """Return ten frames in a second, with sound that starts at `start`."""
    with av.open(file := io.BytesIO(), "w", format=muxer) as container:
        stream = container.add_stream("libx264", rate=10, width=32, height=16)
        packets = add_sound(container, np.atleast_2d(samples), rate, codec, start)
        for index, frame in enumerate(map(as_frame, numbered(10))):
            frame.pts = index + round(10 * picture_start)
            packets += stream.encode(frame)
        container.mux(packets + stream.encode(None))
    return file.getvalue()


def with_cover(samples, rate):
    """Return an MP3 with cover art, which FFmpeg lists as a video stream."""
    with av.open(file := io.BytesIO(), "w", format="mp3") as container:
        cover = container.add_stream("png", width=32, height=16, pix_fmt="rgb24")
        packets = add_sound(container, samples[None], rate, "libmp3lame")
        container.mux([*cover.encode(as_frame(numbered(1)[0])), *cover.encode(None), *packets])
    return file.getvalue()
