"""Decodes input audio, for pipelines and the speech routes, and encodes a stream of speech chunk by chunk."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

import av
import numpy as np
from av.audio import AudioStream
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from impasto.errors import RequestError
from impasto.media.budget import budget
from impasto.media.container import file_error, open_container, open_file, video_stream
from impasto.media.truncation import is_truncated
from impasto.media.write import AUDIO_FORMATS, Audio, add_audio_stream, audio_frame

MAX_SECONDS = 3600
_MAX_DECODED_BYTES = 2 * 2**30
_LOWEST_RATE, _HIGHEST_RATE = 8000, 48000  # for speech
_LENGTH_TOLERANCE = 0.2  # seconds; more than a codec's padding


def read_audio(data: bytes, field: str, max_seconds: float) -> Audio:
    """Decode speech to mono, at its own rate if that is a usual one."""
    with open_file(data, field) as file, open_container(file, field, "audio") as container:
        frames = _decoded(container, _track(container, file, field), field, max_seconds, math.inf)
        audio = _joined(frames, field, lambda own: min(max(own, _LOWEST_RATE), _HIGHEST_RATE), 1)
    return Audio(audio.samples.clip(-1, 1), audio.rate)


def read_audio_input(
    source: object,
    field: str = "audio_path",
    rate: int | None = None,
    channels: int | None = None,
    *,
    seconds: float | None = None,
    max_seconds: float = MAX_SECONDS,
) -> Audio:
    """Decode a path or bytes to `rate` and `channels`, or else the file's own. `seconds` takes only the start.

    A video's sound starts with its first frame.
    """
    with open_file(source, field) as file, open_container(file, field, "audio") as container:
        stream = _track(container, file, field)
        delay = _delay(container, stream)
        wanted = math.inf if seconds is None else seconds + max(0, -delay) + _LENGTH_TOLERANCE
        frames = _decoded(container, stream, field, max_seconds, wanted)
        audio = _joined(frames, field, lambda own: rate or own, channels)
        samples, length, stated = audio.samples, audio.samples.shape[1] / audio.rate, _stated_length(container, stream)
        is_short = seconds is None or length < seconds
        if is_short and (is_truncated(file) or length < (stated or 0) - _LENGTH_TOLERANCE):
            raise file_error(file, f"is cut short after {length:.3g} seconds; copy it again, or save it anew", field)
        if "mp4" in container.format.name and stream.duration and stream.time_base:
            end = round(stream.duration * stream.time_base * audio.rate)  # FFmpeg keeps the padding of the last packet
            samples = samples[:, :end] if 0 < length - end / audio.rate < _LENGTH_TOLERANCE else samples
    if delay > 0:
        _check_length(length + delay, field, max_seconds)
        samples = np.pad(samples, ((0, 0), (round(delay * audio.rate), 0)))
    samples = samples[:, max(0, round(-delay * audio.rate)) :]
    if not samples.size:
        raise file_error(file, "has no sound during its video; check the file", field)
    kept = samples if seconds is None else samples[:, : round(seconds * audio.rate)]
    return Audio(np.ascontiguousarray(kept), audio.rate)


def has_audio(source: object, field: str) -> bool:
    """Say whether a video has a sound track. An animation or a folder of frames has none."""
    with suppress(RequestError), open_file(source, field) as file, open_container(file, field, "audio") as container:
        return bool(container.streams.audio)
    return False


def _track(container: InputContainer, file: BinaryIO, field: str) -> AudioStream:
    """Return the audio track that a player would play."""
    if not container.streams.audio:
        raise file_error(file, "holds no audio; check the file", field)
    return max(container.streams.audio, key=lambda each: bool(each.disposition & Disposition.default))


def _delay(container: InputContainer, stream: AudioStream) -> float:
    """Return the seconds from a video's first frame to the start of its sound."""
    tracks = (stream, video_stream(container))
    starts = [
        float(each.start_time * each.time_base)
        for each in tracks
        if each is not None and each.start_time is not None and each.time_base
    ]
    return starts[0] - starts[1] if len(starts) == 2 else 0


def _stated_length(container: InputContainer, stream: AudioStream) -> float | None:
    """Return the seconds in the header of a FLAC or MP3. An MP3 with no such header starts at 0, and has a guess."""
    is_stated = container.format.name == "flac" or (container.format.name == "mp3" and stream.start_time)
    return float(stream.duration * stream.time_base) if is_stated and stream.duration and stream.time_base else None


def _decoded(
    container: InputContainer, stream: AudioStream, field: str, max_seconds: float, wanted: float
) -> Iterator[av.AudioFrame]:
    """Decode `wanted` seconds. They are counted while decoding, as a header can be wrong."""
    length, has_gap = 0.0, False
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:  # a tag or part of a packet at either end is common, and harmless
            has_gap = length > 0
            continue
        for frame in frames:
            if has_gap or frame.sample_rate <= 0:
                raise RequestError(f"is damaged after {length:.3g} seconds; check the file", field)
            length += frame.samples / frame.sample_rate
            _check_length(min(length, wanted - _LENGTH_TOLERANCE), field, max_seconds)
            yield frame
            if length >= wanted:
                return


def _check_length(seconds: float, field: str, max_seconds: float) -> None:
    seconds = round(seconds, 6)  # a sum of many lengths
    if seconds > max_seconds:
        raise RequestError(f"is over the limit of {max_seconds:g} seconds; send a shorter recording", field)
    budget().check_seconds(seconds, field)


def _joined(frames: Iterator[av.AudioFrame], field: str, rate_for: Callable[[int], int], channels: int | None) -> Audio:
    """Join frames at one rate and number of channels. A stream may change both as it goes."""
    first = next(frames, None)
    if first is None:
        raise RequestError("holds no audio; check the file", field)
    rate, channels = rate_for(first.sample_rate), channels or first.layout.nb_channels
    chunks, size = [np.empty((channels, 0), np.float32)], 0
    runs = itertools.groupby(itertools.chain([first], frames), lambda f: (f.layout.name, f.format.name, f.sample_rate))
    for _, run in runs:
        for chunk in _converted(run, rate, channels):
            budget().spend(chunk.nbytes, field)
            if (size := size + chunk.nbytes) > _MAX_DECODED_BYTES:
                raise RequestError(f"is over the limit of {_MAX_DECODED_BYTES >> 20} MB decoded; shorten it", field)
            if not np.isfinite(chunk).all():
                raise RequestError("holds NaN or infinity; check the file", field)
            chunks.append(chunk)
    if not size:
        raise RequestError("holds no audio; check the file", field)
    return Audio(np.concatenate(chunks, axis=1), rate)


def _converted(frames: Iterator[av.AudioFrame], rate: int, channels: int) -> Iterator[NDArray[np.float32]]:
    """Convert frames of one format. Mono is the mean of stereo or is copied, where FFmpeg would change its level."""
    first = next(frames)
    own = first.layout.nb_channels
    if own in (1, channels) or (own, channels) == (2, 1):
        resampler = av.AudioResampler("flt", rate=rate)
    else:
        resampler = av.AudioResampler("flt", f"{max(channels, 2)}c", rate, options={"rematrix_maxval": "1"})
    for given in itertools.chain([first], frames, [None]):
        for frame in resampler.resample(given):
            chunk = np.asarray(frame.to_ndarray(), np.float32).reshape(frame.samples, -1).T
            yield chunk if len(chunk) == channels else chunk.mean(axis=0, keepdims=True).repeat(channels, axis=0)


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
