"""Drives the playground in a browser."""

import io
import re
import time
from contextlib import contextmanager

import av
import numpy as np
from PIL import Image
from playwright.sync_api import expect

from serving import PATIENCE, wait_for

PHONE = {"width": 360, "height": 740}
# A server may stop, and a job may end or be cancelled, while the page is asking about it.
_HARMLESS = r"net::ERR_.*/playground/session|404.*(variant=preview|/v1/(videos|images/jobs)/\w+')"
_HOLD_STORAGE = """async () => {
  const { Store } = await import(new URL("storage.js", document.querySelector("script").src));
  await new Store("", "").all(); // so that the database exists, and the page's own reads are over
  const [{ name }] = await indexedDB.databases();
  const database = await new Promise((done) => (indexedDB.open(name).onsuccess = ({ target }) => done(target.result)));
  const table = database.transaction("entries", "readwrite").objectStore("entries");
  const keepOpen = () => window.isStorageHeld && (table.count().onsuccess = keepOpen);
  window.isStorageHeld = true;
  keepOpen();
  const { transaction } = Object.getPrototypeOf(database);
  IDBDatabase.prototype.transaction = function (...given) {
    window.isWriting = true;
    return transaction.apply(this, given);
  };
}"""
_WARNS_ON_LEAVING = """() => !dispatchEvent(new Event("beforeunload", { cancelable: true }))"""


class Page:
    """A page object for the playground. `refusals` matches the failed requests that a test provokes."""

    def __init__(self, tab):
        self.tab, self.refusals = tab, None
        self.viewer = tab.get_by_role("region", name="Output")
        self.gallery = tab.get_by_role("region", name="Gallery")
        self.tiles = self.gallery.locator(".result")
        self.state, self.message = tab.locator("#state"), tab.locator(".message")

    def field(self, label):
        return self.tab.get_by_label(label, exact=True)

    def fill(self, values):
        for label, value in values.items():
            self.field(label).fill(str(value))

    def press(self, name, within=None):
        self._click((within or self.tab.locator("form")).get_by_role("button", name=name, exact=True))

    def _click(self, target):
        """Click elsewhere first, as the page takes a quick click where a button has just been for a double click."""
        self.tab.dispatch_event("body", "click", {"detail": 1, "clientX": -100})
        target.click()

    def choose(self, label, data, kind="image/png"):
        self.field(label).set_input_files({"name": f"file.{kind.split('/')[1]}", "mimeType": kind, "buffer": data})

    def double_click(self, button, touch=False):
        """Click or tap twice near a button's right edge. Taps state their times, which load cannot stretch."""
        button.scroll_into_view_if_needed()
        box = button.bounding_box()
        point = {"x": box["x"] + box["width"] - 10, "y": box["y"] + box["height"] / 2}
        if not touch:
            return self.tab.mouse.dblclick(**point)
        session, start = self.tab.context.new_cdp_session(self.tab), time.time()
        for index, (kind, points) in enumerate([("touchStart", [point]), ("touchEnd", [])] * 2):
            event = {"type": kind, "touchPoints": points, "timestamp": start + 0.06 * index}
            session.send("Input.dispatchTouchEvent", event)

    def more(self):
        self.tab.get_by_text("More settings").click()

    def run(self, button="Generate"):
        self.press(button)
        expect(self.tab.locator("form .stop")).to_be_hidden()
        assert self.message.inner_text() == "Done.", self.tab.locator(".error:visible").all_inner_texts()
        return self.viewer.locator(".result").all()

    def verdict(self):
        """Return the figures of a comparison of images, once its PSNR has been measured."""
        expect(self.viewer.locator(".verdict")).to_contain_text(re.compile("dB|Identical"))
        return facts(self.viewer.locator(".verdict"))

    def download(self, result):
        with self.tab.expect_download() as download:
            self._click(result.get_by_role("link", name="Download"))
        return io.BytesIO(download.value.path().read_bytes())

    def pixels(self, result):
        return np.asarray(Image.open(self.download(result)))


@contextmanager
def visit(browser, server, **options):
    """Open the playground. Fail on any console error, and on any request for another origin, which is blocked."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, errors = Page(context.new_page()), []
        page.tab.on("console", lambda line: line.type == "error" and errors.append(f"{line.text} {line.location}"))
        page.tab.on("pageerror", lambda error: errors.append(str(error)))
        elsewhere = re.compile(rf"^(?!(blob:)?{re.escape(server.url)}/|data:)")
        context.route(elsewhere, lambda route: (errors.append(route.request.url), route.abort()))
        page.tab.goto(server.url)
        yield page
    errors = [error for error in errors if not re.search(_HARMLESS, error)]
    provoked = f"Failed to load resource: .*({page.refusals})"
    assert [error for error in errors if not (page.refusals and re.match(provoked, error))] == []


@contextmanager
def unsaved(tab, *actions):
    """Run each action, and keep its write to the browser's storage waiting until the block ends, like a slow disk."""
    wait_for(lambda: not warns_on_leaving(tab), "earlier writes")
    tab.evaluate(_HOLD_STORAGE)
    for action in actions:
        tab.evaluate("isWriting = false")
        action()
        wait_for(lambda: tab.evaluate("isWriting"), "the page to write")
    yield
    tab.evaluate("isStorageHeld = false")


def warns_on_leaving(tab):
    return tab.evaluate(_WARNS_ON_LEAVING)


def facts(element):
    return dict(zip(element.locator("dt").all_inner_texts(), element.locator("dd").all_inner_texts(), strict=True))


def frames_of(file):
    with av.open(file) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def plays(player):
    """Play a media element until its clock moves and some of its audio has been decoded."""
    player.evaluate("player => player.play()")
    return wait_for(lambda: player.evaluate("p => p.played.length && p.webkitAudioDecodedByteCount"), "playback")
