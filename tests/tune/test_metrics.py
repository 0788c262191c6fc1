"""The metrics of `impasto tune`, with the real facebook/dinov2-small."""

import math

import numpy as np
import pytest
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from impasto.errors import RequestError
from impasto.tune.metrics import IDENTICAL_DB, PSNR, SCORED_FRAMES, SSIM, metric_named


@pytest.fixture(scope="module")
def dinov2():
    return metric_named("dinov2", None, "picture")


@pytest.fixture(params=["psnr", "ssim", "dinov2"])
def metric(request):
    return request.getfixturevalue("dinov2") if request.param == "dinov2" else metric_named(request.param, None, None)


def scene(width=224, height=224, first="circle"):
    """Return a textured ground with an object at its left border, and another in its middle."""
    grain = np.random.default_rng(0).integers(-25, 25, (height // 4, width // 4, 1)) + np.array([90, 140, 70])
    image = Image.fromarray(grain.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    draw.regular_polygon((width // 2, height // 2, 30), 4, fill="navy")
    draw.regular_polygon((30, height // 2, 26), {"circle": 60, "triangle": 3}[first], fill="crimson")
    return np.asarray(image)


def noisy(pixels, sigma, seed=0):
    return (pixels + np.random.default_rng(seed).normal(0, sigma, pixels.shape)).round().clip(0, 255).astype(np.uint8)


def tracks(*frames):
    return {"pixels": np.stack(frames)}


def ssim_by_definition(x, y):
    """Equation 13 of Wang et al. (2004), a window at a time in float64."""
    rows, columns = (np.arange(min(11, side)) - (min(11, side) - 1) / 2 for side in x.shape[:2])
    weights = np.exp(-(rows[:, None] ** 2 + columns**2) / (2 * 1.5**2))
    weights /= weights.sum()
    c1, c2, found = (0.01 * 255) ** 2, (0.03 * 255) ** 2, []
    for top, left, channel in np.ndindex(x.shape[0] - len(rows) + 1, x.shape[1] - len(columns) + 1, 3):
        a, b = (image[top : top + len(rows), left : left + len(columns), channel] for image in (x, y))
        mean_a, mean_b = (weights * a).sum(), (weights * b).sum()
        a, b = a - mean_a, b - mean_b
        above = (2 * mean_a * mean_b + c1) * (2 * (weights * a * b).sum() + c2)
        found.append(above / ((mean_a**2 + mean_b**2 + c1) * ((weights * (a**2 + b**2)).sum() + c2)))
    return np.mean(found)


@pytest.mark.parametrize("size", [(24, 40), (11, 11), (8, 30), (4, 4), (1, 1)])
@pytest.mark.parametrize("sigma", [1, 40])
def test_ssim_follows_its_definition_at_any_size(size, sigma):
    first, second = scene()[80:, 40:][: size[0], : size[1]], scene()[: size[0], : size[1]]
    outputs = noisy(first, sigma), noisy(second, 2 * sigma, seed=3)
    expected = np.mean([ssim_by_definition(outputs[0], first), ssim_by_definition(outputs[1], second)])
    assert 1 - SSIM().score(tracks(*outputs), tracks(first, second)) == pytest.approx(1 - expected, rel=5e-3)


def test_identical_outputs_have_the_highest_score(metric):
    score = metric.score(tracks(scene()), tracks(scene()))
    assert score == metric.identical == metric.from_decibels(IDENTICAL_DB) == metric.from_decibels(math.inf)
    assert metric.decibels(score) == IDENTICAL_DB


@pytest.mark.parametrize("metric", [PSNR(), SSIM()], ids=["psnr", "ssim"])
def test_independent_errors_roughly_add(metric):
    # Not DINOv2: any two noises move its features the same way, so they are not independent there.
    clean = scene()
    outputs = noisy(clean, 1.5, seed=1), noisy(clean, 1.5, seed=2), noisy(noisy(clean, 1.5, seed=1), 1.5, seed=2)
    scores = [metric.score(tracks(output), tracks(clean)) for output in outputs]
    first, second, both = (10 ** (-metric.decibels(score) / 10) for score in scores)
    assert both == pytest.approx(first + second, rel=0.3)


def test_decibels_and_their_inverse(metric):
    score = 20 if metric.name == "psnr" else 0.99
    assert (metric.decibels(score), metric.from_decibels(20)) == pytest.approx((20, score))


def test_dinov2_minds_a_changed_object_more_than_a_shift_or_noise(dinov2):
    reference, changed = tracks(scene()), tracks(scene(first="triangle"))
    shifted = tracks(np.pad(scene(), ((1, 0), (1, 0), (0, 0)), mode="edge")[:-1, :-1])
    for slight in (shifted, tracks(noisy(scene(), 3))):
        assert dinov2.score(changed, reference) < dinov2.score(slight, reference) < 1
    assert SSIM().score(changed, reference) > SSIM().score(shifted, reference)


def test_dinov2_sees_the_border_of_a_wide_image(dinov2):
    reference = scene(512, 96)
    changed, grainy = scene(512, 96, "triangle"), noisy(reference, 2)
    assert dinov2.score(tracks(changed), tracks(reference)) < dinov2.score(tracks(grainy), tracks(reference))


@pytest.fixture
def small_dinov2(tmp_path):
    config = transformers.Dinov2WithRegistersConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    return tmp_path


def test_dinov2_from_a_folder_samples_every_part_of_a_long_video(small_dinov2):
    metric = metric_named("perceptual", str(small_dinov2), "video")
    reference = np.stack([scene()[:8, :8]] * 64)
    seen = []
    for index in range(len(reference)):
        output = reference.copy()
        output[index] = 255
        seen += [index] * (metric.score({"pixels": output}, {"pixels": reference}) < 1)
    assert [index * SCORED_FRAMES // 64 for index in seen] == list(range(SCORED_FRAMES))
    assert len({index % 4 for index in seen}) > 1


def test_only_psnr_scores_the_audio_of_a_video(metric):
    samples = np.ones((2, 100), np.float32)
    score = metric.score(tracks(scene()) | {"samples": samples * 0.9}, tracks(scene()) | {"samples": samples})
    assert score == pytest.approx(20 if metric.name == "psnr" else 1, abs=1e-4)
    assert metric.scores_audio == (metric.name == "psnr")


@pytest.mark.parametrize(
    ("name", "model", "kind", "message"),
    [
        ("sim", None, "picture", "metric: there is no metric 'sim'; did you mean ssim"),
        ("lpips", None, "picture", "metric: .* give psnr, ssim or dinov2"),
        ("ssim", None, "sound", "metric: ssim compares images"),
        ("perceptual", None, "sound", "metric: dinov2 compares images"),
        ("psnr", "facebook/dinov2-small", "picture", "metric_model: the metric psnr uses no model"),
    ],
)
def test_a_metric_that_cannot_apply_is_refused(name, model, kind, message):
    with pytest.raises(RequestError, match=message):
        metric_named(name, model, kind)


def test_audio_from_a_pipeline_that_declares_no_kind_is_refused():
    audio = {"samples": np.ones((1, 100), np.float32)}
    with pytest.raises(RequestError, match="metric: ssim compares images"):
        metric_named("ssim", None, None).score(audio, audio)


def test_a_folder_that_is_not_a_whole_dinov2_is_refused(small_dinov2):
    file = small_dinov2 / "model.safetensors"
    save_file({name: value for name, value in load_file(file).items() if "cls_token" not in name}, file)
    with pytest.raises(RequestError, match=r"metric_model: .* lacks 1 weights"):
        metric_named("dinov2", str(small_dinov2), None)
    file.unlink()
    with pytest.raises(RequestError, match=r"metric_model: cannot load .* check its files"):
        metric_named("dinov2", str(small_dinov2), None)
    transformers.BertConfig().save_pretrained(small_dinov2)
    with pytest.raises(RequestError, match=r"metric_model: .* is a bert model"):
        metric_named("dinov2", str(small_dinov2), None)


def test_a_floor_must_be_in_the_metrics_range(metric):
    metric.check_floor(35 if metric.name == "psnr" else 0.95)
    for floor in (0, -1, math.nan, 101 if metric.name == "psnr" else 35):
        with pytest.raises(RequestError, match="min_score: should be above 0 and at most"):
            metric.check_floor(floor)


def test_a_close_score_is_printed_with_the_digits_that_tell_it_apart():
    assert [SSIM().text(score) for score in (0.8, 0.9876, 0.99987, 1)] == ["0.800", "0.988", "0.99987", "1.000"]
    assert PSNR().text(31.26) == "31.3 dB"
