"""Each engine compiles on its own thread, which ends with it."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import threading, torch
from impasto.compilation import compiler
compiler.build = lambda graph, inputs: graph
for size in (1, 2, 3):
    add = compiler.compile_forward(lambda x: x + size, dynamic=False)
    thread = threading.Thread(target=lambda: print(int(add(torch.ones(size)).sum())))
    thread.start()
    thread.join()
"""


@pytest.mark.long
def test_a_thread_compiles_after_another_that_did_has_ended():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MALLOC_PERTURB_": "165"}  # glibc overwrites what is freed
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["2", "6", "12"]), done.stderr
