"""A pytest plugin that adds a crashed xdist worker's signal and Python stack to the failure of the test it ran."""

import faulthandler
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

_STACK_LINES = 15


@pytest.hookimpl(optionalhook=True)  # the GPU report runs pytest without xdist
def pytest_configure_node(node):
    trace = tempfile.NamedTemporaryFile(prefix="impasto-test-crash-")  # noqa: SIM115
    node.config.add_cleanup(trace.close)
    node.workerinput["crash_trace"] = trace.name


def pytest_sessionstart(session):
    if path := getattr(session.config, "workerinput", {}).get("crash_trace"):
        faulthandler.enable(open(path, "w"))  # noqa: SIM115


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node, error):
    if error:  # all threads' stacks, also of a worker that crashed between tests
        node.config.get_terminal_writer().write(f"\n{_trace_of(node)}")


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(report):
    trace = _trace_of(report.node)
    stack = trace[max(trace.find("Current thread"), 0) :].split("\n\n")[0].splitlines()
    report.longrepr = "\n".join([f"{_ending_of(report.node)}: {report.longrepr}", *stack[:_STACK_LINES]])


def _trace_of(node):
    return Path(node.workerinput["crash_trace"]).read_text()


def _ending_of(node):
    try:
        status = node.gateway._io.popen.wait(30)
    except subprocess.TimeoutExpired:
        return "still running"
    return signal.Signals(-status).name if status < 0 else f"exit status {status}"
