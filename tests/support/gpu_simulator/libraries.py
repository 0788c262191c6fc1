"""Keeps libraries from launching their own CUDA kernels on the simulated GPU."""

import sys
from importlib.machinery import SourceFileLoader


def install():
    _after_import("comfy_kitchen", _keep_to_eager)


def _keep_to_eager(comfy_kitchen):
    for backend in comfy_kitchen.registry.list_backends().keys() - {"eager"}:
        comfy_kitchen.registry.disable(backend)


def _after_import(name, change):
    """Call `change` on a module once it is imported. Importing it here would cost seconds in every process."""
    if name in sys.modules:
        change(sys.modules[name])
        return
    run_module = SourceFileLoader.exec_module

    def run_and_change(loader, module):
        run_module(loader, module)
        if module.__name__ == name:
            change(module)

    SourceFileLoader.exec_module = run_and_change
