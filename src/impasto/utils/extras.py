"""The optional dependencies, and the hint that tells a user how to install them.

The hint names the libraries and not the extra, so that it works from any folder, however Impasto was installed, and in
a worker's environment, which has no Impasto.
"""

import importlib.util
import shlex
import sys
from importlib import metadata

# pyproject.toml's extras: each module, with what pip needs for it.
EXTRAS = {
    "speech": {"onnxruntime": "onnxruntime>=1.20", "piper": "piper-tts>=1.3,<2"},
    "quant": {"bitsandbytes": "bitsandbytes>=0.48", "gguf": "gguf>=0.10", "torchao": "torchao>=0.18"},
    "ray": {"ray": "ray>=2.61"},
    "nixl": {"nixl": "nixl>=1.5"},
    "mooncake": {"mooncake": "mooncake-transfer-engine-non-cuda>=0.3.13"},
}


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def install_hint(extra: str, *modules: str) -> str | None:
    """Return the pip command for an extra's missing modules, or None if all are installed. Nothing is imported."""
    needs = EXTRAS[extra]
    missing = [needs[module] for module in modules or needs if importlib.util.find_spec(module) is None]
    return f"run `{shlex.join([sys.executable, '-m', 'pip', 'install', *missing])}`" if missing else None
