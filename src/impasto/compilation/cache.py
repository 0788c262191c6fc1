"""The cache on disk that carries autotuning choices and compiled code from one start to the next.

An entry is one file, named by a hash of its key and of the environment, so a stale entry is never found. Any fault in
reading is a miss, and any fault in writing is ignored.
"""

import functools
import hashlib
import logging
import os
import platform
from contextlib import suppress
from pathlib import Path

import torch

from impasto.errors import OutputError
from impasto.utils.extras import version_of
from impasto.utils.files import atomic

_log = logging.getLogger(__name__)
_LIBRARIES = ("diffusers", "transformers", "peft", "accelerate", "triton", "torchao", "bitsandbytes", "comfy-kitchen")
_VARIABLES = ("ATEN_", "DIFFUSERS_ATTN", "DNNL_", "MKL_", "ONEDNN_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "CXX")
_IRRELEVANT_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if folder := os.environ.get("IMPASTO_CACHE_DIR"):
        return Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "impasto")


class CacheEntry:
    """One file of the cache. `key` is plain data whose `repr` is the same in every process."""

    def __init__(self, kind: str, key: object, device: torch.device) -> None:
        self.path = cache_folder() / kind / digest((key, _environment(device)))

    def read(self) -> bytes | None:
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return data if checksum == self._checksum(data) else None

    def write(self, data: bytes) -> None:
        try:
            self.write_or_raise(data)
        except (OutputError, OSError) as error:
            _log.info("the next start will tune again: %s", error)

    def write_or_raise(self, data: bytes) -> None:
        with atomic(self.path) as temporary:
            temporary.write_bytes(self._checksum(data) + data)

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + data).digest()


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _environment(device: torch.device) -> object:
    """Return all that may change which kernel is correct or fastest, apart from the computation itself."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    settings = (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.fp32_precision,
        sorted(item for item in variables.items() if item[0] not in _IRRELEVANT_VARIABLES),
    )
    return _software(), _hardware(device), settings


@functools.cache
def _software() -> str:
    versions = {"python": platform.python_version(), "torch": f"{torch.__version__} {torch.version.git_version}"}
    versions |= {name: found for name in _LIBRARIES if (found := version_of(name))}
    source = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.cpp")]):
        source.update(path.read_bytes())
    return digest((versions, source.digest()))


@functools.cache
def _hardware(device: torch.device) -> str:
    found = [platform.machine(), torch.backends.cpu.get_cpu_capability(), device.type]
    with suppress(OSError), open("/proc/cpuinfo") as file:
        first_core = iter(lambda: file.readline().strip(), "")
        found += [line for line in first_core if line.startswith(("model name", "flags", "Features", "CPU part"))]
    if device.type == "cuda":
        found += [torch.cuda.get_device_name(device), str(torch.cuda.get_device_capability(device))]
    return digest(found)
