"""Helpers for building and inspecting graphs in tests."""

import os
import time
from pathlib import Path

import psutil

LONG = 60  # seconds; a timeout that only a hang reaches


def node(name, factory="step", args=None, **fields):
    """Return the config of a stage from graph_stages.py. It is terminal unless it has a `next`."""
    hooks = {key: f"graph_stages.{value}" for key, value in fields.items() if key.endswith("_fn")}
    args = ({"name": name} if factory == "step" else {}) | (args or {})
    ending = {} if "next" in fields else {"terminal": True}
    return {"name": name, "factory": f"graph_stages.{factory}", "factory_args": args} | ending | fields | hooks


def until(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def notes(path):
    """Return how many times `graph_stages.note` was called on this file."""
    return len(Path(path).read_text()) if os.path.exists(path) else 0


def until_idle(graph):
    """Wait until no stage holds any request, and assert that the coordinator holds none either."""
    until(lambda: not any(stats[key] for stats in graph.stats().values() for key in ("queue", "running", "held")))
    coordinator = graph._coordinator
    assert not (coordinator._requests or coordinator._backlog or coordinator._deadlines)


def pids(graph):
    return {name: stats["pid"] for name, stats in graph.stats().items()}


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def slots(pid):
    """Return the distinct shared-memory slots that a process maps."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "impasto-slot" in line}
