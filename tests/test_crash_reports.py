"""The end of pytest's output says how a worker crashed, since that may be all that CI keeps."""

import os
import subprocess
import sys
from pathlib import Path

CRASHES = """
import resource, signal

def test_fault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)

def test_kill():
    signal.raise_signal(signal.SIGKILL)
"""


def test_the_summary_has_a_crashed_workers_signal_and_stack(tmp_path, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("crash_reports")
    (tmp_path / "test_crashes.py").write_text(CRASHES)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "xdist", "-p", "crash_reports", "-n1"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"CI": "1", "PYTHONPATH": str(Path(__file__).parent / "support")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    summary = done.stdout.partition("short test summary info")[2]
    assert "test_fault - SIGSEGV: worker 'gw0' crashed" in summary, done.stdout + done.stderr
    assert 'test_crashes.py", line 6 in test_fault' in summary
    assert "test_kill - SIGKILL: worker 'gw1' crashed" in summary
