"""Mono audio for the speech routes: decoding an uploaded file, and encoding a stream chunk by chunk."""

import io
from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from impasto.errors import RequestError
from impasto.media.container import open_container
from impasto.media.write import AUDIO_FORMATS, Audio, add_audio_stream, audio_frame

_LOWEST_RATE, _HIGHEST_RATE = 8000, 48000
_NO_LINKS = {"protocol_whitelist": "none"}  # a playlist would have FFmpeg open the files and URLs that it names


def read_audio(data: bytes, field: str, max_seconds: float) -> Audio:
    """Decode a file's first audio track to mono. Its length is counted while decoding, as a header can be wrong."""
    chunks, count, rate = [], 0, 0
    try:
        with av.open(io.BytesIO(data), "r", container_options=_NO_LINKS, metadata_errors="ignore") as container:
            for frame in _frames(container):
                chunks.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
                count, rate = count + frame.samples, frame.sample_rate
                if count > max_seconds * rate:
                    raise RequestError(f"is over the limit of {max_seconds:g} seconds; send a shorter recording", field)
    except RequestError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        raise RequestError("is not audio that can be read; give a WAV, MP3, FLAC or Ogg file", field) from error
    if not count:
        raise RequestError("holds no audio; check the file", field)
    samples = np.concatenate(chunks)
    if not np.isfinite(samples).all():
        raise RequestError("holds NaN or infinity; check the file", field)
    return Audio(samples.clip(-1, 1)[None], rate)


def read_audio_input(
    source: object,
    field: str = "audio_path",
    rate: int | None = None,
    channels: int | None = None,
    *,
    seconds: float | None = None,
    max_seconds: float = 3600,
) -> Audio:
    """Decode a path or bytes to `rate` and `channels`, or else the file's own. `seconds` takes only the start."""
    chunks, count = [], 0
    with open_container(source, field, "audio") as container:
        resampler = av.AudioResampler("flt", {None: None, 1: "mono", 2: "stereo"}[channels], rate)
        for decoded in (*container.decode(audio=0), None) if container.streams.audio else ():
            for frame in resampler.resample(decoded):
                chunks.append(frame.to_ndarray().reshape(frame.samples, -1))
                count, rate = count + frame.samples, frame.sample_rate
                if count > max_seconds * rate:
                    raise RequestError(f"is over the limit of {max_seconds:g} seconds; send a shorter recording", field)
    if not count or not rate:
        raise RequestError("holds no audio; check the file", field)
    return Audio(np.concatenate(chunks)[: seconds and round(seconds * rate)].T.astype(np.float32, order="C"), rate)


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    resampler = None
    for frame in container.decode(audio=0) if container.streams.audio else ():
        rate = min(max(frame.sample_rate, _LOWEST_RATE), _HIGHEST_RATE)
        resampler = resampler or av.AudioResampler("flt", rate=rate)
        yield from resampler.resample(frame)
    if resampler:
        yield from resampler.resample(None)


class AudioWriter:
    """A streaming encoder. The bytes from `add` and `end` together form one file, whose header states no length."""

    def __init__(self, format: str, rate: int, new_rate: int) -> None:
        self._buffer = _WriteOnlyBuffer()
        self._rate, self._count = rate, 0
        muxer = AUDIO_FORMATS[format][0]
        low_latency = {"flush_packets": "1"} | ({"page_duration": "100000"} if muxer == "ogg" else {})
        self._container = av.open(self._buffer, "w", format=muxer, options=low_latency)
        self._stream = add_audio_stream(self._container, format, 1, new_rate)
        self._container.start_encoding()

    def add(self, samples: NDArray[np.float32]) -> bytes:
        if len(samples):
            frame = audio_frame(Audio(samples[None], self._rate), self._count)
            self._count += len(samples)
            self._container.mux(self._stream.encode(frame))
        return self._buffer.take()

    def end(self) -> bytes:
        with self._container:
            self._container.mux(self._stream.encode(None))
        return self._buffer.take()


class _WriteOnlyBuffer:
    """An output buffer with no `seek`, so that FFmpeg never rewrites bytes that were already sent."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._chunks.append(data)
        return len(data)

    def take(self) -> bytes:
        data, self._chunks = b"".join(self._chunks), []
        return data
