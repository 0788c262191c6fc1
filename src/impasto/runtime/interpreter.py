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

Needs = Mapping[str, str]  # modules, and what pip calls them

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

_OLDEST = [3, 11]
_PATIENCE = 120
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
    """With no `python`, this process's own."""
    launcher = Path(__file__).absolute().with_name("launch.py")
    return [_find(python) if python else sys.executable, "-P", str(launcher), module, *map(str, arguments)]


def check_python(python: str, needs: Needs, field: str = "worker_python") -> None:
    """Refuse an interpreter that cannot run the work."""
    cure = "give the Python of an environment, such as VENV/bin/python"
    try:
        probe = [_find(python), "-c", _PROBE, *needs]
        answer = subprocess.run(probe, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PATIENCE, check=True)
        version, missing, pins = json.loads(answer.stdout.splitlines()[-1])
    except OSError as error:
        raise RequestError(f"cannot run {python} ({error.strerror or one_line(error)}); {cure}", field) from error
    except (subprocess.SubprocessError, ValueError, IndexError, TypeError) as error:
        raise RequestError(f"{python} does not answer as Python does; {cure}", field) from error
    if version < _OLDEST:
        found, oldest = ("{}.{}".format(*numbers) for numbers in (version, _OLDEST))
        raise RequestError(f"{python} is Python {found}; make its environment with {oldest} or newer", field)
    if missing:
        # Unless pip is told to keep the environment's own versions, it upgrades them or what they depend on.
        install = shlex.join([python, "-m", "pip", "install", *(needs[name] for name in missing), *pins])
        raise RequestError(f"its environment lacks {', '.join(missing)}; run `{install}`", field)


def _find(python: str) -> str:
    """Links are kept, since a virtual environment is known by where its link lies."""
    path = os.path.expanduser(python)
    return os.path.abspath(shutil.which(path) or path)
