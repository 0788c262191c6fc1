"""The playground's generate panel with an image model, in headless Chromium."""

import base64
import io
import json
import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from diffusers import FluxInpaintPipeline
from PIL import Image
from playwright.sync_api import expect

from impasto.accelerators.forecast.plan import Plan

import tiny
from helpers import PROMPT, close, psnr, stock, stock_pipeline
from loading import own_pipeline, write_lora
from playground_page import PHONE, Page, facts, unsaved, visit, warns_on_leaving
from serving import Server, png, wait_for

pytestmark = pytest.mark.long

ENDLESS = 3000  # steps, which is this server's limit, and under the limit of any request
PLAN = "Plan: low"
ADMIN_KEY = "the-admin-key-of-this-test"


@pytest.fixture(scope="module")
def image_server(browser, tmp_path_factory, folder, demo):
    files = tmp_path_factory.mktemp("page")
    lora = write_lora(files / "ink.safetensors", own_pipeline(folder("demo")), 0)
    target = demo.processor.target(demo.processor.admit({"prompt": PROMPT, "num_inference_steps": 12}))
    Plan(fitted_for=target, steps=12, first_loop=12, computed=[0, 1, 5, 9]).save(files / "plan.json")
    flags = ["--lora-path", lora, "--lora-scale", 0, "--plan", f"low={files / 'plan.json'}", "--max-steps", ENDLESS]
    with Server(files, "demo", *flags, "--admin-key", ADMIN_KEY) as server:
        server.files = files
        yield server


@pytest.fixture
def page(browser, image_server):
    with visit(browser, image_server) as page:
        page.fill({"Prompt": PROMPT})
        yield page


def from_api(server, **body):
    reply = server.http.post("/v1/images/generations", json={"prompt": PROMPT} | body).raise_for_status()
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(reply.json()["data"][0]["b64_json"]))))


def listed(server):
    return server.http.get("/v1/images/jobs?limit=100").json()["data"]


def stored_jobs(server):
    return [job["id"] for job in listed(server)]


def test_the_form_follows_the_card(page, image_server):
    defaults = image_server.http.get("/v1/models").json()["data"][0]["fields"]
    expect(page.field("Steps")).to_have_attribute("placeholder", str(defaults["num_inference_steps"]))
    for label in ("Frames", "Seconds", "Guidance", "Strength", "Mask", "Control image"):
        expect(page.field(label)).to_be_hidden()
    page.field("Acceleration").select_option(label=PLAN)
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
    expect(again.locator("img")).to_have_class("small")  # once it has loaded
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


def test_a_plan_and_a_lora_are_applied_and_reused_after_a_reload(page, image_server):
    page.field("Acceleration").select_option(label=PLAN)
    page.field("ink").check()
    page.fill({"Seed": 1, "Scale of ink": 0.5})
    (result,) = page.run()
    expected = from_api(image_server, seed=1, quality="low", lora={"name": "ink", "scale": 0.5})
    assert np.array_equal(page.pixels(result), expected) and facts(result)["Calls"] == "8 of 24"
    expect(result.locator(".warning")).to_contain_text("fidelity may be lower")  # it was fitted without the LoRA

    page.field("ink").uncheck()
    (result,) = page.run()
    assert not np.array_equal(page.pixels(result), expected)
    expect(result.locator(".warning")).to_have_count(0)
    page.field("Acceleration").select_option(label="Exact")
    page.tab.reload()
    page.press("Reuse", page.tiles.last)
    assert np.array_equal(page.pixels(page.run()[0]), expected)


def test_a_lora_and_a_plan_can_come_and_go_while_the_page_is_open(page, image_server):
    page.fill({"Seed": 1})
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    added = {"loras": ("oil", "ink.safetensors"), "plans": ("draft", "plan.json")}
    for route, (name, file) in added.items():
        upload = {"file": (image_server.files / file).read_bytes()}
        image_server.http.post(f"/v1/{route}", data={"name": name}, files=upload, headers=admin).raise_for_status()
    page.field("Acceleration").select_option(label="Plan: draft")
    page.field("oil").check()
    assert np.array_equal(page.pixels(page.run()[0]), from_api(image_server, seed=1, quality="low", lora="ink"))

    for route, (name, _) in added.items():
        image_server.http.delete(f"/v1/{route}/{name}", headers=admin).raise_for_status()
    expect(page.field("Acceleration")).to_have_value("exact")
    expect(page.message).to_contain_text("no longer has the plan draft")
    page.press("Reuse", page.gallery)
    expect(page.message).to_have_text(re.compile("^Not all .* no longer has the plan draft and the LoRA oil"))


def test_results_settings_and_inputs_are_kept_until_they_are_deleted(page):
    page.choose("Input image", png(tiny.GRADIENT))
    page.fill({"Steps": 2, "Strength": 0.9, "Seed": 7, "Outputs": 2})
    first = page.pixels(page.run()[0])
    page.fill({"Prompt": "a draft"})
    page.tab.get_by_role("link", name="API").click()
    page.tab.wait_for_url("**/docs")
    for come_back in (page.tab.go_back, page.tab.reload):
        come_back()
        expect(page.tiles).to_have_count(2)
        assert np.array_equal(page.pixels(page.viewer.locator(".result").first), first)
        for label, value in {"Prompt": "a draft", "Strength": "0.9", "Outputs": "2"}.items():
            expect(page.field(label)).to_have_value(value)
    page.fill({"Prompt": PROMPT})
    assert close([page.pixels(page.run()[0])], [first])  # timing decides whether the two outputs share a batch

    page.tab.on("dialog", lambda dialog: dialog.accept())
    page.tiles.first.get_by_role("button", name="Delete").dblclick()
    expect(page.tiles).to_have_count(3)
    page.tab.reload()
    expect(page.tiles).to_have_count(3)
    assert [facts(tile)["Seed"] for tile in page.tiles.all()] == ["8", "7", "8"]


def delay(page, method, url, action):
    """Run `action`, and return the route of its request for `url`, which waits until it is continued."""
    routes = []
    page.tab.route(url, lambda route: routes.append(route) if route.request.method == method else route.continue_())
    action()
    return wait_for(lambda: page.tab.title() and routes, "the request")[0]  # routes arrive only during a call


def test_a_tile_stays_until_its_deletion_is_stored(page):
    page.fill({"Steps": 1, "Outputs": 2})
    page.run()
    page.tab.on("dialog", lambda dialog: dialog.accept())
    for count in (2, 1):  # the job goes with its last output
        with unsaved(page.tab, lambda: page.press("Delete", page.tiles.first)):
            assert page.tiles.count() == count
        expect(page.tiles).to_have_count(count - 1)


def test_the_viewer_drops_a_job_that_is_deleted_while_another_change_is_being_stored(page):
    page.fill({"Steps": 1})
    page.run()
    page.run()
    page.tab.on("dialog", lambda dialog: dialog.accept())
    with unsaved(page.tab, lambda: page.press("Delete", page.tiles.last), lambda: page.press("Delete", page.viewer)):
        assert page.tiles.count() == 2
    expect(page.tiles).to_have_count(0)
    expect(page.viewer).to_contain_text("This model makes images")


def test_an_image_is_shown_only_once_it_is_stored(page):
    page.fill({"Steps": 1})
    download = delay(page, "GET", re.compile("index=0"), lambda: page.press("Generate"))
    with unsaved(page.tab, download.continue_):
        assert page.tab.locator(".completed").count() == 0
    expect(page.gallery.locator(".completed")).to_have_count(1)


def test_cancel_ends_a_comparison_whose_first_half_is_being_stored(page):
    download = delay(page, "GET", re.compile("index=0"), lambda: page.press("Compare"))
    with unsaved(page.tab, download.continue_):
        page.press("Cancel")
    expect(page.message).to_have_text("Cancelled.")
    expect(page.tiles).to_have_count(1)


def test_a_job_counts_as_cancelled_when_a_poll_finds_it_gone_before_the_deletion_is_answered(page, image_server):
    page.fill({"Steps": ENDLESS})
    page.press("Generate")
    expect(page.viewer).to_contain_text(f"of {ENDLESS}")
    deletion = delay(page, "DELETE", "**/v1/images/jobs/*", lambda: page.press("Cancel"))
    image_server.http.delete(deletion.request.url).raise_for_status()
    expect(page.tiles).to_have_count(0)
    deletion.fulfill(json={"deleted": True})
    expect(page.message).to_have_text("Cancelled.")


def test_the_page_warns_on_leaving_while_a_request_or_a_file_would_be_lost(page):
    with unsaved(page.tab, lambda: page.choose("Input image", png(tiny.GRADIENT))):
        assert warns_on_leaving(page.tab)
    wait_for(lambda: not warns_on_leaving(page.tab), "the file to be stored")

    page.fill({"Steps": ENDLESS})
    request = delay(page, "POST", "**/v1/images/jobs", lambda: page.press("Generate"))
    assert warns_on_leaving(page.tab)
    request.continue_()
    expect(page.viewer).to_contain_text("Step ")
    assert not warns_on_leaving(page.tab)
    page.press("Cancel")
    expect(page.message).to_have_text("Cancelled.")


USE_STORES = """async () => {
  const { Store, setKeyName } = await import("./playground/storage.js");
  const told = [];
  const open = (model) => new Store(model, "test", (sentence) => told.push(sentence));
  const ids = async (store) => (await store.all()).map(({ id }) => id);
  const store = open("a");
  store.draft = "mine";
  await Promise.all(Array.from({ length: 202 }, (_, id) => store.put(id, "x")));
  const large = await store.put("large", new Blob(Array(257).fill(new Blob([new Uint8Array(1e6)]))));
  const others = [open("b"), (setKeyName("ops"), open("a"))];
  const leaked = [...(await Promise.all(others.map(ids))).flat(), ...others.flatMap(({ draft }) => draft ?? [])];
  return { kept: await ids(store), draft: store.draft, large, leaked, told };
}"""


def test_a_store_is_bounded_and_belongs_to_one_model_and_one_key(page):
    found = page.tab.evaluate(USE_STORES)
    assert found["kept"] == list(range(2, 202)) and found["draft"] == "mine" and found["leaked"] == []
    assert "up to 200 items" in found["told"][0] and "over 256 MB" in found["told"][-1] and not found["large"]


def test_a_browser_with_no_room_says_so_and_still_shows_the_result(page):
    page.tab.evaluate("() => { IDBObjectStore.prototype.put = () => { throw new QuotaExceededError(); }; }")
    page.fill({"Steps": 1})
    page.run()
    expect(page.tab.locator(".storage")).to_contain_text("storage is full. It will be lost on a reload")
    expect(page.tiles).to_have_count(1)


def layer(mode, background, corner):
    """Return a mask whose top left quarter differs from the rest."""
    image = Image.new(mode, (64, 64), background)
    image.paste(corner, (0, 0, 32, 32))
    return image


def test_the_area_that_is_shown_is_the_one_that_stock_repaints(page, image_server, folder):
    corner, rest = layer("L", 0, 255), layer("L", 255, 0)
    page.choose("Input image", png(tiny.GRADIENT))
    page.fill({"Seed": 1, "Steps": 2, "Strength": 1})
    pipe = FluxInpaintPipeline.from_pipe(stock_pipeline(folder("demo")))
    defaults = image_server.http.get("/v1/models").json()["data"][0]["input_fields"]["mask"]
    call = defaults | dict(prompt=PROMPT, image=tiny.GRADIENT, num_inference_steps=2, strength=1)

    def check(mask):
        share = round(100 * np.asarray(mask).mean() / 255)
        expect(page.tab.locator(".mask")).to_contain_text(f"({share}%) will be repainted")
        shown = page.tab.locator(".mask canvas").evaluate("canvas => canvas.toDataURL().split(',')[1]")
        tint = Image.open(io.BytesIO(base64.b64decode(shown))).getchannel("A")
        assert np.array_equal(np.asarray(tint) > 0, np.asarray(mask) > 0)
        assert psnr(page.pixels(page.run()[0]), stock(pipe, 1, mask_image=mask, **call)[0]) > 50

    clear = (0, 0, 0, 0)
    masks = [
        (layer("RGBA", clear, "white"), corner),  # white paint on a transparent layer
        (corner, corner),
        (layer("RGBA", "teal", clear), corner),  # OpenAI's kind: a hole in a photo
        (layer("RGBA", "black", clear), corner),
        (rest, rest),  # black on white
    ]
    for index, (given, repainted) in enumerate(masks):
        page.field("Mask").set_input_files({"name": f"{index}.png", "mimeType": "image/png", "buffer": png(given)})
        expect(page.tab.get_by_title(f"{index}.png")).to_be_visible()
        check(repainted)
    page.press("Invert Mask")
    check(corner)
    page.tab.reload()
    check(corner)
    assert page.tab.locator(".mask canvas").bounding_box() == page.tab.locator(".mask img").bounding_box()


@pytest.mark.parametrize(("method", "steps", "calls"), [("Speedup", 24, "16 of 48"), ("Exact", "", "8 of 24")])
def test_compare_shares_the_seed_and_steps_and_measures(page, image_server, method, steps, calls):
    """With Exact chosen, Compare takes the first accelerated method, which is the plan."""
    page.field("Acceleration").select_option(label=method)
    page.fill({"Steps": steps})
    exact, fast = page.run("Compare")
    total = calls.split()[-1]
    assert (facts(exact)["Calls"], facts(fast)["Calls"]) == (f"{total} of {total}", calls)
    assert facts(exact)["Seed"] == facts(fast)["Seed"]
    verdict = page.verdict()
    assert float(verdict["PSNR"][:-3]) == pytest.approx(psnr(page.pixels(exact), page.pixels(fast)), abs=0.051)
    before, after = (job["inference_time_s"] for job in listed(image_server)[:2])
    for result, time in ((exact, before), (fast, after)):
        assert float(facts(result)["Time"][:-2]) == pytest.approx(time, abs=0.0051 if time < 10 else 0.051)
    assert float(verdict["Speed-up"][:-1]) == pytest.approx(before / after, abs=0.051)


def test_a_comparison_opens_again_with_its_figures_and_two_file_names(page):
    page.fill({"Seed": 5})
    page.run("Compare")
    figures = page.verdict()
    page.run()
    expect(page.viewer.locator(".verdict")).to_have_count(0)
    page.tab.reload()
    for index in (1, 2):
        page.press("Open", page.tiles.first)
        page.press("Open", page.tiles.nth(index))
        assert page.verdict() == figures
    names = [link.get_attribute("download") for link in page.viewer.get_by_role("link").all()]
    assert names == ["impasto-5-exact.png", "impasto-5-plan-low.png"]


@pytest.mark.parametrize("touch", [False, True])
def test_a_double_click_on_compare_runs_it_once(browser, image_server, touch):
    before = image_server.metric("jobs_total")
    with visit(browser, image_server, has_touch=touch, **({"viewport": PHONE} if touch else {})) as page:
        page.double_click(page.tab.get_by_role("button", name="Compare"), touch)
        expect(page.message).to_have_text(re.compile("Done|Cancelled"))
        assert (page.message.inner_text(), page.tiles.count()) == ("Done.", 2)
    assert image_server.metric("jobs_total") == before + 2


def test_the_keyboard_starts_a_job_and_stops_its_work(page, image_server):
    cancelled = image_server.metric("jobs_total", outcome="cancelled")
    page.fill({"Steps": ENDLESS})
    page.tab.locator("h1").click()  # outside the panel
    page.tab.keyboard.press("Control+Enter")
    expect(page.viewer).to_contain_text(re.compile(rf"Step [1-9]\d* of {ENDLESS}"))
    page.tab.locator("h1").click()
    page.tab.keyboard.press("Escape")
    expect(page.message).to_have_text("Cancelled.")
    image_server.idle()
    assert wait_for(lambda: image_server.metric("jobs_total", outcome="cancelled") - cancelled, "the count") == 1


def test_a_preview_shows_while_the_job_runs(page, image_server):
    page.fill({"Steps": 600})  # the first preview comes after a ninth of them
    with page.tab.expect_response("**/v1/images/jobs") as accepted:
        page.press("Generate")
    path, worker = f"/v1/images/jobs/{accepted.value.json()['id']}", image_server.worker
    wait_for(lambda: image_server.http.get(path).json().get("previews"), "a preview")
    worker.suspend()  # so that the job is still running, however slow the browser is
    try:
        page.viewer.get_by_alt_text("Preview").wait_for()
        page.press("Cancel")
        expect(page.message).to_have_text("Cancelled.")
    finally:
        worker.resume()
    expect(page.gallery).to_be_hidden()


@contextmanager
def held(page):
    """Make each job seem to be running, however soon it ends, in every tab."""
    poll = re.compile("/v1/images/jobs/")
    page.tab.context.route(poll, lambda route: route.fulfill(json={"status": "in_progress", "progress": 50}))
    yield
    page.tab.context.unroute(poll)


def second_tab(page):
    other = Page(page.tab.context.new_page())
    other.tab.goto(page.tab.url)
    return other


def test_a_running_image_outlasts_a_reload_and_can_be_cancelled_after_it(page, image_server):
    page.fill({"Steps": ENDLESS})
    page.press("Generate")
    expect(page.viewer).to_contain_text(f"of {ENDLESS}")
    id = stored_jobs(image_server)[0]
    page.tab.reload()
    expect(page.viewer).to_contain_text(f"of {ENDLESS}")
    page.press("Cancel")
    expect(page.message).to_have_text("Cancelled.")
    assert id not in stored_jobs(image_server)


def test_an_image_outlasts_the_servers_job_and_delete_removes_both(page, image_server):
    page.fill({"Steps": 1})
    first = page.pixels(page.run()[0])
    page.run()
    newer, older = stored_jobs(image_server)[:2]
    image_server.http.delete(f"/v1/images/jobs/{older}").raise_for_status()
    page.tab.reload()
    page.tab.on("dialog", lambda dialog: dialog.accept())
    expect(page.tiles).to_have_count(2)
    page.press("Delete", page.tiles.first)
    expect(page.tiles).to_have_count(1)
    assert np.array_equal(page.pixels(page.tiles), first) and newer not in stored_jobs(image_server)


def test_a_comparison_is_finished_once_by_the_tab_that_began_it(page, image_server):
    before = len(stored_jobs(image_server))
    with held(page):
        page.press("Compare")
        expect(page.viewer).to_contain_text("50%")
        other = second_tab(page)
        expect(other.viewer).to_contain_text("50%")
        expect(other.tab.get_by_role("button", name="Generate")).to_be_enabled()
        page.tab.get_by_role("link", name="API").click()
        page.tab.wait_for_url("**/docs")
    expect(other.tiles.locator("img")).to_have_count(1)  # so the first half has ended while its own tab is away
    page.tab.goto(image_server.url)
    assert page.verdict()["Calls computed"] == "8 of 24"
    assert len(stored_jobs(image_server)) == before + 2


def test_an_output_that_one_tab_has_deleted_stays_deleted_when_another_deletes_one(page):
    page.fill({"Steps": 1, "Seed": 1, "Outputs": 3})
    page.run()
    page.run()
    other = second_tab(page)
    expect(other.tiles).to_have_count(6)
    page.tab.context.on("dialog", lambda dialog: dialog.accept())
    # Each tab deletes one output of the older job. The newer job is gone by the time that the second tab turns to it.
    for each, indices in ((page, [3, 0, 0, 0]), (other, [5, 0])):
        for index in indices:
            count = each.tiles.count()
            each.press("Delete", each.tiles.nth(index))
            expect(each.tiles).to_have_count(count - 1)
    page.tab.reload()
    expect(page.tiles).to_have_count(1)
    assert facts(page.tiles)["Seed"] == "2"


def test_each_tab_keeps_its_own_draft(page):
    page.choose("Input image", png(tiny.GRADIENT))
    page.fill({"Prompt": "first", "Steps": 2})
    page.run()  # which waits until the file has been stored
    other = second_tab(page)
    expect(other.field("Prompt")).to_have_value("first")
    other.fill({"Prompt": "second"})
    other.choose("Input image", png(layer("L", 0, 255)))
    other.run()
    page.tab.reload()
    expect(page.field("Prompt")).to_have_value("first")
    expect(page.field("Input image")).to_have_accessible_description(re.compile("no longer at hand"))
    expect(page.tiles).to_have_count(2)


def test_custom_acceleration_is_applied_and_takes_no_other_field(page, image_server):
    page.refusals = "400"
    box, accelerators = "Acceleration fields (JSON)", {"cfg_truncation": {"after": 0.5}}
    page.field("Acceleration").select_option(label="Custom")
    for text, words in {'{"seed": 2}': "^seed: This is not an acceleration", '{"speedup": 0}': "at least 1"}.items():
        page.fill({box: text})
        page.press("Generate")
        expect(page.field(box)).to_have_accessible_description(re.compile(words))
    page.fill({"Seed": 1, "Steps": 4, box: json.dumps({"accelerators": accelerators})})
    (result,) = page.run()
    expected = from_api(image_server, seed=1, num_inference_steps=4, accelerators=accelerators)
    assert facts(result)["Calls"] == "6 of 8" and np.array_equal(page.pixels(result), expected)

    page.field("Acceleration").select_option(label=PLAN)
    page.press("Generate")
    expect(page.tab.locator(".error:visible")).to_contain_text("fitted for 12 steps, not 4")


def test_a_tensor_file_reaches_the_pipeline_and_a_bad_one_is_named(page, image_server, folder):
    def choose(latents):
        np.save(file := io.BytesIO(), latents.numpy())
        page.choose("Latents", file.getvalue(), "application/npy")

    pipe, defaults = stock_pipeline(folder("demo")), image_server.http.get("/v1/models").json()["data"][0]["fields"]
    call = defaults | {"prompt": PROMPT, "num_inference_steps": 2}
    latents = torch.randn_like(pipe(output_type="latent", **call).images)
    page.fill({"Steps": 2})
    page.tab.get_by_text("Tensor inputs").click()
    choose(latents)
    assert psnr(page.pixels(page.run()[0]), stock(pipe, 0, latents=latents, **call)[0]) > 50

    choose(torch.zeros(3, 3))
    page.press("Generate")
    expect(page.field("Latents")).to_have_accessible_description("The model cannot take it. Change it.")
    page.tab.reload()
    expect(page.tiles.first).to_contain_text("This image failedLatents: The model cannot take it.")


JSON_FIELDS = ("Other pipeline arguments (JSON)", "Other request fields (JSON)")
BAD_VALUES = [  # the first field is the one that shows the error
    ({"Steps": "many"}, "Must be a whole number."),
    ({"Steps": 0}, "Must be at least 1, not 0."),
    ({"Steps": 3001}, "3,001 steps is over the limit of 3,000. Lower it."),
    ({"Steps": 99999}, "99,999 steps is over the limit of 3,000. Lower it."),
    ({"Outputs": 1000}, "1,000 outputs is over the limit of 10. Lower it."),
    ({"Seed": "1.5"}, "Must be a whole number."),
    ({"Width": 1, "Height": 1}, "The model cannot take this size. Try one nearer to its default."),
    ({"Prompt": ""}, "This model needs it."),
    ({"Negative prompt": "a", "True CFG scale": 1}, "This has no effect at True CFG scale 1. Raise that above 1."),
    ({JSON_FIELDS[0]: "{"}, re.compile("^This is not JSON")),
    ({JSON_FIELDS[0]: '{"negative_ip_adapter_image": 3}'}, "The model cannot take it. Change it."),
    ({JSON_FIELDS[0]: '{"width": 1.5}'}, "width: Must be a whole number."),
    ({JSON_FIELDS[1]: '{"priority": 6}'}, "priority: Must be at most 5, not 6."),
]


def test_a_bad_value_is_explained_beside_its_field(page):
    page.refusals = "400"
    page.more()
    for values, words in BAD_VALUES:
        page.fill({"Prompt": PROMPT, "Steps": 1} | values)
        page.more()
        page.tab.keyboard.press("Control+Enter")
        field = page.field(next(iter(values)))
        expect(page.tab.locator(".error:visible")).to_have_count(1)
        expect(field).to_have_accessible_description(words)
        expect(field).to_be_focused()
        page.fill(dict.fromkeys(values, ""))
    page.run()
    expect(page.tab.locator(".error:visible")).to_have_count(0)


def test_a_bad_file_or_lora_scale_is_explained_beside_its_field(page):
    page.refusals = "400"
    page.choose("Input image", b"not an image")
    page.press("Generate")
    expect(page.field("Input image")).to_have_accessible_description(re.compile(r"^This is not an image \(PNG"))
    page.choose("Mask", b"not a mask")
    expect(page.field("Mask")).to_have_accessible_description(re.compile("cannot read file.png"))
    page.press("Remove file.png")
    page.field("ink").check()
    page.fill({"Scale of ink": "much"})
    page.press("Generate")
    expect(page.tab.locator(".error:visible")).to_have_text("Must be a number.")


def test_an_error_clears_when_the_server_is_back(page):
    page.refusals = "ERR_INTERNET_DISCONNECTED"
    page.tab.route("**/images/jobs", lambda route: route.abort("internetdisconnected"))
    page.press("Generate")
    expect(page.message).to_contain_text("connection")
    page.tab.context.set_offline(True)
    expect(page.state).to_have_text("Unreachable")
    page.tab.context.set_offline(False)
    expect(page.message).to_be_empty()


def test_text_stays_text_and_fits_a_phone(browser, image_server):
    words = "<img src=x onerror=alert(1)><b>" + "long" * 40
    with visit(browser, image_server, viewport=PHONE, color_scheme="dark") as page:
        page.fill({"Prompt": words, "Steps": 12})
        page.run("Compare")
        expect(page.gallery.locator(".words")).to_have_text([words, words])
        assert page.tab.evaluate("document.documentElement.scrollWidth") == 360
