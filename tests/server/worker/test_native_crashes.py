"""A crash in native code leaves the Python stacks in the server's log."""

import resource
import signal
import sys

import psutil
import pytest

from graph_server import GraphServer
from serving import PATIENCE, has_ended, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")


def crash(process, number):
    process.rlimit(resource.RLIMIT_CORE, (0, 0))
    process.send_signal(number)
    wait_for(lambda: has_ended(process), "the crash")


def test_the_worker_and_the_server(echo):
    server = echo().start()
    for number, name in (
        (signal.SIGSEGV, "Segmentation fault"),
        (signal.SIGABRT, "Aborted"),
        (signal.SIGBUS, "Bus error"),
    ):
        deaths = server.ready().metric("worker_deaths_total")
        crash(server.worker, number)
        wait_for(lambda: server.metric("worker_deaths_total") > deaths)  # noqa: B023
        assert 'server/worker/main.py", line' in server.log.split(f"Fatal Python error: {name}")[1]
    crash(psutil.Process(server.ready().process.pid), signal.SIGSEGV)
    assert server.process.wait(PATIENCE) == -signal.SIGSEGV
    assert 'server/main.py", line' in server.log.split("Fatal Python error")[-1]


def test_a_stage(tmp_path):
    with GraphServer(tmp_path) as server:
        crash(server.worker.children()[0], signal.SIGSEGV)
        assert 'graph/worker/main.py", line' in server.log.split("Fatal Python error")[1]
