"""Encoding one output: as bytes, or to a file in the format of its extension."""

import io
import json
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from impasto.errors import OutputError, one_line
from impasto.media.record import MP4_TAG, PNG_KEY
from impasto.utils.files import atomic

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_AUDIO_FORMATS: dict[str, tuple[str, str, tuple[int, ...]]] = {  # container, codec, and its rates if it is choosy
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
    frames: NDArray[np.uint8]  # time x height x width x 3
    fps: float


@dataclass(frozen=True)
class Audio:
    samples: NDArray[np.float32]  # channels x samples
    rate: int


def write_image(path: Path, picture: Image.Image, record: dict[str, Any]) -> None:
    with atomic(path) as scratch:
        _save_image(scratch, picture, path.suffix.lower()[1:], record, _QUALITY)


def encode_image(
    picture: Image.Image, format: str, record: dict[str, Any] | None = None, quality: int | None = None
) -> bytes:
    file = io.BytesIO()
    _save_image(file, picture, format, record, _QUALITY if quality is None else quality)
    return file.getvalue()


def _save_image(
    file: Path | io.BytesIO, picture: Image.Image, format: str, record: dict[str, Any] | None, quality: int
) -> None:
    match format:
        case "png":
            info = PngImagePlugin.PngInfo()
            if record is not None:
                info.add_itxt(PNG_KEY, json.dumps(record))
            picture.save(file, "PNG", pnginfo=info)
        case "jpg" | "jpeg":
            picture.convert("RGB").save(file, "JPEG", quality=quality, subsampling=0)
        case _:
            picture.save(file, format, quality=quality)


def encode_audio(sound: Audio, format: str) -> bytes:
    """As wav, flac, mp3, opus, aac, or pcm, which is bare 16-bit samples. A codec may need a higher rate."""
    muxer, codec, rates = _AUDIO_FORMATS[format]
    file = io.BytesIO()
    try:
        with av.open(file, "w", format=muxer) as container:
            stream = _audio_stream(container, codec, sound, _rate_among(rates, sound))
            container.mux([*stream.encode(_audio_frame(sound)), *stream.encode(None)])
    except av.FFmpegError as error:
        raise OutputError(f"cannot encode this audio as {format} ({one_line(error)}); try another format") from error
    return file.getvalue()


def open_track(file: Any, format: str, rate: int) -> tuple[Any, Any]:
    """A container and its mono stream, for audio whose bytes should leave as soon as they are encoded."""
    muxer, codec, rates = _AUDIO_FORMATS[format]
    soon = {"flush_packets": "1"} | ({"page_duration": "100000"} if muxer == "ogg" else {})
    container, shape = av.open(file, "w", format=muxer, options=soon), Audio(np.zeros((1, 0), np.float32), rate)
    stream = _audio_stream(container, codec, shape, _rate_among(rates, shape))
    container.start_encoding()
    return container, stream


def write_clip(path: Path, video: Video | None, sound: Audio | None, record: dict[str, Any]) -> None:
    """Write the tracks that the format can hold."""
    suffix = path.suffix.lower()
    with atomic(path) as scratch:
        try:
            if suffix == ".mp4" and video:
                write_mp4(scratch, video, sound, record)
            elif suffix in (".wav", ".flac") and sound:
                scratch.write_bytes(encode_audio(sound, suffix[1:]))
            else:
                assert video
                _write_animation(scratch, suffix[1:], video)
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


def _rate_among(rates: tuple[int, ...], sound: Audio) -> int:
    return next((rate for rate in rates if rate >= sound.rate), rates[-1]) if rates else sound.rate


def write_mp4(path: Path, video: Video, sound: Audio | None, record: dict[str, Any]) -> None:
    height, width = video.frames.shape[1:3]
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata[MP4_TAG] = json.dumps(record)
        # Without the second, x264's AVX-512 code gives other bytes from one run to the next.
        options = {"crf": "17", "x264-params": "cpu-independent=1"}
        stream = container.add_stream("libx264", rate=_exact_rate(video.fps), options=options)
        # Browsers play only 4:2:0, which needs even sides.
        stream.width, stream.height, stream.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        if sound:
            audio = _audio_stream(container, "aac", sound, _rate_among(_AAC_RATES, sound))
            container.mux([*audio.encode(_audio_frame(sound)), *audio.encode(None)])
        for pixels in video.frames:
            even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
            frame = av.VideoFrame.from_ndarray(even, format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        container.mux(stream.encode(None))


def _exact_rate(fps: float) -> Fraction:
    """23.976 and its kin are short for a whole rate times 1000/1001."""
    broadcast = Fraction(round(fps) * 1000, 1001)
    return broadcast if fps != round(fps) and abs(broadcast - fps) < 1e-3 else Fraction(fps).limit_denominator(1001)


def _layout(sound: Audio) -> str:
    channels = len(sound.samples)
    return {1: "mono", 2: "stereo"}.get(channels, f"{channels}c")


def _audio_stream(container: Any, codec: str, sound: Audio, rate: int) -> Any:
    stream = container.add_stream(codec, rate=rate, layout=_layout(sound))
    if codec == "aac":
        stream.bit_rate = 96_000 * len(sound.samples)
    return stream


def _audio_frame(sound: Audio) -> av.AudioFrame:
    samples = np.ascontiguousarray(sound.samples.clip(-1, 1), dtype=np.float32)
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=_layout(sound))
    frame.sample_rate, frame.pts, frame.time_base = sound.rate, 0, Fraction(1, sound.rate)
    return frame
