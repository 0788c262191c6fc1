"""`python -P launch.py MODULE ARGS` runs a module of this very Impasto, in any environment.

Putting the folder above this one on the path would not do: it may be a site-packages, full of clashing versions.
"""

import importlib.util
import os
import runpy
import sys

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("impasto", os.path.join(os.path.dirname(__file__), "__init__.py"))
    assert spec and spec.loader
    sys.modules["impasto"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["impasto"])
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
