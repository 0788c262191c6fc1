"""The playground's voice tab, in headless Chromium."""

import base64
import shutil

import pytest
from playwright.sync_api import expect

from chromium import FLAGS
from graph_server import GraphServer, listen, recording
from playground_page import facts, visit
from serving import wait_for

pytestmark = pytest.mark.long

COUNT_PLAYED = """() => {
  const { start } = AudioBufferSourceNode.prototype;
  window.played = 0;
  AudioBufferSourceNode.prototype.start = function (...when) {
    this.addEventListener("ended", () => window.played++);
    start.apply(this, when);
  };
}"""
READ = """async ({ src }) => btoa(String.fromCharCode(...new Uint8Array(await (await fetch(src)).arrayBuffer())))"""


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with GraphServer(tmp_path_factory.mktemp("chat")) as server:
        yield server


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def ask(tab, text):
    tab.get_by_label("Message").fill(text)
    press(tab, "Send")


def answered(tab, count):
    expect(tab.get_by_text("Whole reply")).to_have_count(count)
    expect(tab.get_by_role("button", name="Stop")).to_be_hidden()


def test_audio_plays_before_the_reply_is_finished(browser, server):
    with visit(browser, server) as page:
        tab = page.tab
        tab.evaluate(COUNT_PLAYED)
        tab.get_by_label("Voice").select_option("low")
        ask(tab, "<b>one</b> wait two")
        wait_for(lambda: tab.evaluate("played"), "the first piece to have played")
        assert tab.locator(".words").text_content() == "<b>one</b> "
        assert list(facts(tab.locator(".reply"))) == ["First word", "First audio"]
        (server.folder / "go").touch()
        answered(tab, 1)
        (server.folder / "go").unlink()
        assert listen(base64.b64decode(tab.get_by_label("The reply", exact=True).evaluate(READ)))[1:] == (200, 0.3)

        ask(tab, "a wait")
        expect(tab.locator(".words").last).to_have_text("a")
        press(tab, "Stop")
        server.running(0)
        said = [message["content"][0]["text"] for message in server.request["messages"]]
        assert said == ["<b>one</b> wait two", "<b>one</b> wait two ", "a wait"]


def test_a_recording_an_upload_and_a_refusal(browser, server, tmp_path):
    (audio := tmp_path / "hum.wav").write_bytes(recording(500))
    fake = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    executable = shutil.which("chromium")
    with browser.browser_type.launch(executable_path=executable, args=FLAGS + fake) as own, visit(own, server) as page:
        tab, page.refusals = page.tab, "400"
        press(tab, "Record")
        expect(tab.get_by_role("button", name="Done")).to_be_visible()
        tab.wait_for_timeout(1500)  # the length of the recording
        press(tab, "Send")
        answered(tab, 1)
        assert server.request["messages"][0]["content"][0]["seconds"] > 0

        press(tab, "Clear")
        tab.get_by_label("Speak the reply").uncheck()
        tab.locator("[type=file]").set_input_files({"name": "a.wav", "mimeType": "audio/wav", "buffer": b"noise"})
        expect(tab.locator(".composer .error")).to_contain_text("is not audio")
        tab.locator("[type=file]").set_input_files(audio)
        answered(tab, 1)
        asked = [{"role": "user", "content": [{"pitch": 500, "seconds": 1}]}]
        assert server.request == {"task": "chat", "messages": asked}
