"""The playground's sign-in and the server's states, in headless Chromium."""

import wave

import pytest
from playwright.sync_api import expect

from playground_page import plays, visit
from serving import Server, wait_for

pytestmark = pytest.mark.long

KEY = "s3cret-key"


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
