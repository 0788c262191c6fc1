"""An MP4 that is encoded in memory, against the one that FFmpeg rearranges on disk."""

import numpy as np
import pytest

from impasto.media.write import Audio, Video, encode_mp4, write_mp4


@pytest.mark.parametrize(("frames", "seconds_of_sound"), [(1, 0), (40, 0), (40, 3)])
def test_the_bytes_are_ffmpegs_own(frames, seconds_of_sound, tmp_path):
    random = np.random.default_rng(0)
    video = Video(random.integers(0, 256, (frames, 33, 48, 3), dtype=np.uint8), 12)
    samples = random.uniform(-1, 1, (2, 16000 * seconds_of_sound)).astype(np.float32)
    audio, record = Audio(samples, 16000) if seconds_of_sound else None, {"prompt": "moov stco"}
    write_mp4(path := tmp_path / "clip.mp4", video, audio, record)
    data = encode_mp4(video, audio, record)
    assert data == path.read_bytes() and data.index(b"moov") < data.index(b"mdat")
