"""Running Impasto's processes in another Python environment, which needs Impasto's libraries but not Impasto."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from impasto.errors import RequestError, one_line

Needs = Mapping[str, str]  # required modules, and the package that pip installs for each

STAGE_NEEDS: Needs = {"msgspec": "msgspec"}
GRAPH_NEEDS: Needs = {
    **STAGE_NEEDS,
    "av": "av",
    "numpy": "numpy",
    "PIL": "pillow",
    "pydantic": "pydantic",
    "yaml": "pyyaml",
}
ENGINE_NEEDS: Needs = {
    **GRAPH_NEEDS,
    **{name: name for name in ("accelerate", "diffusers", "greenlet", "psutil", "rich", "torch", "transformers")},
}

_MIN_VERSION = [3, 11]
_PROBE_TIMEOUT = 120
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)
import json
missing = pins = []
if sys.version_info >= (3, 8):
    import importlib.metadata, importlib.util
    missing = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]
    kept = "numpy", "torch", "transformers"
    found = [next(iter(importlib.metadata.distributions(name=name)), None) for name in kept]
    pins = [library.metadata["Name"] + "==" + library.version for library in found if library]
print(json.dumps([sys.version_info[:2], missing, pins]))
"""


def command(python: str | None, module: str, *arguments: object) -> list[str]:
    """Return the command that runs one of Impasto's modules in `python`, or else in this process's interpreter."""
    launcher = Path(__file__).absolute().with_name("launch.py")
    return [_find(python) if python else sys.executable, "-P", str(launcher), module, *map(str, arguments)]


def check_python(python: str, needs: Needs, field: str = "worker_python") -> None:
    """Refuse an interpreter that does not start, is too old, or lacks one of `needs`."""
    remedy = "give the Python of an environment, such as VENV/bin/python"
    try:
        probe = [_find(python), "-c", _PROBE, *needs]
        done = subprocess.run(probe, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PROBE_TIMEOUT, check=True)
        version, missing, pins = json.loads(done.stdout.splitlines()[-1])
    except OSError as error:
        raise RequestError(f"cannot run {python} ({error.strerror or one_line(error)}); {remedy}", field) from error
    except (subprocess.SubprocessError, ValueError, IndexError, TypeError) as error:
        raise RequestError(f"{python} does not answer as Python does; {remedy}", field) from error
    if version < _MIN_VERSION:
        found, oldest = ("{}.{}".format(*numbers) for numbers in (version, _MIN_VERSION))
        raise RequestError(f"{python} is Python {found}; make its environment with {oldest} or newer", field)
    if missing:
        # Unless pip is told to keep the environment's own versions, it upgrades them or what they depend on.
        install = shlex.join([python, "-m", "pip", "install", *(needs[name] for name in missing), *pins])
        raise RequestError(f"its environment lacks {', '.join(missing)}; run `{install}`", field)


def _find(python: str) -> str:
    """Return an absolute path. Symlinks are not resolved, as Python finds its virtual environment by the link."""
    path = os.path.expanduser(python)
    return os.path.abspath(shutil.which(path) or path)
