"""One node of a test cluster. It prints its id and the head's address, and ends when its input closes.

This is `ray start` without the dashboard's server, which runs even when it is turned off, and is the part that asks
cloud metadata addresses and sends usage statistics.
"""

import json
import os
import signal
import sys

import psutil


def kill_session(leader):
    """Kill every process of a session. All are stopped first, so that none can start another or exit cleanly."""
    stopped = set()
    while found := {pid for pid in psutil.pids() if pid != os.getpid() and session_of(pid) == leader} - stopped:
        _signal(found, signal.SIGSTOP)
        stopped |= found
    _signal(stopped, signal.SIGKILL)


def session_of(pid):
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _signal(pids, number):
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            continue


def main(settings):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **_):
            pass

    assert hasattr(Node, "start_api_server"), "Ray has changed: read again how its head calls out"
    node = QuietNode(RayParams(**settings), head="gcs_address" not in settings, spawn_reaper=False)
    print(json.dumps([node.node_id, node.gcs_address]), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    kill_session(os.getpid())
    os._exit(0)
