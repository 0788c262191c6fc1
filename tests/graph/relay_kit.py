"""Setup for running each relay back end in a test."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import impasto
from impasto.graph.transport.relay import not_installed

OTHER_ADDRESS = "192.0.2.1"  # in the namespace, on an interface that leads nowhere
_SET_UP = f"""
ip link set lo up && ip link add near type veth peer name far && ip address add {OTHER_ADDRESS}/24 dev near &&
ip link set near up && ip link set far up && echo ready && exec cat
"""


@contextmanager
def stage_fields(backend, folder):
    """Yield a back end's stage fields. Mooncake briefly listens on every interface, so it gets a network namespace."""
    if missing := not_installed(backend):
        (pytest.fail if os.environ.get("CI") and sys.platform == "linux" else pytest.skip)(str(missing))
    if backend != "mooncake":
        yield {}
        return
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", _SET_UP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("Mooncake is tested only in a network namespace, and `unshare -rn` or `ip` failed")
        path = os.pathsep.join([str(Path(__file__).parent), str(Path(impasto.__file__).parents[1])])
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials", sys.executable]
        python = folder / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(path)} exec {shlex.join(enter)} "$@"\n')
        python.chmod(0o755)
        yield {"worker_python": str(python)}
