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


def run_pytest(folder, source, *flags):
    (folder / "test_crashes.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "crash_reports", *flags]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"CI": "1", "PYTHONPATH": str(Path(__file__).parent / "support")}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_tests_run_without_xdist(tmp_path):
    done = run_pytest(tmp_path, "def test_nothing(): pass")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_summary_has_a_crashed_workers_signal_and_stack(tmp_path, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("crash_reports")
    done = run_pytest(tmp_path, CRASHES, "-p", "xdist", "-n1")
    summary = done.stdout.partition("short test summary info")[2]
    assert "test_fault - SIGSEGV: worker 'gw0' crashed" in summary, done.stdout + done.stderr
    assert 'test_crashes.py", line 6 in test_fault' in summary
    assert "test_kill - SIGKILL: worker 'gw1' crashed" in summary
