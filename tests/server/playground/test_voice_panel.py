"""The playground's voice panel, in headless Chromium."""

import base64
import re
import shutil

import pytest
from chat_page import MICROPHONE, Chat
from playwright.sync_api import expect

from chromium import FLAGS
from echo_graph import WAITING_PITCH
from graph_server import GraphServer, listen, recording
from playground_page import PHONE, facts, plays, unsaved, visit, warns_on_leaving
from serving import wait_for

pytestmark = pytest.mark.long

WATCH_AUDIO = """() => {
  const { start } = AudioBufferSourceNode.prototype;
  window.played = 0;
  AudioBufferSourceNode.prototype.start = function (...when) {
    window.live = this.context;
    this.addEventListener("ended", () => window.played++);
    start.apply(this, when);
  };
}"""
WATCH_MICROPHONE = """() => {
  const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  navigator.mediaDevices.getUserMedia = async (wanted) => (window.microphone = await open(wanted));
}"""
MILLISECONDS_RECORDED = "microphone.getAudioTracks()[0].stats.deliveredFramesDuration"
READ = """async ({ src }) => btoa(String.fromCharCode(...new Uint8Array(await (await fetch(src)).arrayBuffer())))"""
NEXT_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with GraphServer(tmp_path_factory.mktemp("chat"), "--max-audio-length", 8, "--max-body-mb", 2) as server:
        yield server


@pytest.fixture
def chat(browser, server):
    with visit(browser, server) as page:
        page.refusals = "400|500"
        expect(Chat(page.tab).button("Send")).to_be_enabled()
        yield Chat(page.tab)
    (server.folder / "go").unlink(missing_ok=True)


def thinking(server):
    wait_for(lambda: server.metric("graph_stage_running", stage="think") == 1, "the question to reach the graph")


def sent(server):
    """Return the parts of each message that the graph was last given, as texts and the pitches of recordings."""
    messages = server.request["messages"]
    return [[part.get("pitch") or part["text"] for part in message["content"]] for message in messages]


def test_audio_plays_before_the_reply_is_finished(chat, server):
    tab = chat.tab
    tab.evaluate(WATCH_AUDIO)
    tab.get_by_label("Voice", exact=True).select_option("low")
    chat.ask("<b>one</b> wait two")
    wait_for(lambda: tab.evaluate("played"), "the first piece to have played")
    assert chat.words.text_content() == "<b>one</b> "
    assert list(facts(tab.locator(".reply"))) == ["First word", "First audio"]
    (server.folder / "go").touch()
    chat.answered(1)
    assert listen(base64.b64decode(tab.get_by_label("The reply", exact=True).evaluate(READ)))[1:] == (200, 0.3)


def test_the_conversation_and_the_draft_outlast_a_reload_and_the_api_page(chat, server):
    tab = chat.tab
    tab.get_by_label("Voice", exact=True).select_option("low")
    chat.upload(question := recording(500, rate=8000))
    chat.answered(1)
    chat.ask("so wait")
    expect(chat.words.last).to_have_text("so")
    chat.text.fill("a draft\nof two lines")
    tab.get_by_label("Speak the reply").uncheck()
    tab.reload()
    expect(chat.turns).to_have_count(2)
    tab.get_by_role("link", name="API").click()
    tab.wait_for_url("**/docs")
    tab.go_back()

    expect(chat.words).to_have_text(["I see", "so"])
    expect(chat.marks).to_contain_text(["Not finished."])
    expect(chat.text).to_have_value("a draft\nof two lines")
    expect(tab.get_by_label("Voice", exact=True)).to_have_value("low")
    expect(tab.get_by_label("Speak the reply")).not_to_be_checked()
    assert base64.b64decode(tab.get_by_label("Your question").evaluate(READ)) == question
    assert listen(base64.b64decode(tab.get_by_label("The reply", exact=True).first.evaluate(READ)))[1:] == (200, 0.2)
    chat.press("Send")
    chat.answered(2)
    assert sent(server) == [["500 hertz"], ["I see "], ["so wait"], ["so "], ["a draft\nof two lines"]]

    chat.press("Clear")
    chat.ask("anew")
    chat.answered(1)
    tab.reload()
    expect(chat.words).to_have_text(["anew"])
    expect(chat.text).to_have_value("")


def test_a_reply_begins_and_a_conversation_is_cleared_only_once_that_is_stored(chat):
    requests = []
    chat.tab.on("request", lambda request: request.method == "POST" and requests.append(request))
    with unsaved(chat.tab, lambda: chat.ask("hello")):
        chat.tab.evaluate(NEXT_FRAMES)
        assert warns_on_leaving(chat.tab) and not requests
    chat.answered(1)
    with unsaved(chat.tab, lambda: chat.press("Clear")):
        assert chat.turns.count() == 1
    expect(chat.turns).to_have_count(0)


def test_a_recording_is_shown_and_removed_only_once_that_is_stored(chat):
    chat.tab.route("**/health", lambda route: route.fulfill(json={"status": "loading"}))
    expect(chat.button("Send")).to_be_disabled()  # so a recording waits in the composer
    kept = chat.tab.get_by_label("Your recording")
    with unsaved(chat.tab, lambda: chat.upload(recording())):
        assert (kept.count(), chat.error.text_content()) == (0, "")
    expect(kept).to_have_count(1)
    expect(chat.error).to_contain_text("Yours is kept here")
    with unsaved(chat.tab, lambda: chat.press("Remove")):
        assert kept.count() == 1
    expect(kept).to_have_count(0)


def test_a_recording_waits_in_the_composer_during_a_reply(chat):
    chat.ask("so wait")
    expect(chat.words).to_have_text("so")
    chat.upload(recording())
    expect(chat.tab.get_by_label("Your recording")).to_be_visible()
    expect(chat.turns).to_have_count(1)


def test_a_question_that_is_sent_before_a_clearing_is_stored_starts_the_new_conversation(chat, server):
    chat.ask("old")
    chat.answered(1)
    with unsaved(chat.tab, lambda: chat.press("Clear"), lambda: chat.ask("new")):
        assert chat.turns.count() == 2
    expect(chat.words).to_have_text(["new"])
    chat.answered(1)
    assert sent(server) == [["new"]]
    chat.tab.reload()
    expect(chat.words).to_have_text(["new"])


def test_a_typed_question_after_a_stopped_spoken_one_stays_as_typed(chat, server):
    chat.upload(recording(WAITING_PITCH))
    expect(chat.words).to_have_text("I")
    chat.press("Stop")
    server.running(0)
    chat.ask(" as  typed ")
    chat.answered(1)
    assert chat.tab.locator(".asked").last.text_content() == " as  typed "
    chat.ask("next")
    chat.answered(2)
    assert sent(server) == [[WAITING_PITCH], ["I "], [" as  typed "], ["as typed "], ["next"]]


def test_the_server_gives_a_transcript_only_for_a_spoken_question(server):
    spoken = [{"type": "input_audio", "input_audio": {"data": base64.b64encode(recording(500)).decode()}}]
    assert server.chat(spoken).input_transcript == "500 hertz"
    turns = [("user", spoken), ("assistant", "I see"), ("user", "typed")]
    body = {"messages": [{"role": role, "content": content} for role, content in turns]}
    assert "input_transcript" not in server.http.post("/v1/chat/completions", json=body).raise_for_status().json()


def test_shortcuts_work_after_a_click_on_the_page_and_unanswered_turns_are_marked(chat, server):
    tab = chat.tab
    chat.text.fill("wait here")
    tab.get_by_role("heading", name="Impasto").click()
    tab.keyboard.press("Control+Enter")
    thinking(server)
    tab.keyboard.press("Escape")
    expect(chat.marks).to_have_text(["Not answered. You stopped it."])
    server.running(0)

    chat.ask("fail")
    expect(chat.marks.last).to_contain_text("cannot read")
    chat.ask("wait again")
    wait_for(lambda: '"wait again"' in (server.folder / "request.json").read_text(), "the question to arrive")
    assert sent(server) == [["wait again"]]
    chat.press("Stop")
    expect(chat.button("Send")).to_be_focused()
    (server.folder / "go").touch()
    chat.press("Ask again")
    chat.answered(1)
    tab.reload()
    expect(tab.locator(".typed")).to_have_text(["wait here", "fail", "wait again"])
    expect(chat.marks).to_contain_text(["Not answered.", "Not answered."])


def test_a_double_tap_on_a_phone_sends_once(browser, server):
    with visit(browser, server, viewport=PHONE, has_touch=True, is_mobile=True) as page:
        chat = Chat(page.tab)
        chat.text.fill(f"{'long' * 40} wait end")
        expect(chat.button("Send")).to_be_enabled()
        page.double_click(chat.button("Send"), touch=True)
        expect(chat.words).to_contain_text("long")
        for name in ("Record", "Upload", "Stop", "Send", "Clear"):
            expect(chat.button(name)).to_be_in_viewport(ratio=1)
        send, text = chat.button("Send").bounding_box(), chat.text.bounding_box()
        assert send["x"] + send["width"] == pytest.approx(text["x"] + text["width"], abs=1)
        (server.folder / "go").touch()
        chat.answered(1)
        (server.folder / "go").unlink()
        expect(chat.turns).to_have_count(1)
        assert page.tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_bad_input_is_explained_and_the_text_is_given_back(chat):
    chat.text.fill("about this")
    for data, words in [
        (b"noise", "is not audio that can be read. Give a WAV, MP3, FLAC or Ogg file."),
        (b"", "is empty. Choose another file."),
        (recording(seconds=9, rate=8000), "is over the limit of 8 seconds. Send a shorter recording."),
        (bytes(2**21), "is too large, as the server takes files of up to 1.5 MB."),
    ]:
        chat.upload(data, "notes.wav")
        expect(chat.error).to_have_text(f"“notes.wav” {words}")
        expect(chat.text).to_have_value("about this")
        expect(chat.turns).to_have_count(0)

    chat.ask("a" * 1_000_001)
    expect(chat.error).to_contain_text("too long for this model, whose limit is 1000000 characters.")
    chat.text.fill("")
    chat.upload(recording(WAITING_PITCH, seconds=5, rate=8000))
    expect(chat.words).to_have_text("I")
    expect(chat.error).to_be_hidden()
    chat.press("Stop")
    expect(chat.marks).to_have_count(1)
    chat.upload(recording(seconds=5, rate=8000))
    expect(chat.error).to_contain_text("This conversation's recordings are over the limit of 8 seconds in all.")


def test_the_scroll_follows_a_reply_until_the_user_moves_it(chat, server):
    tab = chat.tab
    tab.get_by_label("Speak the reply").uncheck()
    half = f"{'x' * 300} " * 15
    chat.ask(f"{half}half wait {half}")
    expect(chat.words).to_contain_text("half")
    chat.scroll_up(100)
    (server.folder / "go").touch()
    chat.answered(1)
    tab.evaluate(NEXT_FRAMES)
    assert chat.scroller.evaluate("box => box.scrollTop") == 100
    chat.press("Jump to the latest")
    assert chat.is_at_end()


def test_one_reply_plays_at_a_time(chat, server):
    tab, replies = chat.tab, chat.tab.get_by_label("The reply", exact=True)
    tab.evaluate(WATCH_AUDIO)
    for count in (1, 2):
        chat.ask("one two")
        chat.answered(count)

    def playing():
        return replies.evaluate_all("all => all.map((audio) => !audio.paused)")

    replies.evaluate_all("all => all.forEach((audio) => (audio.loop = true))")
    plays(replies.nth(0))
    plays(replies.nth(1))
    assert playing() == [False, True]
    chat.ask("live wait more")
    expect(chat.words.last).to_have_text("live")
    assert playing() == [False, False]
    wait_for(lambda: tab.evaluate("live.state") == "running", "the new reply to play")
    plays(replies.nth(0))
    wait_for(lambda: tab.evaluate("live.state") == "closed", "the new reply to fall silent")
    (server.folder / "go").touch()
    chat.answered(3)
    assert playing() == [True, False, False]
    assert listen(base64.b64decode(replies.last.evaluate(READ)))[2] == 0.3


def test_a_recording_and_a_reply_through_a_restart(browser, tmp_path):
    own = browser.browser_type.launch(executable_path=shutil.which("chromium"), args=FLAGS + MICROPHONE)
    with own, GraphServer(tmp_path) as server, visit(own, server) as page:
        tab, chat, page.refusals = page.tab, Chat(page.tab), "net::ERR_|/health"

        def record():
            tab.evaluate("window.microphone = null")
            chat.press("Record")
            wait_for(lambda: tab.evaluate("microphone?.active"), "the microphone")

        def microphone_is_off():
            wait_for(lambda: not tab.evaluate("microphone.active"), "the microphone to be freed")
            expect(chat.button("Record")).to_be_visible()

        tab.evaluate(WATCH_MICROPHONE)
        record()
        tab.keyboard.press("Escape")
        microphone_is_off()
        chat.ask("wait")
        thinking(server)
        server.stop()
        expect(chat.marks).to_have_text(["Not answered. The connection to the server was lost."])
        expect(page.state).to_have_text("Unreachable")

        record()
        wait_for(lambda: tab.evaluate(MILLISECONDS_RECORDED) > 1000, "a second of audio")
        chat.press("Done")
        microphone_is_off()
        expect(chat.error).to_contain_text("Yours is kept here")
        server.start().ready()
        expect(page.state).to_have_text("Ready")
        expect(tab.locator("#notice, .error").filter(has_text=re.compile("."))).to_have_count(0)

        tab.reload()
        expect(tab.get_by_label("Your recording")).to_be_visible()
        chat.press("Send")
        chat.answered(1)
        assert server.request["messages"][0]["content"][0]["seconds"] > 0
        expect(tab.get_by_label("Your recording")).to_be_hidden()
