"""`python -P launch.py MODULE ARGS` runs a module of this copy of Impasto, in any Python environment.

Putting the package's parent folder on the path would not do: it may be a site-packages, full of clashing versions.
"""

import faulthandler
import importlib.util
import os
import runpy
import sys

if __name__ == "__main__":
    faulthandler.enable(2)  # a native crash prints the Python stacks to the output that the parent passes on
    package = os.path.dirname(os.path.dirname(__file__))
    spec = importlib.util.spec_from_file_location("impasto", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["impasto"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["impasto"])
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
