"""Signing in to the playground and out of it, in headless Chromium."""

import json
import signal
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import pytest
import yaml
from chat_page import Chat
from playwright.sync_api import Error, expect

import tiny
from graph_server import GraphServer
from playground_page import Page, frames_of, plays, unsaved, warns_on_leaving
from proxy import proxy
from serving import PATIENCE, Server, refusal, wait_for

pytestmark = pytest.mark.long

KEYS = {"design": "design-key-0123456789", "ops": "ops-key-0123456789"}
PREFIX = "/studio"
HOLD_HEALTH = """() => new Promise((done) => {
  const send = fetch;
  window.fetch = (url, options) => {
    if (!url.endsWith("/health")) return send(url, options);
    window.asked = [];
    window.fetch = (url) => new Promise(() => asked.push(url));
    done();
    return new Promise((answer) => (window.answerHealth = () => answer({ json: async () => ({ status: "ok" }) })));
  };
})"""


class Dialog:
    """Stands in for the user at the browser's sign-in dialog. It types each of `keys` in turn, and then cancels."""

    def __init__(self, tab, origin):
        self.keys, self.shown, self.elsewhere = [], 0, []
        self._origin, self._session = origin, tab.context.new_cdp_session(tab)
        self._session.on("Fetch.requestPaused", self._on_request)
        self._session.on("Fetch.authRequired", self._on_challenge)
        self._session.send("Fetch.enable", {"handleAuthRequests": True})

    def _on_request(self, event):
        if self._origin not in event["request"]["url"]:
            self.elsewhere.append(event["request"]["url"])
            return self._answer("failRequest", event, errorReason="Aborted")
        self._answer("continueRequest", event)

    def _on_challenge(self, event):
        self.shown += 1
        answer = {"response": "CancelAuth"}
        if self.keys:
            answer = {"response": "ProvideCredentials", "username": "anyone", "password": self.keys.pop(0)}
        self._answer("continueWithAuth", event, authChallengeResponse=answer)

    def _answer(self, method, event, **fields):
        with suppress(Error):  # the page has dropped the request meanwhile
            self._session.send(f"Fetch.{method}", {"requestId": event["requestId"], **fields})


@contextmanager
def tab_for(browser, url):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        tab, errors = context.new_page(), []
        tab.on("pageerror", lambda error: errors.append(error))
        dialog = Dialog(tab, urlsplit(url).netloc)
        yield tab, dialog
    assert (errors, dialog.elsewhere) == ([], [])


def write_keys(file, keys):
    file.write_text(yaml.safe_dump({"keys": keys}))


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    write_keys(folder / "keys.yaml", KEYS)
    flags = ["--api-keys", folder / "keys.yaml", "--api-key", "unnamed-key-0123456789", "--root-path", PREFIX]
    with GraphServer(folder, *flags) as server:
        yield server


def test_a_wrong_key_can_be_tried_again_and_then_everything_works(browser, server):
    with proxy(server, PREFIX, strips=True) as outside, tab_for(browser, outside.url) as (tab, dialog):
        chat, dialog.keys = Chat(tab), ["wrong"]
        assert tab.goto(outside.url).status == 401
        expect(tab.get_by_role("heading", name="This server needs a key")).to_be_visible()
        expect(tab.locator(".placeholder")).to_have_css("display", "grid")
        dialog.keys = ["unnamed-key-0123456789"]
        tab.get_by_role("link", name="Sign in").click()
        expect(tab.locator("#account")).to_contain_text("Signed in with the server's key")
        chat.ask("hello there")
        chat.answered(1)
        assert plays(tab.get_by_label("The reply", exact=True))
        tab.get_by_role("link", name="API").click()
        expect(tab.get_by_role("heading", name="Impasto API")).to_be_visible()
        tab.go_back()
        expect(chat.words).to_have_text(["hello there"])
        assert (dialog.shown, outside.lost) == (3, [])
        chat.press("Sign out")
        expect(tab.get_by_role("link", name="Sign in")).to_be_visible()


def test_only_a_page_answers_with_the_sign_in_page(server):
    java = {"Accept": "text/html, image/gif, image/jpeg, */*; q=0.2"}  # the default of HttpURLConnection
    assert refusal(server.http.get("/v1/models", headers=java), 401)["code"] == "invalid_api_key"
    assert refusal(server.http.get("/"), 401)["code"] == "invalid_api_key"
    for path in ("/", "/docs", PREFIX, f"{PREFIX}/docs"):
        assert "This server needs a key" in server.http.get(path, headers=java).text


def test_each_key_sees_only_its_own_work(browser, server):
    with tab_for(browser, server.url) as (tab, dialog):
        chat, dialog.keys = Chat(tab), [KEYS["design"], KEYS["ops"], KEYS["design"]]
        tab.goto(server.url + PREFIX)
        expect(tab.locator("#account strong")).to_have_text("design")
        chat.ask("private")
        chat.answered(1)
        chat.text.fill("a draft")

        chat.press("Sign out")
        expect(tab.locator("#account strong")).to_have_text("ops")
        expect(chat.button("Send")).to_be_enabled()
        expect(chat.turns).to_have_count(0)
        expect(chat.text).to_have_value("")

        chat.press("Sign out")
        expect(chat.words).to_have_text(["private"])
        expect(chat.text).to_have_value("a draft")
        assert dialog.shown == 3


def test_a_user_who_signs_out_and_stays_keeps_the_work_and_can_sign_in_again(browser, server):
    with tab_for(browser, server.url) as (tab, dialog):
        chat, dialog.keys = Chat(tab), [KEYS["design"]] * 2
        tab.goto(server.url + PREFIX)
        chat.ask("old")
        chat.answered(1)
        tab.evaluate(HOLD_HEALTH)
        with unsaved(tab, lambda: chat.press("Clear")):
            tab.once("dialog", lambda warning: warning.dismiss())
            with tab.expect_event("dialog"):
                chat.press("Sign out")
        tab.evaluate("answerHealth()")
        assert tab.evaluate("asked") == []  # a call without the key would bring up the dialog
        wait_for(lambda: not warns_on_leaving(tab), "the clearing to be stored")
        chat.press("Sign in again")
        expect(chat.button("Send")).to_be_enabled()
        assert (chat.turns.count(), dialog.shown) == (0, 2)


def test_a_revoked_key_takes_the_work_off_the_page(browser, server):
    def reload_keys(**more):
        count = server.log.count("Read --api-keys again")
        write_keys(server.folder / "keys.yaml", KEYS | more)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: server.log.count("Read --api-keys again") > count, "the keys to be read")

    reload_keys(web="first-key-0123456789")
    with tab_for(browser, server.url) as (tab, dialog):
        chat, dialog.keys = Chat(tab), ["first-key-0123456789"]
        tab.goto(server.url + PREFIX)
        chat.ask("private")
        chat.answered(1)
        reload_keys(web="second-key-0123456789")
        expect(tab.get_by_role("alert")).to_contain_text("Your key is no longer accepted")
        expect(chat.turns).to_have_count(0)
        dialog.keys = ["second-key-0123456789"]
        chat.press("Sign in again")
        expect(chat.words).to_have_text(["private"])
        expect(tab.get_by_role("option")).to_have_count(2)  # the voices, after which only the poll needs the key
        assert dialog.shown == 3

        dialog.keys = [KEYS["ops"]]  # typed into the dialog that the page's next poll brings up
        reload_keys()
        expect(tab.locator("#account strong")).to_have_text("ops")
        expect(chat.button("Send")).to_be_enabled()
        expect(chat.turns).to_have_count(0)


def test_a_stored_video_plays_and_downloads_for_its_own_key_alone(browser, folder, tmp_path):
    guided = {"spatio_temporal_guidance_blocks": tiny.CALLS["ltx2"]["spatio_temporal_guidance_blocks"]}
    clip = {"width": 64, "height": 64, "num_frames": 9, "num_inference_steps": 2, "max_sequence_length": 32}
    clip["diffusers_kwargs"] = guided
    write_keys(tmp_path / "keys.yaml", KEYS)
    flags = ["--api-keys", tmp_path / "keys.yaml", "--root-path", PREFIX, "--warmup-request", json.dumps(clip)]
    with (
        Server(tmp_path, folder("ltx2"), *flags) as server,
        proxy(server, PREFIX, strips=False) as outside,
        tab_for(browser, outside.url) as (tab, dialog),
    ):
        for name, key in KEYS.items():
            headers = {"Authorization": f"Bearer {key}"}
            server.http.post("/v1/videos", json=clip | {"prompt": f"by {name}"}, headers=headers).raise_for_status()
        page, dialog.keys = Page(tab), list(KEYS.values())
        tab.goto(outside.url)
        for name in KEYS:
            expect(tab.locator("#account strong")).to_have_text(name)
            expect(page.tiles).to_contain_text([f"by {name}"])
            expect(page.tiles).to_have_count(1)
            assert plays(page.tiles.locator("video"))
            assert frames_of(page.download(page.tiles)).shape == (9, 64, 64, 3)
            page.press("Sign out", tab)
        expect(tab.get_by_role("link", name="Sign in")).to_be_visible()
        assert (dialog.shown, outside.lost) == (3, [])
