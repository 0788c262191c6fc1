"""Fixtures for the graph tests.

This file also makes pytest put its folder on `sys.path`, so that tests in subfolders and their stages find the shared
modules.
"""

import pytest

from graph_kit import LONG


@pytest.fixture(autouse=True)
def _fresh_stats(monkeypatch):
    """Wait for a slow stage's answer, where `Graph.stats` would soon give its previous one."""
    monkeypatch.setattr("impasto.graph.graph._STATS_TIMEOUT", LONG / 2)
