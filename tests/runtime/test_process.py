"""Starting and watching a child process on this machine."""

import signal
from pathlib import Path

import pytest

from impasto.runtime import ipc, process
from impasto.runtime.process import LocalLauncher, restart_delay, watch


@pytest.fixture
def child():
    started = LocalLauncher().start("scripted_child", None, {"PYTHONPATH": str(Path(__file__).parent)})
    with started.sock:
        yield started
        started.kill()
        started.wait()


def test_the_last_message_is_handled_before_the_exit_is_reported(child):
    channel, received = ipc.Channel(child.sock, str), []
    channel.send(["echo", "first"])
    channel.send(["fail", "last"])
    assert watch(child, channel, received.append) == 1
    assert received == ["first", "last"]
    channel.send(["echo", "dropped, as the child is gone"])


def test_a_child_that_outlives_its_channel_is_killed(child, monkeypatch):
    monkeypatch.setattr(process, "EXIT_GRACE_SECONDS", 0.1)
    channel = ipc.Channel(child.sock, int)
    channel.send(["hang", None])
    assert watch(child, channel, lambda pid: ipc.hang_up(child.sock)) == -signal.SIGKILL


def test_the_delay_before_a_restart_doubles_up_to_a_minute():
    assert [restart_delay(failures, first=1) for failures in (0, 1, 2, 3, 7, 10_000)] == [0, 1, 2, 4, 60, 60]
