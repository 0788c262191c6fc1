"""Building and watching graphs in tests."""

import os
import time
from pathlib import Path

import psutil

LONG = 60


def node(name, factory="step", args=None, **fields):
    """A stage of graph_stages.py, terminal unless it has a `next`."""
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
    return len(Path(path).read_text()) if os.path.exists(path) else 0


def until_idle(graph):
    """No stage holds anything for any request."""
    until(lambda: not any(stats[key] for stats in graph.stats().values() for key in ("queue", "running", "held")))
    coordinator = graph._coordinator
    assert not (coordinator._flights or coordinator._backlog or coordinator._deadlines)


def pids(graph):
    return {name: stats["pid"] for name, stats in graph.stats().items()}


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def slots(pid):
    """The distinct shared-memory slots that a process maps."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "impasto-slot" in line}
