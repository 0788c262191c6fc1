"""Pictures of a run that is under way."""

import numpy as np
import pytest

from impasto import Preview, RequestError

import tiny
from helpers import CIFAR, QUICK, arrays, psnr, same
from loading import load

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")


def previewed(engine, count, **request):
    heard = []
    result = engine.submit(previews=count, listener=heard.append, **request).result()
    return result, [event for event in heard if isinstance(event, Preview)]


@pytest.mark.parametrize("speed", [{}, dict(speedup=3), dict(cache_backend="cache_dit")])
def test_they_close_in_on_the_picture_and_leave_it_alone(speed, demo):
    request = QUICK | dict(num_inference_steps=24) | speed
    result, previews = previewed(demo, 3, **request)
    plain = demo.generate(**request)
    assert same(arrays(result), arrays(plain))
    assert result.metrics["denoiser_calls_computed"] == plain.metrics["denoiser_calls_computed"]
    assert [(preview.output, preview.index) for preview in previews] == [(0, 0), (0, 1), (0, 2)]
    scores = [psnr(preview.image, result.images[0]) for preview in previews]
    assert 15 < scores[0] < scores[1] < scores[2] - 5 < 55


def test_with_a_stochastic_sampler():
    with load(CIFAR["model_path"], revision=CIFAR["revision"]) as engine:
        result, (preview,) = previewed(engine, 1, seed=1, num_inference_steps=30)
    assert 14 < psnr(preview.image, result.images[0]) < 50
    assert np.abs(np.diff(np.asarray(preview.image, float), axis=0)).mean() < 15  # a picture, and not the noise


@pytest.mark.parametrize("family", ["wan22-i2v", "ltx2", "sd", "qwenimage-modular"])
def test_each_output_of_any_family_has_its_own(family, engine):
    call = tiny.ALL_CALLS[family]
    result, previews = previewed(engine(family), 1, seed=1, num_outputs_per_prompt=2, diffusers_kwargs=call)
    finals = result.images or [clip[len(clip) // 2] for clip in result.frames]
    assert sorted(preview.output for preview in previews) == [0, 1]
    for preview in previews:
        assert np.argmax([psnr(preview.image, final) for final in finals]) == preview.output


def test_a_short_run_has_fewer(demo):
    assert [len(previewed(demo, 16, **QUICK | dict(num_inference_steps=n))[1]) for n in (1, 3)] == [0, 2]


def test_refusals(demo, engine):
    with pytest.raises(RequestError, match=r"previews: .*listener"):
        demo.submit(**QUICK, previews=1)
    with pytest.raises(RequestError, match=r"previews: .* 16"):
        previewed(demo, 17, **QUICK)
    with pytest.raises(RequestError, match=r"previews: .*no picture"):
        previewed(engine("stableaudio"), 1, diffusers_kwargs=tiny.CALLS["stableaudio"])
