"""Drives the playground's voice panel."""

from playwright.sync_api import expect

from serving import wait_for

MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


class Chat:
    """A page object for the voice panel."""

    def __init__(self, tab):
        self.tab = tab
        self.text, self.error = tab.get_by_label("Message"), tab.locator(".composer .error")
        self.scroller = tab.locator(".scroller")
        self.turns, self.words, self.marks = (tab.locator(name) for name in (".turns li", ".words", ".unfinished p"))

    def button(self, name):
        return self.tab.get_by_role("button", name=name, exact=True)

    def press(self, name):
        """Press a button by the keyboard, as a quick click where another button has just been is a double click."""
        expect(self.button(name)).to_be_enabled()
        self.button(name).press("Enter")

    def ask(self, text):
        self.text.fill(text)
        self.press("Send")

    def upload(self, data, name="question.wav"):
        self.tab.locator("[type=file]").set_input_files({"name": name, "mimeType": "audio/wav", "buffer": data})

    def is_at_end(self):
        return self.scroller.evaluate("box => box.scrollHeight - box.clientHeight - box.scrollTop < 2")

    def scroll_up(self, top):
        """Scroll up from the end, which the view reaches a frame after the text has grown."""
        wait_for(self.is_at_end, "the view to follow")
        self.scroller.evaluate("(box, top) => box.scrollTop = top", top)

    def answered(self, count):
        expect(self.tab.get_by_text("Whole reply")).to_have_count(count)
        expect(self.button("Stop")).to_be_hidden()
