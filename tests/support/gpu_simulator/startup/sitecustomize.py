"""Installs the simulated GPU as soon as torch has been imported. Python runs this file when a process starts."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

run_module = SourceFileLoader.exec_module


def run_and_install(loader, module):
    run_module(loader, module)
    if module.__name__ == "torch" and "gpu_simulator" not in sys.modules:
        # By its path, since the folder above it holds test modules that the process must not find.
        spec = importlib.util.spec_from_file_location("gpu_simulator", Path(__file__).parents[1] / "__init__.py")
        simulator = sys.modules["gpu_simulator"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(simulator)
        simulator.install()


SourceFileLoader.exec_module = run_and_install
