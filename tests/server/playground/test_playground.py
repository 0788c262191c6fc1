"""The playground page, in headless Chromium, against real servers."""

import base64
import io
import json
import re
import wave

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from impasto.accelerators.forecast.plan import Plan

import tiny
from helpers import PROMPT, psnr, stock, stock_pipeline
from loading import own_pipeline, write_lora
from playground_page import facts, plays, visit
from serving import Server, png, wait_for

pytestmark = pytest.mark.long

GUIDED = {"spatio_temporal_guidance_blocks": tiny.CALLS["ltx2"]["spatio_temporal_guidance_blocks"]}
CLIP = {"width": 64, "height": 64, "num_frames": 9, "num_inference_steps": 4, "max_sequence_length": 32}
KEY = "s3cret-key"
ENDLESS = 4000  # steps


@pytest.fixture(scope="module")
def image_server(browser, tmp_path_factory, folder, demo):
    files = tmp_path_factory.mktemp("page")
    lora = write_lora(files / "ink.safetensors", own_pipeline(folder("demo")), 0)
    target = demo.processor.target(demo.processor.admit({"prompt": PROMPT, "num_inference_steps": 12}))
    Plan(fitted_for=target, steps=12, first_loop=12, computed=[0, 1, 5, 9]).save(files / "plan.json")
    flags = ["--lora-path", lora, "--lora-scale", 0, "--plan", f"low={files / 'plan.json'}", "--max-steps", ENDLESS]
    with Server(files, "demo", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def video_server(browser, tmp_path_factory, folder):
    warmup = json.dumps(CLIP | {"diffusers_kwargs": GUIDED})
    flags = ["--warmup-request", warmup, "--max-steps", ENDLESS]
    with Server(tmp_path_factory.mktemp("page"), folder("ltx2"), *flags) as server:
        yield server


@pytest.fixture
def page(browser, image_server):
    with visit(browser, image_server) as page:
        page.fill({"Prompt": PROMPT})
        yield page


@pytest.fixture
def video_page(browser, video_server):
    with visit(browser, video_server) as page:
        page.refusals = "404.*variant=preview"  # a job may end while its preview is being asked for
        page.more()
        page.fill({"Prompt": PROMPT, "Width": 64, "Height": 64, "Frames": 9, "Steps": 4, "Prompt tokens": 32})
        page.fill({"Other pipeline arguments (JSON)": json.dumps(GUIDED)})
        yield page


def from_api(server, route="generations", **body):
    reply = server.http.post(f"/v1/images/{route}", json={"prompt": PROMPT} | body).raise_for_status()
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(reply.json()["data"][0]["b64_json"]))))


def test_the_form_follows_the_card(page, image_server):
    defaults = image_server.http.get("/v1/models").json()["data"][0]["fields"]
    expect(page.field("Steps")).to_have_attribute("placeholder", str(defaults["num_inference_steps"]))
    for label in ("Frames", "Seconds", "Guidance", "Strength", "Mask (white is repainted)"):
        expect(page.field(label)).to_be_hidden()
    page.field("Acceleration").select_option(label="Plan: low")
    expect(page.field("Steps")).to_have_attribute("placeholder", "12")


def test_outputs_match_stock_and_can_be_made_again(page, image_server, folder):
    seed = 2**62 + 1  # which a JavaScript number would round
    page.fill({"Seed": seed, "Outputs": 2, "Steps": 4})
    second = page.run()[1]
    assert (facts(second)["Seed"], facts(second)["Calls"]) == (str(seed + 1), "16 of 16")  # 2 outputs, 2 branches
    defaults = image_server.http.get("/v1/models").json()["data"][0]["fields"]
    call = defaults | {"prompt": PROMPT, "num_inference_steps": 4}
    (expected,) = stock(stock_pipeline(folder("demo")), seed + 1, **call)
    assert psnr(page.pixels(second), expected) > 50

    page.fill({"Prompt": "something else", "Steps": 2, "True CFG scale": 9})
    page.press("Reuse", page.gallery.locator(".result").nth(1))
    (again,) = page.run()
    assert psnr(page.pixels(again), expected) > 50
    assert again.locator("img").bounding_box()["width"] >= 400
    expect(page.gallery.locator("img")).to_have_count(3)


def test_a_lora_and_the_block_cache_are_applied(page, image_server):
    page.fill({"Seed": 1, "Steps": 8})
    page.field("ink").check()
    page.fill({"Scale of ink": 0.5})
    page.field("Acceleration").select_option(label="Block cache")
    page.fill({"Threshold": 1})
    (result,) = page.run()
    asked = dict(seed=1, num_inference_steps=8, cache_dit_params={"residual_diff_threshold": 1})
    assert np.array_equal(page.pixels(result), from_api(image_server, lora={"name": "ink", "scale": 0.5}, **asked))
    computed, total = map(int, facts(result)["Blocks"].split(" of "))
    assert computed < total


def test_an_image_and_its_mask_are_sent(page, image_server):
    mask = Image.new("L", tiny.GRADIENT.size)
    mask.paste(255, (0, 0, 32, 32))
    files = {"Input image": png(tiny.GRADIENT), "Mask (white is repainted)": png(mask)}
    for label, data in files.items():
        page.field(label).set_input_files({"name": "file.png", "mimeType": "image/png", "buffer": data})
    page.fill({"Seed": 1, "Steps": 4, "Strength": 0.75})
    image, mask = ("data:image/png;base64," + base64.b64encode(data).decode() for data in files.values())
    expected = from_api(image_server, "edits", image=image, mask=mask, seed=1, num_inference_steps=4, strength=0.75)
    assert np.array_equal(page.pixels(page.run()[0]), expected)


@pytest.mark.parametrize(("method", "steps", "calls"), [("Speedup", 24, "16 of 48"), ("Exact", "", "8 of 24")])
def test_compare_shares_the_seed_and_steps_and_measures(page, method, steps, calls):
    """With Exact chosen, Compare takes the first accelerated method, which is the plan."""
    page.field("Acceleration").select_option(label=method)
    page.fill({"Steps": steps})
    exact, fast = page.run("Compare")
    total = calls.split()[-1]
    assert (facts(exact)["Calls"], facts(fast)["Calls"]) == (f"{total} of {total}", calls)
    assert facts(exact)["Seed"] == facts(fast)["Seed"]
    verdict = facts(page.viewer.locator(".verdict"))
    assert float(verdict["PSNR"][:-3]) == pytest.approx(psnr(page.pixels(exact), page.pixels(fast)), abs=0.051)
    before, after = (float(facts(result)["Time"][:-2]) for result in (exact, fast))
    assert float(verdict["Speed-up"][:-1]) == pytest.approx(before / after, rel=0.3, abs=0.06)  # all three are rounded


def test_the_keyboard_starts_a_job_and_stops_its_work(page, image_server):
    cancelled = image_server.metric("jobs_total", outcome="cancelled")
    page.fill({"Steps": ENDLESS})
    page.tab.keyboard.press("Control+Enter")
    expect(page.viewer).to_contain_text(re.compile(rf"Step [1-9]\d* of {ENDLESS}"))
    page.tab.keyboard.press("Escape")
    expect(page.message).to_have_text("Cancelled.")
    image_server.idle()
    assert image_server.metric("jobs_total", outcome="cancelled") == cancelled + 1


def test_a_preview_shows_while_the_job_runs(page):
    page.fill({"Steps": 600})  # the first preview comes after a ninth of them
    page.press("Generate")
    page.viewer.get_by_alt_text("Preview").wait_for()
    page.press("Cancel")
    expect(page.message).to_have_text("Cancelled.")
    expect(page.gallery).to_be_hidden()


@pytest.mark.parametrize(
    ("label", "value", "words"),
    [
        ("Steps", "many", "integer"),
        ("Outputs", 11, "limit of 10"),
        ("Other pipeline arguments (JSON)", "{", "not JSON"),
    ],
)
def test_an_error_shows_beside_its_field(page, label, value, words):
    page.refusals = "400"
    page.more()
    page.fill({label: value})
    page.more()
    page.press("Generate")
    expect(page.field(label)).to_have_accessible_description(re.compile(words))
    expect(page.field(label)).to_be_focused()
    page.fill({label: "", "Steps": 1})
    page.run()
    expect(page.tab.locator(".error:visible")).to_have_count(0)


def test_text_stays_text_and_fits_a_phone(browser, image_server):
    words = "<img src=x onerror=alert(1)><b>" + "long" * 40
    with visit(browser, image_server, viewport={"width": 360, "height": 740}, color_scheme="dark") as page:
        page.fill({"Prompt": words, "Steps": 12})
        page.run("Compare")
        expect(page.gallery.locator(".words")).to_have_text([words, words])
        assert page.tab.evaluate("document.documentElement.scrollWidth") == 360


def test_a_video_plays_with_audio_and_is_listed_after_a_reload(video_page):
    page = video_page
    (result,) = page.run()
    seed = facts(result)["Seed"]
    assert plays(result.locator("video"))
    page.tab.reload()
    stored = page.gallery.locator(".result").first
    expect(stored).to_contain_text(seed)
    assert plays(stored.locator("video"))
    assert stored.locator("video").evaluate("video => video.videoWidth") == 64
    page.press("Reuse", stored)
    for label, value in {"Prompt": PROMPT, "Seed": seed, "Frames": "9", "Steps": "4"}.items():
        expect(page.field(label)).to_have_value(value)


@pytest.mark.parametrize("reload", [False, True])
def test_cancel_deletes_a_running_video(video_page, video_server, reload):
    page = video_page
    page.fill({"Steps": ENDLESS})
    with page.tab.expect_response(lambda reply: reply.request.method == "POST") as created:
        page.press("Generate")
    job = f"/v1/videos/{created.value.json()['id']}"
    if reload:
        page.tab.reload()
    expect(page.tab.locator(".running")).to_contain_text(f"of {ENDLESS}")
    page.press("Cancel", page.gallery if reload else None)
    expect(page.tab.locator(".running")).to_have_count(0)
    assert video_server.http.get(job).status_code == 404
    video_server.idle()


def test_the_form_says_which_needed_input_it_cannot_send(browser, video_server):
    with visit(browser, video_server) as page:
        expect(page.field("Prompt")).to_be_visible()
        expect(page.tab.locator(".needs")).to_be_hidden()
        models = video_server.http.get("/v1/models").json()
        models["data"][0]["media"]["video"] = {"kind": "video", "required": True}
        page.tab.route("**/v1/models", lambda route: route.fulfill(json=models))
        page.tab.reload()
        expect(page.tab.locator(".needs")).to_contain_text("This model needs video")


def test_a_control_image_is_asked_for_by_that_name(page, image_server):
    models = image_server.http.get("/v1/models").json()
    models["data"][0] |= {"needs_image": True, "media": {"control_image": {"kind": "image", "required": True}}}
    error = {"param": "control_image", "message": "control_image: is required"}
    page.tab.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.tab.route("**/v1/images/generations", lambda route: route.fulfill(status=400, json={"error": error}))
    page.refusals = "400"
    page.tab.reload()
    page.press("Generate")
    expect(page.field("Control image")).to_be_focused()
    expect(page.tab.locator(".needs")).to_be_hidden()


def test_audio_behind_a_key_through_the_servers_states(browser, folder, tmp_path):
    server = Server(tmp_path, folder("stableaudio"), "--warmup-request", '{"audio_length": 1}', key=KEY).start()
    try:
        server.worker.suspend()  # so that it is still loading, however slow the browser is
        wait_for(server.health)
        with visit(browser, server, http_credentials={"username": "anyone", "password": KEY}) as page:
            page.refusals = "/health"
            expect(page.state).to_have_text("Warming up")
            server.worker.resume()
            page.fill({"Prompt": "rain", "Seconds": 1, "Steps": 4})
            expect(page.field("Width")).to_be_hidden()

            server.http.post("/sleep").raise_for_status()
            expect(page.state).to_have_text("Asleep")
            expect(page.tab.get_by_role("button", name="Generate")).to_be_disabled()
            page.press("Wake it", page.tab)

            (result,) = page.run()
            assert plays(result.locator("audio"))
            with wave.open(page.download(result)) as audio:
                assert audio.getnframes() == audio.getframerate()
            expect(result.locator(".waveform i")).not_to_have_count(0)

            server.stop()
            expect(page.state).to_have_text("Unreachable")
            expect(page.gallery.locator("audio")).to_have_count(1)
    finally:
        server.__exit__()
