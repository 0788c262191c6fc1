"""Input audio loads from any container, at the rate and channels that a model takes."""

import io
import wave

import numpy as np
import pytest

from impasto import RequestError
from impasto.media.audio import read_audio_input
from impasto.media.budget import Budget
from impasto.media.sniff import kind_of

from clips import encoded, numbered, sound, tone, with_cover, with_sound

NOISE = np.random.default_rng(0).uniform(-1, 1, (2, 8000)).astype(np.float32)


def test_a_wav_is_exact(tmp_path):
    audio = read_audio_input(sound(NOISE * 2, 8000), "audio_path", 8000, 2)
    assert np.array_equal(audio.samples, NOISE * 2) and (audio.samples.dtype, audio.rate) == (np.float32, 8000)
    levels = (NOISE * 32767).astype("<i2")
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(levels.T.tobytes())
    assert np.array_equal(read_audio_input(tmp_path / "a.wav").samples, levels / 32768)


def test_channels_keep_their_level():
    assert np.array_equal(read_audio_input(sound(NOISE, 8000), channels=1).samples, NOISE.mean(0, keepdims=True))
    assert np.array_equal(read_audio_input(sound(NOISE[0], 8000), channels=2).samples, NOISE[[0, 0]])
    surround = np.zeros((6, 8000), np.float32)
    surround[2] = tone(8000)  # the center, which has the speech
    assert np.array_equal(read_audio_input(sound(surround, 8000)).samples, surround)
    for channels in (1, 2):
        mixed = read_audio_input(sound(surround, 8000), channels=channels).samples
        assert np.allclose(mixed, [surround[2] * 0.2929] * channels, atol=1e-3)  # -3 dB, over 1 + 2 x -3 dB


@pytest.mark.parametrize(
    "data",
    [
        sound(tone(44100), 44100, "wav", "pcm_s24le"),
        sound(tone(8000), 8000, "aiff", "pcm_s16be"),
        sound(tone(44100), 44100, "flac", "flac"),
        sound(tone(44100), 44100, "mp3", "libmp3lame"),
        sound(tone(48000), 48000, "ogg", "libopus"),
        sound(tone(44100), 44100, "ipod", "aac"),
        with_cover(tone(44100), 44100),
        with_sound(tone(44100), 44100),
        with_sound(tone(48000), 48000, "matroska", "libopus"),
    ],
    ids=["wav", "aiff", "flac", "mp3", "opus", "m4a", "cover art", "mp4", "mkv"],
)
def test_a_tone_keeps_its_length_pitch_and_phase(data):
    audio = read_audio_input(data, "audio_path", 16000, 1)
    assert (audio.rate, audio.samples.shape) == (16000, (1, 16000))
    assert np.abs(audio.samples[0] - tone(16000))[800:-800].mean() < 0.02
    assert np.array_equal(read_audio_input(data, "audio_path", 16000, 1, seconds=0.25).samples, audio.samples[:, :4000])


def test_a_video_s_sound_starts_with_its_first_frame():
    late = read_audio_input(with_sound(NOISE, 8000, "matroska", "pcm_f32le", start=0.5)).samples
    assert np.array_equal(late, np.pad(NOISE, ((0, 0), (4000, 0))))
    early = read_audio_input(with_sound(NOISE, 8000, "matroska", "pcm_f32le", picture_start=0.5)).samples
    assert np.array_equal(early, NOISE[:, 4000:])


def test_a_stream_may_change_its_rate_and_channels():
    data = sound(tone(16000), 16000, "adts", "aac") + sound([tone(48000)] * 2, 48000, "adts", "aac")
    audio = read_audio_input(data)
    assert len(audio.samples) == 1 and audio.samples.shape[1] / audio.rate == pytest.approx(2.1, abs=0.1)


def test_limits():
    data = sound(NOISE, 8000)
    assert read_audio_input(data, max_seconds=1).samples.shape == (2, 8000)
    assert read_audio_input(data, seconds=0.5, max_seconds=0.5).samples.shape == (2, 4000)
    with pytest.raises(RequestError, match=r"audio_path: is over the limit of 0.9 seconds"):
        read_audio_input(data, max_seconds=0.9)
    with pytest.raises(RequestError, match="over the limit of 3600 seconds"):
        read_audio_input(with_sound(NOISE, 8000, "matroska", "pcm_f32le", start=10**6))
    for budget in (Budget(max_seconds=0.9), Budget(max_bytes=NOISE.nbytes - 1)):
        with budget.applied(), pytest.raises(RequestError, match="over the limit"):
            read_audio_input(data)


@pytest.mark.parametrize(
    ("muxer", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame"), ("matroska", "flac"), ("ogg", "libopus")],
)
def test_a_truncated_file_is_refused_unless_its_start_is_enough(muxer, codec):
    data = sound(np.tile(NOISE, 6), 16000, muxer, codec)
    assert kind_of(data) == "audio"
    with pytest.raises(RequestError, match="is cut short"):
        read_audio_input(data[: len(data) * 2 // 3])
    assert read_audio_input(data[: len(data) * 2 // 3], rate=16000, seconds=0.5).samples.shape == (2, 8000)


def test_a_wav_from_a_pipe_states_no_length():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(1000))
    data = bytearray(file.getvalue())
    data[4:8] = data[40:44] = b"\xff" * 4
    assert read_audio_input(bytes(data)).samples.shape == (1, 500)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"words", "is not audio"), (encoded(numbered(2)), "holds no audio"), (sound(NOISE * np.nan, 8000), "holds NaN")],
    ids=["text", "silent film", "nan"],
)
def test_what_is_no_audio_is_refused(data, message):
    with pytest.raises(RequestError, match=f"audio_path: {message}"):
        read_audio_input(data)
