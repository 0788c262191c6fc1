"""Configures the test session. The shared fixtures are in support/shared_fixtures.py.

This file imports nothing heavy, because pytest-xdist's controller loads it too and starts no worker until it has.
"""

import os
import tempfile
from collections import Counter

import hypothesis
import pytest

from impasto.utils.libraries import configure_libraries, fast_imports

pytest_plugins = ["crash_reports"]

configure_libraries()  # before any test imports diffusers, or bitsandbytes asks the hub for a kernel

# "quick" runs the same few examples every time. `--hypothesis-profile long` looks for new faults.
_NO_TIME_LIMITS = dict(deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck))
hypothesis.settings.register_profile("quick", max_examples=50, derandomize=True, **_NO_TIME_LIMITS)
hypothesis.settings.register_profile("long", max_examples=3000, derandomize=False, **_NO_TIME_LIMITS)
hypothesis.settings.load_profile("quick")


_CACHES = tempfile.TemporaryDirectory(prefix="impasto-test-caches-", ignore_cleanup_errors=True)
os.environ["IMPASTO_CACHE_DIR"] = _CACHES.name


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Give each test, and the fixtures that it is first to use, an empty cache of autotuning choices."""
    os.environ["IMPASTO_CACHE_DIR"] = os.path.join(_CACHES.name, os.urandom(8).hex())


def pytest_unconfigure():
    _CACHES.cleanup()


def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    if not plugins.has_plugin("dsession"):  # only xdist's controller has it, and that runs no tests
        with fast_imports():
            plugins.import_plugin("shared_fixtures")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with fast_imports():
        return (yield)


def pytest_itemcollected(item):
    if item.get_closest_marker("slow") or item.config.getoption("hypothesis_profile") == "long":
        item.add_marker(pytest.mark.timeout(3600))


@pytest.hookimpl(trylast=True)  # after -m has deselected tests
def pytest_collection_modifyitems(config, items):
    """Under xdist, run files with `long` tests first and small files last, so that the workers end together."""
    if hasattr(config, "workerinput"):
        long_files = {item.path for item in items if item.get_closest_marker("long")}
        sizes = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path not in long_files, -sizes[item.path], item.path))
