"""Encodes one output as bytes or to a file. A `record` is the options that generated it, kept in a PNG or MP4."""

import io
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.audio import AudioStream
from av.container import OutputContainer
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from impasto.errors import OutputError, one_line
from impasto.media.record import MP4_TAG, PNG_KEY
from impasto.utils.files import atomic

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
AUDIO_FORMATS: dict[str, tuple[str, str, tuple[int, ...]]] = {  # container, codec, and its rates if limited
    "wav": ("wav", "pcm_s16le", ()),
    "flac": ("flac", "flac", ()),
    "pcm": ("s16le", "pcm_s16le", ()),
    "mp3": ("mp3", "libmp3lame", _AAC_RATES),
    "aac": ("adts", "aac", _AAC_RATES),
    "opus": ("ogg", "libopus", (48000,)),
}
_QUALITY = 95
_BT709 = 1  # FFmpeg's code for these primaries, this transfer curve and this matrix


@dataclass(frozen=True)
class Video:
    """A decoded video."""

    frames: NDArray[np.uint8]  # time x height x width x 3
    fps: float


@dataclass(frozen=True)
class Audio:
    """Decoded audio, with samples from -1 to 1."""

    samples: NDArray[np.float32]  # channels x samples
    rate: int


def write_image(path: Path, image: Image.Image, record: Mapping[str, object]) -> None:
    with atomic(path) as temporary:
        _save_image(temporary, image, path.suffix.lower()[1:], record, _QUALITY)


def encode_image(
    image: Image.Image, format: str, record: Mapping[str, object] | None = None, quality: int | None = None
) -> bytes:
    file = io.BytesIO()
    _save_image(file, image, format, record, _QUALITY if quality is None else quality)
    return file.getvalue()


def _save_image(
    file: Path | io.BytesIO, image: Image.Image, format: str, record: Mapping[str, object] | None, quality: int
) -> None:
    match format:
        case "png":
            info = PngImagePlugin.PngInfo()
            if record is not None:
                info.add_itxt(PNG_KEY, json.dumps(record))
            image.save(file, "PNG", pnginfo=info)
        case "jpg" | "jpeg":
            image.convert("RGB").save(file, "JPEG", quality=quality, subsampling=0)
        case _:
            image.save(file, format, quality=quality)


def encode_audio(audio: Audio, format: str) -> bytes:
    """Encode as wav, flac, mp3, opus, aac or pcm (bare 16-bit samples), resampling if the codec needs that."""
    file = io.BytesIO()
    try:
        with av.open(file, "w", format=AUDIO_FORMATS[format][0]) as container:
            _write_audio_track(container, format, audio)
    except av.FFmpegError as error:
        raise OutputError(f"cannot encode this audio as {format} ({one_line(error)}); try another format") from error
    return file.getvalue()


def write_clip(path: Path, video: Video | None, audio: Audio | None, record: Mapping[str, object]) -> None:
    """Write those of the video and audio tracks that the path's format can hold."""
    suffix = path.suffix.lower()
    with atomic(path) as temporary:
        try:
            if suffix == ".mp4" and video:
                write_mp4(temporary, video, audio, record)
            elif suffix in (".wav", ".flac") and audio:
                temporary.write_bytes(encode_audio(audio, suffix[1:]))
            else:
                assert video
                _write_animation(temporary, suffix[1:], video)
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise
            raise OutputError(f"cannot encode {path} ({one_line(error)}); try another format") from error


def _write_animation(path: Path, format: str, video: Video) -> None:
    # Delays are whole ticks. Rounding each frame's end, not its length, keeps the clip's duration.
    tick = 10 if format == "gif" else 1
    ends = np.round(np.arange(len(video.frames) + 1) * 1000 / video.fps / tick).astype(int) * tick
    first, *rest = map(Image.fromarray, video.frames)
    durations = np.diff(ends).tolist()
    first.save(path, format, save_all=True, append_images=rest, duration=durations, loop=0, quality=_QUALITY)


def write_mp4(path: Path, video: Video, audio: Audio | None, record: Mapping[str, object]) -> None:
    write_mp4_frames(path, video.frames, video.fps, audio, record)


def encode_mp4(video: Video, audio: Audio | None, record: Mapping[str, object]) -> bytes:
    """Return the bytes that `write_mp4` writes, using no disk and no descriptor."""
    write_mp4_frames(file := io.BytesIO(), video.frames, video.fps, audio, record)
    return file.getvalue()


def write_mp4_frames(
    file: Path | io.BytesIO,
    frames: Iterable[NDArray[np.uint8]],
    fps: float,
    audio: Audio | None,
    record: Mapping[str, object],
    **x264: str,
) -> None:
    """Write frames as they come, so that they need not all be in memory. `x264` overrides the encoder's options."""
    rest = iter(frames)
    first = next(rest)
    height, width = first.shape[:2]
    with _open_mp4(file) as container:
        container.metadata[MP4_TAG] = json.dumps(record)
        # Without cpu-independent, x264's AVX-512 code gives other bytes from one run to the next.
        options = {"crf": "17", "x264-params": "cpu-independent=1"} | x264
        stream = container.add_stream("libx264", rate=_exact_rate(fps), options=options)
        # Browsers play only 4:2:0, which needs even sides.
        stream.width, stream.height, stream.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        if audio:
            _write_audio_track(container, "aac", audio)
        for pixels in itertools.chain([first], rest):
            even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
            frame = av.VideoFrame.from_ndarray(even, format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        container.mux(stream.encode(None))


def _open_mp4(file: Path | io.BytesIO) -> OutputContainer:
    """Open an MP4 whose index will come first, so that it plays while it downloads."""
    options = {"movflags": "+faststart"}
    if isinstance(file, Path):
        return av.open(str(file), "w", format="mp4", options=options)
    # To move the index, FFmpeg opens what it has written a second time.
    return av.open(file, "w", format="mp4", options=options, io_open=lambda *_: io.BytesIO(file.getvalue()))


def _exact_rate(fps: float) -> Fraction:
    """Return a frame rate as a fraction. NTSC rates such as 23.976 stand for a whole rate times 1000/1001."""
    broadcast = Fraction(round(fps) * 1000, 1001)
    return broadcast if fps != round(fps) and abs(broadcast - fps) < 1e-3 else Fraction(fps).limit_denominator(1001)


def _layout(channels: int) -> str:
    return {1: "mono", 2: "stereo"}.get(channels, f"{channels}c")


def add_audio_stream(container: OutputContainer, format: str, channels: int, rate: int) -> AudioStream:
    """Add a stream with the format's codec, at the lowest sample rate from `rate` up that the codec supports."""
    _, codec, rates = AUDIO_FORMATS[format]
    rate = next((each for each in rates if each >= rate), rates[-1]) if rates else rate
    stream = container.add_stream(codec, rate=rate, layout=_layout(channels))
    assert isinstance(stream, AudioStream)
    if codec == "aac":
        stream.bit_rate = 96_000 * channels
    return stream


def audio_frame(audio: Audio, first_sample: int = 0) -> av.AudioFrame:
    samples = np.ascontiguousarray(audio.samples.clip(-1, 1), dtype=np.float32)
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=_layout(len(samples)))
    frame.sample_rate, frame.pts, frame.time_base = audio.rate, first_sample, Fraction(1, audio.rate)
    return frame


def _write_audio_track(container: OutputContainer, format: str, audio: Audio) -> None:
    stream = add_audio_stream(container, format, len(audio.samples), audio.rate)
    container.mux([*stream.encode(audio_frame(audio)), *stream.encode(None)])
