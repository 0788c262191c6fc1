"""The playground's model picker, in headless Chromium."""

import re

import pytest
import yaml
from chat_page import Chat
from playwright.sync_api import expect

from echo_server import SYNC, echo_models_server
from graph_server import GraphServer
from playground_page import PHONE, visit

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("picker")
    with GraphServer(folder).http:  # only for the graph's files
        spoken = folder / "echo_graph.yaml"
    graph = yaml.safe_load(spoken.read_text())
    graph["capabilities"] |= {"tasks": ["chat"], "outputs": ["text"], "voices": [], "takes_uploaded_voices": False}
    (written := folder / "written.yaml").write_text(yaml.safe_dump(graph))
    models = {
        "written": {"graph": str(written), "model_alias": ["gpt-4o"]},
        "team/spoken": {"graph": str(spoken)},
        "stills": {"model_path": "picture"},
    }
    with echo_models_server(folder, models, device=None) as server:
        server.folder = folder
        yield server


def choose(tab, name):
    tab.get_by_role("radio", name=name).check()


def test_each_model_has_its_own_panel_whose_run_goes_on(browser, server):
    with visit(browser, server, viewport=PHONE) as page:
        tab, chat = page.tab, Chat(page.tab)
        rows = ["written Chat Ready", "team/spoken Voice chat Ready", "stills Images Ready"]
        expect(tab.locator("#picker label")).to_have_text(rows)
        assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        expect(page.state).to_be_hidden()  # or a long state would wrap, and move the picker under the finger
        chat.ask(f"{'x' * 2000} first wait last")
        expect(chat.words).to_contain_text("first")
        chat.scroll_up(100)
        expect(chat.button("Jump to the latest")).to_be_visible()

        tab.get_by_role("radio", name="written").press("ArrowRight")
        expect(tab.get_by_label("Speak the reply")).to_be_checked()
        expect(chat.turns).to_have_count(0)
        tab.keyboard.press("Escape")  # which is for the panel on show
        with tab.expect_request("**/completions") as request:
            chat.ask("second")
        assert request.value.post_data_json["model"] == "team/spoken"
        chat.answered(1)
        (server.folder / "go").touch()
        choose(tab, "written")
        expect(chat.words).to_contain_text("first wait last")
        assert chat.scroller.evaluate("box => box.scrollTop") == 100

        choose(tab, "team/spoken")
        for again in (tab.reload, lambda: tab.goto(server.url)):
            again()
            expect(tab.get_by_role("radio", name="team/spoken")).to_be_checked()
            expect(chat.words).to_have_text(["second"])


def test_one_models_sleep_or_crash_leaves_the_others_in_service(browser, server):
    with visit(browser, server) as page:
        tab, chat = page.tab, Chat(page.tab)
        server.http.post("/sleep?model=stills").raise_for_status()
        choose(tab, "stills")
        expect(page.state).to_have_text("Asleep")
        chat.press("Wake it")
        expect(page.state).to_have_text("Ready")

        choose(tab, "written")
        (server.folder / "slow").touch()
        try:
            page.refusals = "500|503"
            chat.ask("crash")
            expect(page.state).to_have_text("Restarting")
            expect(chat.button("Send")).to_be_disabled()
            choose(tab, "team/spoken")
            expect(tab.locator("#notice")).to_be_empty()
            chat.ask("still here")
            chat.answered(1)
            expect(tab.locator("#picker label").first).to_contain_text("Restarting")
        finally:
            (server.folder / "slow").unlink()


def test_a_swapped_out_model_takes_requests_and_says_why_they_wait(browser, server):
    with visit(browser, server) as page:
        health = server.http.get("/health").json()
        page.tab.route("**/health", lambda route: route.fulfill(json=health))
        choose(page.tab, "team/spoken")
        for residency, label in {"unloaded": "On demand", "swapping_in": "Loading", "asleep": "On demand"}.items():
            health["models"]["team/spoken"]["residency"] = residency
            expect(page.state).to_have_text(label)
            expect(page.tab.locator("#notice")).to_have_text(re.compile("swapped.*wait"))
            expect(Chat(page.tab).button("Send")).to_be_enabled()


def test_the_picker_follows_real_swaps(browser, tmp_path):
    models = {"first": {"model_path": "14gb"}, "second": {"model_path": "14gb"}}  # which do not fit together
    with echo_models_server(tmp_path, models) as server, visit(browser, server) as page:
        for name, rows in {"first": ["Ready", "On demand"], "second": ["On demand", "Ready"]}.items():
            server.http.post(SYNC, json={"model": name, "prompt": "a"}).raise_for_status()
            expect(page.tab.locator("#picker [data-tone]")).to_have_text(rows)


def test_a_lone_model_has_no_picker_and_its_card_is_read_again_after_a_restart(browser, tmp_path):
    with GraphServer(tmp_path) as server, visit(browser, server) as page:
        page.refusals = "/health"
        expect(page.tab.locator("#model")).to_have_text("echo_graph")
        expect(page.tab.locator("#picker, #account").filter(visible=True)).to_have_count(0)
        expect(page.tab.get_by_role("option")).to_have_text(["default", "low"])
        server.stop()
        server.start("--served-model-name", "renamed")
        expect(page.tab.locator("#model")).to_have_text("renamed")
        Chat(page.tab).ask("hello")
        Chat(page.tab).answered(1)
