"""Input videos load as a player shows them, within limits."""

import io
import os
import subprocess
import sys
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from impasto import RequestError
from impasto.media.audio import has_audio
from impasto.media.budget import Budget
from impasto.media.sniff import kind_of
from impasto.media.video import read_video

from clips import as_frame, encoded, noise, numbered, numbers, sound, tone, with_cover, with_sound

LOSSLESS = dict(muxer="mov", codec="png", pix_fmt="rgb24")
NTSC = Fraction(30000, 1001)


def animation(frames, format, **settings):
    first, *rest = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), format, save_all=True, append_images=rest, **settings)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        encoded(noise(5), **LOSSLESS),
        encoded(noise(5), "matroska", "ffv1", "bgr0"),
        encoded(noise(5), "mp4", "libx264rgb", "rgb24", qp="0"),
        encoded(noise(5), "avi", "rawvideo", "bgr24"),
        animation(noise(5), "PNG", duration=100),
        animation(noise(1, 33, 17) + noise(5), "PNG", duration=100, default_image=True),
        animation(noise(5), "WEBP", duration=100, lossless=True),
    ],
    ids=["mov", "mkv", "mp4", "avi", "apng", "apng with a still", "webp"],
)
def test_a_lossless_video_of_odd_size_gives_its_frames(data, tmp_path):
    (path := tmp_path / "http: %d 猫.bin").write_bytes(data)
    for video in (read_video(data), read_video(path)):
        assert np.array_equal(video.frames, noise(5))
        assert (video.fps, video.size, video.has_more, video.warnings) == (10, (33, 17), False, [])
    assert kind_of(data) == "video"


@pytest.mark.parametrize("rate", [NTSC, 24, 60])
@pytest.mark.parametrize(
    ("muxer", "codec"),
    [
        *((muxer, "libx264") for muxer in ("mp4", "matroska", "mpegts", "avi", "flv", "h264")),
        ("webm", "libvpx-vp9"),
        ("avi", "mpeg4"),
        ("mpeg", "mpeg2video"),
    ],
)
def test_each_frame_comes_once_and_in_order_with_b_frames(muxer, codec, rate):
    options = {"x264-params": "b-adapt=0:scenecut=0"} if codec == "libx264" else {}
    frames = np.zeros((25, 16, 208, 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[:, 8 * index : 8 * index + 8] = 255
    video = read_video(encoded(frames, muxer, codec, rate=rate, bf="2", **options))
    assert [np.mean(frame, (0, 2)).argmax() // 8 for frame in video.frames] == [*range(25)] and not video.warnings
    assert video.fps == pytest.approx(float(rate), 1e-4)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_and_flips(turns, mirrored):
    data = encoded(noise(2), **LOSSLESS, setup=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored))
    expected = np.rot90(noise(2), turns, (1, 2))  # counterclockwise, and then the flip
    assert np.array_equal(read_video(data).frames, expected[:, :, ::-1] if mirrored else expected)


def test_pixels_are_made_square_before_the_rotation():
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    video = read_video(encoded(numbered(2), setup=setup))
    assert video.size == video.frames[0].size == (16, 48)


def flat_yuv(rgb, red, blue, full_range=False, size=(32, 16), bits=8):
    """Return a frame of one color from 0 to 1, by the definition of a matrix with these weights for red and blue."""
    luma = red * rgb[0] + (1 - red - blue) * rgb[1] + blue * rgb[2]
    values = np.array([luma, (rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    levels = values * 255 + [0, 128, 128] if full_range else values * [219, 224, 224] + [16, 128, 128]
    frame = av.VideoFrame(*size, "yuv444p" if bits == 8 else "yuv444p10le")
    for plane, level in zip(frame.planes, levels * 2 ** (bits - 8), strict=True):
        plane.update(round(level).to_bytes(1 + (bits > 8), "little") * (plane.buffer_size // (1 + (bits > 8))))
    return frame


def shown(frame, **tags):
    def setup(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)

    video = read_video(encoded([frame], "matroska", "ffv1", frame.format.name, setup=setup))
    return video.frames[0].getpixel((5, 5)), video.warnings


BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


@pytest.mark.parametrize(
    ("matrix", "form", "tags"),
    [
        (BT601, {}, {}),
        (BT709, dict(size=(1280, 720)), {}),
        (BT601, dict(size=(1280, 720)), dict(colorspace=6)),
        (BT709, {}, dict(colorspace=1)),
        (BT709, dict(full_range=True), dict(colorspace=1, color_range=2)),
        (BT709, dict(bits=10), dict(colorspace=1)),
        (BT2020, dict(bits=10), dict(colorspace=9)),
    ],
)
def test_the_matrix_and_range_follow_the_tags_or_else_the_size(matrix, form, tags):
    color, warnings = shown(flat_yuv(np.array([200, 60, 30]) / 255, *matrix, **form), **tags)
    assert color == pytest.approx((200, 60, 30), abs=1) and not warnings


@pytest.mark.parametrize(
    ("transfer", "gray", "white", "peak"),
    [(16, 0.38, 0.58, 0.75), (18, 0.38, 0.75, 1.0)],  # the levels of 26, 203 and 1,000 nits, from ITU-R BT.2408
    ids=["PQ", "HLG"],
)
def test_hdr_is_tone_mapped(transfer, gray, white, peak):
    tags = dict(colorspace=9, color_primaries=9, color_trc=transfer)
    found = [shown(flat_yuv([level] * 3, *BT2020, bits=10), **tags) for level in (0, gray, white, peak)]
    black, middle, bright, brightest = (color for color, _ in found)
    assert black == (0, 0, 0) and min(brightest) >= 253 and 210 < min(bright) <= max(bright) < 240
    assert middle == pytest.approx((100, 100, 100), abs=2)  # 26 / 203 of white, in sRGB
    assert "was tone-mapped" in found[0][1][0]


def test_wide_primaries_are_converted():
    red = flat_yuv([0.9175, 0.2003, 0.1386], *BT709, bits=10)  # sRGB's red in Display P3
    assert shown(red, colorspace=1, color_primaries=12, color_trc=13)[0] == pytest.approx((255, 0, 0), abs=5)


@pytest.mark.parametrize("size", [(33, 17), (1, 1)])
def test_an_odd_size_with_subsampled_color(size):
    video = read_video(encoded(numbered(3, *size), "webm", "libvpx-vp9"))
    assert (video.size, numbers(video)) == (size, [0, 1, 2])


def holed():
    frames = np.full((2, 16, 32, 4), (0, 0, 0, 255), np.uint8)
    frames[1, :, :16, 3] = 0
    return list(frames)


@pytest.mark.parametrize(
    "data",
    [
        encoded(holed(), "mov", "png", "rgba"),
        encoded(holed(), "mov", "prores_ks", "yuva444p10le"),
        encoded(holed(), "webm", "libvpx-vp9", "yuva420p", lossless="1"),
        animation(holed(), "WEBP", duration=100, lossless=True),
    ],
    ids=["png", "prores", "vp9", "webp"],
)
def test_transparency_is_white_and_marks_a_mask(data):
    expected = np.zeros((2, 16, 32))
    expected[1, :, :16] = 255
    assert np.abs(np.array(read_video(data).frames) - expected[..., None]).max() <= 1
    assert np.abs(np.array(read_video(data, mask=True).frames) - expected).max() <= 1


def test_a_mask_is_marked_by_transparency_if_any_frame_has_some():
    white = [np.where(frame == 0, [255, 255, 255, 0], frame).astype(np.uint8) for frame in holed()]
    opaque, _ = read_video(encoded(white, "mov", "png", "rgba"), mask=True).frames
    assert (opaque.mode, opaque.getextrema()) == ("L", (0, 0))
    assert numbers(read_video(encoded(numbered(3)), mask=True)) == [0, 1, 2]


def test_interlaced_frames_are_not_combed():
    frames = np.zeros((6, 64, 64, 3), np.uint8)
    for index, frame in enumerate(frames):  # a bar that moves on between the two fields
        frame[0::2, 8 * index : 8 * index + 4] = frame[1::2, 8 * index + 4 : 8 * index + 8] = 255
    video = read_video(encoded(frames, crf="5", **{"x264-params": "tff=1"}))
    assert len(video.frames) == 6 and not video.warnings
    assert np.abs(np.diff(np.array(video.frames, int)[1:-1, 8:-8], axis=1)).mean() < 3
    assert np.abs(np.diff(frames.astype(int), axis=1)).mean() > 30


@pytest.mark.parametrize("muxer", ["mp4", "matroska"])
def test_a_variable_rate_is_resampled_by_its_timestamps(muxer):
    data = encoded(numbered(8), muxer, rate=20, times=[0, 0.05, 0.1, 0.3, 0.35, 0.5, 0.55, 0.6], bf="0")
    video = read_video(data)
    assert (video.fps, numbers(video)) == (20, [0, 1, 2, 2, 2, 2, 3, 4, 4, 4, 5, 6, 7])
    assert "frame rate varies" in video.warnings[0]
    assert numbers(read_video(data, fps=10)) == [0, 2, 2, 3, 4, 5, 7]


def test_the_last_frame_ends_with_the_track():
    times = [0, 0.05, 0.1, 0.15, 0.2, 0.7, 0.75, 0.8]
    data = encoded(numbered(8), rate=20, times=times, **{"x264-params": "b-adapt=0:scenecut=0"})
    assert numbers(read_video(data)) == [0, 1, 2, 3, *[4] * 10, 5, 6, 7]


def test_a_phone_s_jitter_drops_no_frame():
    times = (np.arange(28) + np.random.default_rng(0).uniform(-0.1, 0.1, 28)).clip(0) / 30
    video = read_video(encoded(numbered(28), rate=30, times=list(times)))
    assert (numbers(video), video.warnings) == ([*range(28)], []) and video.fps == pytest.approx(30, 0.01)


@pytest.mark.parametrize(
    ("own", "asked", "expected"),
    [
        (30, 10, [0, 3, 6, 9]),
        (30, 16, [0, 1, 3, 5, 7, 9, 11]),
        (8, 16, [index // 2 for index in range(24)]),
        (NTSC, 29.97, [*range(12)]),
        (30, 0.01, [0]),
    ],
)
def test_another_rate_takes_the_frame_that_is_on_screen(own, asked, expected):
    video = read_video(encoded(numbered(12), "matroska", rate=own), fps=asked)
    assert (numbers(video), video.fps, video.warnings) == (expected, asked, [])


@pytest.mark.parametrize(
    ("delays", "fps", "expected"),
    [
        ([100, 300, 100, 200], 10, [0, 1, 1, 1, 2, 3, 3]),
        (0, 10, [0, 1, 2, 3]),
        ([40, 40, 40, 50, 40, 40], 24, [*range(6)]),
        (70, 1 / 0.07, [0, 1, 2, 3]),
    ],
)
def test_a_gif_s_delays(delays, fps, expected):
    video = read_video(animation(numbered(expected[-1] + 1), "GIF", duration=delays))
    assert (numbers(video), video.fps) == (expected, pytest.approx(fps))


@pytest.mark.parametrize(("muxer", "start", "first"), [("mp4", 5, 0), ("matroska", 5, 0), ("mp4", -0.3, 3)])
def test_a_late_start_adds_no_frame_and_an_edit_list_hides_some(muxer, start, first):
    video = read_video(encoded(numbered(10), muxer, times=[start + index / 10 for index in range(10)]))
    assert (numbers(video), video.warnings) == ([*range(first, 10)], [])


def test_joined_streams_keep_their_order_and_the_first_size():
    video = read_video(encoded(numbered(4), "mpegts") + encoded(numbered(8, 64, 64)[4:], "mpegts"))
    assert [round((frame.getpixel((16, 8))[0] - 20) / 8) for frame in video.frames] == [*range(8)]
    assert {frame.size for frame in video.frames} == {(32, 16)} and video.frames[-1].getpixel((2, 8)) == (0, 0, 0)
    assert any("size changes" in warning for warning in video.warnings)


def test_the_default_track_is_shown():
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        streams = [container.add_stream("libx264", rate=10, width=32, height=16) for _ in range(2)]
        streams[1].disposition = av.stream.Disposition.default
        for stream, frame in zip(streams, numbered(2), strict=True):
            container.mux([*stream.encode(as_frame(frame)), *stream.encode(None)])
    assert numbers(read_video(file.getvalue())) == [1]


def test_a_folder_is_read_in_natural_order(tmp_path):
    with pytest.raises(RequestError, match="holds no images"):
        read_video(tmp_path)
    for index, frame in enumerate(numbered(12)):
        Image.fromarray(frame).save(tmp_path / f"shot 2_{index}.{'PNG' if index % 2 else 'jpg'}")
    (tmp_path / "._shot 2_1.PNG").write_text("left by macOS")
    (tmp_path / "Thumbs.db").write_text("left by Windows")
    video = read_video(tmp_path)
    assert (numbers(video), video.fps) == ([*range(12)], None)
    assert (numbers(video := read_video(tmp_path, fps=5, num_frames=3)), video.has_more) == ([0, 1, 2], True)
    assert numbers(read_video(tmp_path / "shot 2_3.PNG")) == [3]
    Image.new("RGB", (8, 8)).save(tmp_path / "thumbnail.png")
    with pytest.raises(RequestError, match=r"thumbnail.png is 8x8, and shot 2_0.jpg is 32x16"):
        read_video(tmp_path)


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[encoded(numbered(3))], daemon=True).start()
    assert numbers(read_video(pipe)) == [0, 1, 2]


@pytest.mark.parametrize("data", [encoded(numbered(20)), animation(numbered(20), "GIF")], ids=["mp4", "gif"])
def test_limits(data):
    assert [read_video(data, num_frames=count).has_more for count in (19, 20, 21)] == [True, False, False]
    assert numbers(read_video(data, num_frames=3, max_frames=3, max_bytes=3 * 32 * 16 * 4)) == [0, 1, 2]
    for limit, message in [
        (dict(max_frames=19), "19 frames; shorten it"),
        (dict(fps=1e9), "10,000 frames"),
        (dict(max_bytes=20 * 32 * 16 * 4 - 1), "MB once decoded, at frame 20 of 32x16; shorten it or scale it down"),
        (dict(max_pixels=511), "511 pixels; scale it down"),
    ]:
        with pytest.raises(RequestError, match=f"^clip: .*over the limit of .*{message}"):
            read_video(data, "clip", **limit)
    for budget in (Budget(max_frames=19), Budget(max_pixels=511), Budget(max_bytes=30 * 32 * 16 * 4)):
        with budget.applied(), pytest.raises(RequestError, match="over the limit"):
            read_video(data), read_video(data)


def test_frames_are_scaled_down_only_if_memory_demands_it():
    data = encoded(numbered(20))
    assert read_video(data, min_size=(8, 8)).frames[0].size == (32, 16)
    video = read_video(data, min_size=(8, 8), max_bytes=10 * 32 * 16 * 4)
    assert ({frame.size for frame in video.frames}, video.size, numbers(video)) == ({(16, 8)}, (32, 16), [*range(20)])


def test_scaled_frames_do_not_depend_on_the_outputs_size_if_they_need_not():
    data, room = encoded(numbered(20)), 10 * 32 * 16 * 4
    assert read_video(data, min_size=(4, 4), max_bytes=room).frames[0].size == (16, 8)
    assert read_video(data, min_size=(4, 4), max_bytes=room // 4).frames[0].size == (8, 4)
    assert read_video(data, min_size=(20, 4), max_bytes=room).frames[0].size == (20, 10)


def test_what_a_header_does_not_state_is_limited_too():
    grows = encoded(numbered(4), "h264") + encoded(numbered(2, 64, 64), "h264")
    with pytest.raises(RequestError, match="64x64 is over the limit"):
        read_video(grows, max_pixels=1000)
    with pytest.raises(RequestError, match="over the limit on decoding work"):
        read_video(encoded(numbered(25), "h264") * 50, fps=0.001, max_frames=5)


@pytest.mark.parametrize("share", [0.5, 0.75, 0.95])
@pytest.mark.parametrize(
    "data",
    [
        encoded(noise(20, 32, 32), flags={"movflags": "frag_keyframe+empty_moov"}, g="5"),
        encoded(noise(20, 32, 32)),
        encoded(noise(20, 32, 32), "matroska"),
        encoded(noise(20, 32, 32), "avi", "mjpeg", "yuvj420p"),
        encoded(noise(20, 32, 32), "asf", "wmv2"),
        encoded(noise(20, 32, 32), "mxf", "mpeg2video", rate=25),
        encoded(noise(20, 32, 32), "ogg", "libvpx"),
        *(animation(noise(20, 32, 32), format, duration=100) for format in ("GIF", "PNG", "WEBP")),
    ],
    ids=["fragmented mp4", "mp4", "mkv", "avi", "wmv", "mxf", "ogg", "gif", "apng", "webp"],
)
def test_a_truncated_file_is_never_a_silent_short_clip(data, share):
    assert not read_video(data).warnings
    try:
        video = read_video(data[: int(len(data) * share)])
    except RequestError as error:
        assert error.field == "video_path"
    else:
        assert any("cut short" in warning for warning in video.warnings)


def test_damage_is_reported():
    data = bytearray(encoded(noise(20, 64, 64)))
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    assert any("damaged" in warning for warning in read_video(bytes(data)).warnings)


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (b"", None, "is not a video"),
        (b"some words " * 500, None, "is not a video"),
        (sound(tone(8000), 8000), "audio", "has no video track"),
        (with_cover(tone(8000), 8000), "audio", "has no video track"),
        ("missing.mp4", None, "cannot read missing.mp4"),
        (3, None, "should be a path or bytes"),
    ],
    ids=["empty", "text", "audio", "cover art", "missing", "number"],
)
def test_what_is_no_video_is_refused(source, kind, message):
    with pytest.raises(RequestError, match=f"video_path: .*{message}"):
        read_video(source)
    assert not isinstance(source, bytes) or kind_of(source) == kind


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "ffconcat version 1.0\nfile own.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nown.ts\n#EXT-X-ENDLIST\n"),
    ],
    ids=["concat", "hls"],
)
def test_a_playlist_cannot_name_another_file(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.ts").write_bytes(encoded(numbered(10), "mpegts"))
    (tmp_path / name).write_text(text)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(video=0)).width == 32
    for source in (name, text.encode()):
        with pytest.raises(RequestError, match="is not a video"):
            read_video(source)
    assert kind_of(text.encode()) is None


def test_a_video_with_sound_is_a_video(tmp_path):
    assert not any(has_audio(each, "") for each in (encoded(numbered(2)), animation(numbered(2), "GIF"), tmp_path))
    for muxer in ("mp4", "matroska", "mpegts", "flv"):
        data = with_sound(tone(44100), 44100, muxer)
        assert (kind_of(data), numbers(read_video(data)), has_audio(data, "")) == ("video", [*range(10)], True)


def test_the_readers_import_no_torch():
    modules = ", ".join(f"impasto.media.{name}" for name in ("audio", "image", "sniff", "tensors", "video"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
