import pytest
from playwright.sync_api import expect

from chromium import launch_chromium
from serving import PATIENCE


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE * 1000)
    with launch_chromium() as browser:
        yield browser
