"""Tests of reading a pipeline's output, and of saving it in each file format."""

import errno
import wave
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from diffusers import ImagePipelineOutput
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from PIL import Image, ImageSequence

from impasto import Engine, GenerationError, OutputError, RequestError
from impasto.models.outputs import read_output

import tiny
from helpers import QUICK, psnr

LEVELS = [(0.0, 0), (1.0, 255), (1.001, 255), (0.004, 1), (0.5, 128)]


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize(("value", "level"), LEVELS)
def test_layout_and_range_are_not_guessed(count, value, level):
    images = read_output(ImagePipelineOutput(images=np.full((count, 3, 4, 3), value, np.float32)), None)
    assert np.array_equal(images.images, np.full((count, 3, 4, 3), level)) and not images.frames
    video = read_output(WanPipelineOutput(frames=np.full((1, count, 3, 4, 3), value, np.float32)), None)
    assert np.array_equal(video.frames, np.full((1, count, 3, 4, 3), level)) and not video.images


def test_a_video_and_its_audio_without_a_batch_axis():
    media = read_output({"video": np.zeros((9, 8, 6, 3)), "sound": torch.zeros(2, 50), "sampling_rate": 100}, None)
    assert [entry.shape for entry in media.frames + media.audio] == [(9, 8, 6, 3), (2, 50)]


@pytest.mark.parametrize(
    ("family", "part"), [("flux", "transformer"), ("flux", "vae"), ("ltx2", "vocoder"), ("stableaudio", "vae")]
)
def test_nan_fails_the_request(family, part, folder):
    with Engine.from_pretrained(folder(family), device="cpu") as engine:
        for weight in getattr(engine._model.pipeline, part).parameters():
            weight.data.fill_(torch.nan)
        with pytest.raises(GenerationError, match=r"NaN.*precision"):
            engine.generate(diffusers_kwargs=tiny.CALLS[family])


@pytest.fixture(scope="module")
def image_result(demo):
    return demo.generate(**QUICK)


@pytest.fixture(scope="module")
def video_result(engine):
    """A result with 48 orange frames of rising brightness, and a different tone in each audio channel."""
    result = engine("ltx2").generate(diffusers_kwargs=tiny.CALLS["ltx2"])
    frames = (np.linspace(0.2, 1, 48)[:, None, None, None] * np.full((33, 50, 3), (250, 120, 20))).astype(np.uint8)
    seconds = np.arange(round(48 / 23.976 * 24000)) / 24000
    tones = (0.5 * np.sin(2 * np.pi * np.array([[440], [1000]]) * seconds)).astype(np.float32)
    return replace(result, frames=[frames], audio=[tones], fps=23.976, sample_rate=24000)


def decode_audio(path):
    with av.open(path) as container:
        planar = av.AudioResampler(format="fltp")
        chunks = [out.to_ndarray() for frame in container.decode(audio=0) for out in planar.resample(frame)]
        return np.concatenate(chunks, axis=1), container.streams.audio[0].rate


@pytest.mark.parametrize(
    ("name", "format", "floor"),
    [
        ("a.png", "PNG", 200),
        ("a.JPG", "JPEG", 35),
        ("a.jpeg", "JPEG", 35),
        ("a.WebP", "WEBP", 30),
        ("a.gif", "GIF", 30),
    ],
)
def test_image_formats(name, format, floor, image_result, tmp_path):
    assert image_result.save(tmp_path / "new" / name) == [tmp_path / "new" / name]
    with Image.open(tmp_path / "new" / name) as saved:
        assert saved.format == format
        assert psnr(saved.convert("RGB"), image_result.images[0]) > floor


def test_mp4_holds_every_frame_and_channel(video_result, tmp_path):
    (path,) = video_result.save(tmp_path / "clip.MP4")
    with av.open(path) as container:
        video, audio = container.streams.video[0], container.streams.audio[0]
        assert (video.codec.name, video.pix_fmt, audio.codec.name) == ("h264", "yuv420p", "aac")
        assert video.average_rate == Fraction(24000, 1001)
        assert abs(video.duration * video.time_base - audio.duration * audio.time_base) < 0.05
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video)])
    assert frames.shape == (48, 34, 50, 3)
    assert psnr(frames[:, :33], video_result.frames[0]) > 38
    samples, rate = decode_audio(path)
    assert rate == 24000
    (tones,) = video_result.audio
    assert psnr(samples[:, : tones.shape[1]], tones, peak=1) > 30  # so it is in sync, with its channels in order
    data = path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


def test_mp4_takes_a_sample_rate_that_aac_lacks(video_result, tmp_path):
    samples, rate = decode_audio(replace(video_result, sample_rate=20000).save(tmp_path / "clip.mp4")[0])
    assert samples.shape[1] / rate == pytest.approx(video_result.audio[0].shape[1] / 20000, abs=0.06)


@pytest.mark.parametrize("name", ["clip.gif", "clip.webp"])
def test_an_animation_keeps_its_duration_and_its_audio_goes_beside_it(name, video_result, tmp_path):
    assert video_result.save(tmp_path / name) == [tmp_path / name, tmp_path / "clip.wav"]
    with Image.open(tmp_path / name) as saved:
        durations = [frame.convert("RGB").info["duration"] for frame in ImageSequence.Iterator(saved)]
    assert len(durations) == 48
    assert sum(durations) == pytest.approx(2002, abs=10)
    with wave.open(str(tmp_path / "clip.wav")) as audio:
        assert (audio.getnchannels(), audio.getframerate(), audio.getnframes()) == (2, 24000, 48048)


@pytest.mark.parametrize("name", ["a.wav", "a.FLAC"])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_audio_formats(name, channels, video_result, tmp_path):
    audio = np.resize(video_result.audio[0], (channels, 48048))
    samples, rate = decode_audio(replace(video_result, frames=[], audio=[audio]).save(tmp_path / name)[0])
    assert rate == 24000
    assert np.abs(samples - audio).max() < 1e-4


def test_several_outputs_are_numbered(demo, tmp_path):
    result = demo.generate(num_outputs_per_prompt=2, **QUICK)
    assert result.save(tmp_path / "ring") == [tmp_path / "ring_0.png", tmp_path / "ring_1.png"]
    assert np.array_equal(Image.open(tmp_path / "ring_1.png"), result.images[1])


def test_a_format_that_cannot_hold_the_output_is_refused(image_result, tmp_path):
    with pytest.raises(RequestError, match=r"cannot save image as a.wav; end the name in .png"):
        image_result.save(tmp_path / "a.wav")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_file(image_result, tmp_path, monkeypatch):
    def fill_the_disk(self, path, *args, **kwargs):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.png").write_bytes(b"old")
    monkeypatch.setattr(Image.Image, "save", fill_the_disk)
    with pytest.raises(OutputError, match="No space left"):
        image_result.save(tmp_path / "a.png")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.png": b"old"}
