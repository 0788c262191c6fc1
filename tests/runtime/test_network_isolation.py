"""The test cluster, and joining it, reach for no outside address."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
UNSHARE = ["unshare", "--map-root-user", "--net"]


def test_nodes_with_their_own_addresses_reach_for_no_other():
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespace")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(
        [*UNSHARE, sys.executable, HERE / "isolated_cluster.py"], env=env, stdout=subprocess.PIPE, timeout=120
    )
    seen = json.loads(run.stdout.splitlines()[-1])
    assert seen["control"] > 0
    assert seen["outside_attempts"] == 0
    assert seen["hosts"] == ["127.0.0.2", "127.0.0.3"]
