"""The tuning report: its media as decoded here, and the page in headless Chromium."""

import base64
import io
import re
import statistics
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from impasto.accelerators.forecast.plan import Plan, Score, Target
from impasto.tune.metrics import PSNR, SSIM
from impasto.tune.report import charts, page, render
from impasto.tune.results import Candidate, Example, Share, Tuning
from impasto.tune.tracks import tracks_of

from chromium import launch_chromium
from helpers import PROMPT

TARGET = Target(model="/models/" + "long" * 30, fingerprint="", scheduler="", scheduler_settings={}, settings={})
FPS, RATE = 8, 16000
MARKUP = '</script><img src="x" onerror="document.title = 1">'


def candidate(label, speed, scores, floor=None, coverage=None):
    figures = dict(mean=statistics.fmean(scores), worst=min(scores), floor=floor, coverage=coverage)
    below = None if floor is None else sum(each < floor for each in scores)
    score = Score(samples=len(scores), cut=speed, speed=speed, mean_psnr=0, worst_psnr=0, below=below, **figures)
    plan = Plan(fitted_for=TARGET, steps=2, first_loop=2, computed=[0], score=score)
    return Candidate(plan, label, (label.split()[0],), scores)


def tuning_of(pairs, metric=None, prompt=PROMPT, floor=None):
    """Return a tuning with one candidate, whose runs are these pairs of a full run and an output, the worst first."""
    metric = metric or PSNR()
    scores = [metric.score(output, reference) for reference, output in pairs]
    best = candidate("forecast of 4 steps", 3, scores, floor)
    examples = [
        Example(prompt, k, scores[k], k + 1, lambda full=full: full, lambda output=output: output, FPS, RATE)
        for k, (full, output) in enumerate(pairs)
    ]
    shares = [Share("forecast", "4 steps", 3, 1)]
    return Tuning("12 steps at 3x", metric, best, [best], shares, examples, ["It holds."], {"int8": "it is slower"})


@pytest.fixture(scope="module")
def images(demo):
    call = dict(prompt=PROMPT, seed=1, num_inference_steps=12)
    return tracks_of(demo.generate(**call)), tracks_of(demo.generate(**call, speedup=3))


def audio(hertz):
    return {"samples": 0.5 * np.sin(2 * np.pi * hertz / RATE * np.arange(3 * RATE, dtype=np.float32))[None]}


def videos():
    """Return two videos with odd sides. Frame k is grey at 8k, and the plan's is 10 redder, or 20 in frame 5."""
    reference = np.broadcast_to(np.arange(0, 192, 8, dtype=np.uint8)[:, None, None, None], (24, 21, 35, 3))
    output = reference.copy()
    output[..., 0] += 10
    output[5, ..., 0] += 10
    return {"pixels": reference} | audio(200), {"pixels": output} | audio(300)


def embedded(html, media_type):
    return [io.BytesIO(base64.b64decode(data)) for data in re.findall(f'"data:{media_type};base64,(.*?)"', html)]


def test_images_and_audio_are_kept_without_loss(images):
    html = render([tuning_of([images]), tuning_of([(audio(200), audio(300))])])
    for file, tracks in zip(embedded(html, "image/webp"), images, strict=True):
        assert np.array_equal(Image.open(file), tracks["pixels"][0])
    full, planned = audio(200)["samples"], audio(300)["samples"]
    for file, expected in zip(embedded(html, "audio/flac"), (full, planned, 8 * (planned - full)), strict=True):
        with av.open(file) as container:
            samples = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)
        assert np.abs(samples / 2**15 - expected.clip(-1, 1)).max() <= 2**-15


def test_the_codec_adds_no_difference_to_identical_videos():
    noise = {"pixels": np.random.default_rng(0).integers(0, 256, (4, 272, 320, 3), np.uint8)}
    with av.open(*embedded(render([tuning_of([(noise, noise)])]), "video/mp4")) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert np.abs(frames[:, 8:280].astype(int) - noise["pixels"]).mean() > 10  # the codec does lose much
    assert frames[:, -280:-8].max() < 8  # the least real difference, one level, would show as 8


def test_a_full_file_keeps_the_worst_and_the_median_and_says_so(images, monkeypatch):
    tuning = tuning_of([images] * 7)
    tuning = replace(tuning, examples=tuning.examples[:4])
    html = render([tuning])
    assert re.findall(r"<h4>(.*) of 7</h4>", html) == ["Worst", "2nd worst", "3rd worst", "Median"]
    assert "leaves out" not in html
    each = sum(len(file.getvalue()) for file in embedded(html, "image/webp")) / 4 * 4 / 3
    monkeypatch.setattr(page, "MEDIA_BYTES", int(2.5 * each))
    html = render([tuning])
    assert re.findall(r"<h4>(.*) of 7</h4>", html) == ["Worst", "Median"]
    assert "leaves out 2 of the 4 examples" in html


def test_the_front_has_the_candidates_that_none_beats():
    figures = {"a": (1.2, 100), "b": (2, 45), "c": (1.9, 44), "d": (4, 30), "e": (4, 33), "f": (0.8, 50)}
    tried = [candidate(name, speed, [mean]) for name, (speed, mean) in figures.items()]
    front = charts.front(tried, tried[1], PSNR(), 33, with_worst=False)
    assert [point.candidate.label for point in front.line] == ["e", "b", "a"]
    assert front.floor == front.line[0].y
    assert (front.chosen.x, "2x") in front.x_ticks
    assert (front.chosen.y, "45") in front.y_ticks
    assert all(0 < point.x < 100 and 0 < point.y < 100 for point in front.points)


@pytest.mark.parametrize(
    ("metric", "scores", "floor", "under"),
    [
        (PSNR(), [20, 29.99, 30, 30.01, 45, 100], 30, 2),
        (PSNR(), [100, 100], None, 0),
        (PSNR(), [-4, 100], 100, 1),
        (SSIM(), [-0.2, 0.9499, 0.95, 0.99999, 1], 0.95, 2),
    ],
)
def test_no_bar_of_the_histogram_crosses_the_floor(metric, scores, floor, under):
    chart = charts.histogram(scores, metric, floor)
    assert sum(bar.count for bar in chart.bars) == len(scores)
    assert sum(bar.count for bar in chart.bars if floor and bar.x + bar.width <= chart.floor + 1e-9) == under
    assert sum(bar.count for bar in chart.bars if bar.under_floor) == under
    assert all(bar.x >= 0 and bar.x + bar.width <= 100 for bar in chart.bars)
    assert chart.ticks[-1][1] == "identical"


def test_the_verdict_has_the_test_runs_and_the_table_the_validation_runs():
    chosen, other = candidate("forecast", 3, [41, 43], 30), candidate("forecast", 5, [25, 27], 30)
    tested = candidate("forecast", 3, [29, 37, 39], 30, coverage=0.5)
    html = render([Tuning("", PSNR(), tested, [other, chosen], [], [], [], {})])
    assert re.findall(r"<dd>(.*?)</dd>", html)[:4] == ["3.00x", "2 <small>of 3</small>", "35.0 dB", "29.0 dB"]
    assert re.findall(r"<td>(.*?)</td>", html) == ["5.00x", "26.0 dB", "25.0 dB", "3.00x", "42.0 dB", "41.0 dB"]
    assert html.index('<tr class="chosen">') > html.index("<td>5.00x")


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Open a report, and fail on any error of the page or any request beyond its file."""
    faults, tabs = [], []

    def visit(*tunings, width=1280):
        (file := tmp_path / "report.html").write_text(render(tunings), "utf-8")
        tabs.append(tab := browser.new_page(viewport={"width": width, "height": 800}, has_touch=True, offline=True))
        tab.on("pageerror", faults.append)
        tab.on("console", lambda message: faults.append(message.text))
        tab.on("request", lambda sent: sent.url.startswith(("data:", file.as_uri())) or faults.append(sent.url))
        tab.goto(file.as_uri())
        return tab

    yield visit
    for tab in tabs:
        tab.close()
    assert not faults


def on_screen(tab, width, height):
    """Return what the viewer shows, sampled at each pixel's centre, without the label over its corner."""
    shot = Image.open(io.BytesIO(tab.locator(".frame").screenshot(style=".showing { display: none }")))
    return np.asarray(shot.convert("RGB").resize((width, height), Image.Resampling.NEAREST)).astype(int)


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def until(tab, condition):
    """Wait for a condition of the page. Playwright's own wait needs eval, which the page's policy forbids."""
    tab.evaluate(f"""async () => {{
        const [video, sounds] = [document.querySelector("video"), [...document.querySelectorAll("audio")]];
        for (const end = Date.now() + 30000; !({condition}); await new Promise(requestAnimationFrame))
            if (Date.now() > end) throw Error("timed out");
    }}""")


@pytest.mark.long
def test_click_tap_and_keys_flip_between_the_exact_pixels(visit, images):
    full, planned = (tracks["pixels"][0].astype(int) for tracks in images)
    assert not np.array_equal(full, planned)
    tab = visit(tuning_of([images]))
    frame = tab.locator(".frame")
    assert frame.bounding_box()["width"] > 400
    assert np.array_equal(on_screen(tab, 64, 64), planned)
    for act, name, expected in [
        (frame.click, "Full run", full),
        (frame.tap, "Plan", planned),
        (lambda: frame.press("Space"), "Full run", full),
        (lambda: frame.press("ArrowRight"), "Plan", planned),
        (lambda: press(tab, "Difference"), "Difference", (8 * np.abs(full - planned)).clip(max=255)),
    ]:
        act()
        expect(tab.get_by_role("button", pressed=True)).to_have_text(name)
        if name == "Difference":
            until(tab, "document.querySelector('canvas').getContext('2d').getImageData(0, 0, 1, 1).data[3]")
        assert np.array_equal(on_screen(tab, 64, 64), expected), name


@pytest.mark.long
def test_a_video_plays_with_its_sound_and_flips_within_a_frame(visit):
    tab = visit(tuning_of([videos()], SSIM()))
    expect(tab.get_by_text("SSIM does not score the audio")).to_be_visible()
    assert (on_screen(tab, 35, 21) == [60, 40, 40]).all()  # the worst frame, exactly

    press(tab, "Play")
    until(
        tab,
        "video.currentTime > 1 && sounds.every(s => !s.paused && Math.abs(s.currentTime - video.currentTime) < 0.3)",
    )
    until(tab, "sounds.map(s => +s.muted).join('') == '101'")
    tab.locator(".frame").click()
    until(tab, "sounds.map(s => +s.muted).join('') == '011' && !video.paused")
    press(tab, "Pause")
    until(tab, "sounds.every(s => s.paused)")

    tab.get_by_label("Frame", exact=True).fill("0")
    tab.get_by_label("Frame", exact=True).fill("15")
    until(tab, "!video.seeking")
    for name, colour in {"Full run": [120, 120, 120], "Plan": [130, 120, 120], "Difference": [80, 0, 0]}.items():
        press(tab, name)
        assert np.abs(on_screen(tab, 35, 21) - colour).max() <= 3  # a frame is 8 from the next
    press(tab, "Worst frame")
    assert (on_screen(tab, 35, 21) == [160, 0, 0]).all()


@pytest.mark.long
def test_an_audio_player_takes_over_at_the_same_moment(visit):
    tab = visit(tuning_of([(audio(200), audio(300))]))
    tab.locator("h1").click()  # a page may play only after a gesture
    taken_at = tab.evaluate("""async () => {
        const [first, second] = document.querySelectorAll("audio");
        Object.assign(first, { currentTime: 1, playbackRate: 1 / 16 }); // so that it cannot end first
        await first.play();
        await second.play();
        return first.paused && second.currentTime;
    }""")
    assert taken_at >= 1


@pytest.mark.long
def test_a_phone_shows_any_report_without_overflow_or_running_its_prompts(visit, images):
    large = {"pixels": images[0]["pixels"].repeat(8, 1).repeat(16, 2)}
    tab = visit(
        tuning_of([images], prompt=MARKUP + "\udcff", floor=30),
        tuning_of([(large, large)], prompt="x" * 5000),
        tuning_of([videos()], SSIM(), prompt=None, floor=0.99999),
        tuning_of([(audio(200), audio(300))]),
        width=375,
    )
    expect(tab.get_by_text(MARKUP)).to_be_visible()
    assert "None" not in tab.locator("main").inner_text()
    tab.get_by_text("Whole prompt").click()
    tab.locator(".point .marker").first.tap()
    expect(tab.locator(".front figcaption").first).to_contain_text("forecast of 4 steps: 3.00x")
    frame = tab.locator(".large .frame")
    assert frame.bounding_box()["width"] < 375
    press(tab, "Actual size")
    assert frame.bounding_box()["width"] == 1024
    assert tab.evaluate("document.documentElement.scrollWidth") == 375
