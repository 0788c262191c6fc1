"""Videos, sounds, tensors and condition objects from files, compared with stock diffusers on the decoded values."""

import functools

import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition
from PIL import Image

from impasto import Engine

from helpers import arrays, same, stock, stock_pipeline
from tiny import conditioned
from tiny.conditioned import CALLS, frames, save_sound, save_video

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

CLIP = frames(11)
MASK = Image.new("L", (32, 32))
MASK.paste(255, (0, 0, 16, 32))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: conditioned.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def run(model):
    """Generate with a model's usual call and these changes."""
    engines = {}

    def generate(name, **changes):
        if name not in engines:
            engines[name] = Engine.from_pretrained(model(name), device="cpu")
        extras = CALLS[name] | changes.pop("diffusers_kwargs", {})
        return engines[name].generate(seed=1, diffusers_kwargs=extras, **changes)

    yield generate
    for engine in engines.values():
        engine.close()


@pytest.fixture(scope="module")
def expected(model):
    load = functools.cache(lambda name: stock_pipeline(model(name)))
    return lambda name, **changes: stock(load(name), 1, **CALLS[name] | changes)


@pytest.fixture
def clip(tmp_path):
    return save_video(tmp_path / "clip.mov", CLIP, fps=12)


def test_video_to_video_plays_at_the_inputs_rate(run, expected, clip):
    result = run("wan-v2v", video_path=clip)
    assert same(arrays(result), expected("wan-v2v", video=CLIP))
    assert result.fps == 12


def test_a_still_mask_covers_every_frame_of_a_clip_that_is_cut_to_the_frame_rule(run, expected, clip):
    result = run("wan-vace", video_path=clip, mask_path=MASK)
    assert same(arrays(result), expected("wan-vace", video=CLIP[:9], mask=[MASK] * 9, num_frames=9))
    assert result.warnings == [
        "video_path: only its first 9 frames are used, as the model takes a multiple of 4, plus 1"
    ]


def test_a_pipeline_that_takes_only_tensors_gets_one(run, expected, tmp_path):
    video = torch.from_numpy(np.stack(CLIP[:5])).permute(0, 3, 1, 2)[None].contiguous() / 255
    result = run("anyflow", video_path=save_video(tmp_path / "clip.mov", CLIP[:5]))
    assert same(arrays(result), expected("anyflow", video=video))


def test_conditions_are_made_from_their_fields(run, expected, tmp_path):
    CLIP[10].save(last := tmp_path / "last.png")
    start = save_video(tmp_path / "start.mov", CLIP[:9], fps=25)
    given = [dict(video=str(start)), dict(image=last.read_bytes(), frame_index=16, strength=0.5)]
    made = [LTXVideoCondition(video=CLIP[:9]), LTXVideoCondition(image=CLIP[10], frame_index=16, strength=0.5)]
    reference = expected("ltx-condition", conditions=made)
    assert same(arrays(run("ltx-condition", diffusers_kwargs=dict(conditions=given))), reference)
    assert same(arrays(run("ltx-condition", diffusers_kwargs=dict(conditions=made))), reference)
    assert same(arrays(run("ltx-condition", video_path=start)), expected("ltx-condition", conditions=made[0]))


def test_a_sound_goes_in_with_its_rate(run, expected, tmp_path):
    waveform = torch.from_numpy(save_sound(file := tmp_path / "tone.wav"))[None]
    reference = expected("stableaudio", initial_audio_waveforms=waveform, initial_audio_sampling_rate=8000)
    assert same(arrays(run("stableaudio", audio_path=file)), reference)
    assert not same(arrays(run("stableaudio")), reference)
