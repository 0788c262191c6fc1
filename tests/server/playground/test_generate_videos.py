"""The playground's generate panel with a video model, in headless Chromium."""

import io
import json
import re
from datetime import datetime

import numpy as np
import pytest
from playwright.sync_api import expect

import tiny
from helpers import PROMPT
from playground_page import PHONE, facts, frames_of, plays, visit
from serving import Server, data_url, finished, png, wait_for

pytestmark = pytest.mark.long

GUIDED = {"spatio_temporal_guidance_blocks": tiny.CALLS["ltx2"]["spatio_temporal_guidance_blocks"]}
CLIP = {"width": 64, "height": 64, "num_frames": 9, "num_inference_steps": 4, "max_sequence_length": 32}
EXTRAS = "Other pipeline arguments (JSON)"
ENDLESS = 4000  # steps
COUNT_WRITES = """{
  const { put } = IDBObjectStore.prototype;
  window.writes = 0;
  IDBObjectStore.prototype.put = function (...given) {
    window.writes++;
    return put.apply(this, given);
  };
}"""


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory, folder):
    warmup = json.dumps(CLIP | {"diffusers_kwargs": GUIDED})
    flags = ["--warmup-request", warmup, "--max-steps", ENDLESS]
    with Server(tmp_path_factory.mktemp("page"), folder("ltx2"), *flags) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with visit(browser, server, viewport=PHONE) as page:
        page.more()
        page.fill({"Prompt": PROMPT, "Width": 64, "Height": 64, "Frames": 9, "Steps": 4, "Prompt tokens": 32})
        page.fill({EXTRAS: json.dumps(GUIDED)})
        yield page
    for video in listed(server):
        server.http.delete(f"/v1/videos/{video['id']}")


def listed(server):
    return server.http.get("/v1/videos").json()["data"]


def from_api(server, **fields):
    """Make a video as another client would, and return its frames."""
    body = CLIP | {"prompt": "a fox", "diffusers_kwargs": GUIDED} | fields
    reply = server.http.post("/v1/videos", json=body)
    assert reply.is_success, reply.text
    video = finished(server, reply.json()["id"])
    return frames_of(io.BytesIO(server.http.get(video["outputs"][0]["url"]).content))


def test_a_video_is_kept_with_its_settings_and_input_until_it_is_deleted(page, server):
    page.choose("Input image", png(tiny.GRADIENT))
    page.fill({"Guidance": 2, "Negative prompt": "blur"})
    first = frames_of(page.download(page.run()[0]))
    page.tab.add_init_script(COUNT_WRITES)
    page.tab.reload()
    expect(page.field("Frames")).to_have_value("9")
    assert plays(page.tiles.locator("video"))
    assert page.tab.evaluate("writes") == 0  # or the tile would seem to be running until its input was stored again
    (video,) = listed(server)
    assert facts(page.tiles)["Seed"] == str(video["seed"])
    assert (
        datetime.fromisoformat(page.tiles.locator("time").get_attribute("datetime")).timestamp() == video["expires_at"]
    )

    page.press("Remove file.png")
    page.fill({"Guidance": 5, "Prompt": "another"})
    page.press("Reuse", page.tiles)
    expect(page.message).to_have_text("Its settings are in the form.")
    assert np.array_equal(frames_of(page.download(page.run()[0])), first)

    page.tab.on("dialog", lambda dialog: dialog.accept())
    page.press("Delete", page.tiles.last)
    expect(page.tiles).to_have_count(1)
    assert server.http.get(f"/v1/videos/{video['id']}").status_code == 404


def test_the_video_of_another_client_is_made_again(page, server):
    unusual = dict(negative_prompt="blur", guidance_scale=2, scheduler_config={"shift_terminal": 0.2}, speedup=2)
    expected = from_api(server, input_reference=data_url(tiny.GRADIENT), seed=2**62 + 1, fps=12, **unusual)
    page.tab.reload()
    page.press("Reuse", page.tiles)
    expect(page.message).to_have_text(re.compile("^Not all .* does not have the files for Input image"))
    expect(page.field("Input image")).to_have_accessible_description(re.compile("no longer at hand"))
    page.choose("Input image", png(tiny.GRADIENT))
    assert np.array_equal(frames_of(page.download(page.run()[0])), expected)


def test_a_failed_video_says_why_and_can_be_deleted(page, server):
    page.fill({EXTRAS: '{"stg_scale": [1, 2]}'})
    page.press("Generate")
    expect(page.field(EXTRAS)).to_have_accessible_description("The model cannot take it. Change it.")
    page.tab.reload()
    expect(page.tiles).to_contain_text("This video failed")
    expect(page.tiles).to_contain_text("Other pipeline arguments: The model cannot take it.")
    expect(page.tiles).to_contain_text("Expires")
    page.press("Delete", page.tiles)
    expect(page.tiles).to_have_count(0)
    assert listed(server) == []


def test_a_tile_goes_when_its_video_expires(page, server):
    page.tab.clock.install()
    page.run()
    (video,) = listed(server)
    with page.tab.expect_response(f"**/{video['id']}"):  # by a clock that is ahead of the server's
        page.tab.clock.fast_forward("25:00:00")
    expect(page.tiles).to_have_count(1)
    server.http.delete(f"/v1/videos/{video['id']}").raise_for_status()
    wait_for(lambda: page.tab.clock.fast_forward("01:00:00") or not page.tiles.count(), "the tile to go")
    expect(page.viewer).to_contain_text("This model makes video")


def test_a_running_video_stays_in_view_until_it_has_been_cancelled(page, server):
    page.refusals = "ERR_INTERNET_DISCONNECTED"
    page.fill({"Steps": ENDLESS})
    page.press("Generate")
    running = page.viewer.locator(".running")
    expect(running).to_contain_text(f"of {ENDLESS}")
    page.tab.evaluate("scrollTo(0, 0)")
    page.tab.reload()
    expect(running.get_by_role("progressbar")).to_be_in_viewport()

    page.tab.context.set_offline(True)
    expect(page.state).to_have_text("Unreachable")
    page.press("Cancel", running)
    expect(page.message).to_contain_text("The video was not cancelled")
    expect(running).to_contain_text("Waiting for the server")
    page.tab.context.set_offline(False)
    expect(page.message).to_be_empty()
    expect(running).to_contain_text(f"of {ENDLESS}")
    expect(page.tiles).to_have_count(1)

    page.tab.keyboard.press("Escape")
    expect(page.message).to_have_text("Cancelled.")
    expect(page.tab.locator(".running")).to_have_count(0)
    assert listed(server) == []
    server.idle()


def test_a_comparison_carries_on_after_a_reload(page, server):
    running = {"status": "in_progress", "progress": 50}
    page.tab.route("**/v1/videos/video_*", lambda route: route.fulfill(json=running))
    page.press("Compare")
    expect(page.viewer).to_contain_text("50%")
    page.tab.route("**/v1/videos?*", lambda route: route.fulfill(json={"data": [listed(server)[0] | running]}))
    page.tab.reload()
    expect(page.viewer).to_contain_text("Runs next")
    page.tab.unroute("**/v1/videos/video_*")
    expect(page.viewer.locator(".verdict")).to_contain_text("Speed-up")
    exact, fast = listed(server)
    assert (exact["quality"], exact["seed"], fast["request"]["speedup"]) == ("exact", fast["seed"], 3)
