"""The host memory that this process may use, within the limits of its container."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By controller, which is empty in cgroup v2: the files with the limit and the usage, and the prefix in memory.stat.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class HostMemory:
    """Host memory in bytes. The page cache counts as available, since the system gives it up on demand."""

    total: int
    available: int
    swap: int = 0


def host_memory() -> HostMemory:
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for limit, used in _cgroup_limits():
        total, available = min(total, limit), min(available, max(0, limit - used))
    return HostMemory(total, available, psutil.swap_memory().total)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit of this process's cgroup and of each one above it, with the memory that each cannot give up."""
    try:
        groups = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:  # not Linux
        return
    for _, controller, path in (group for group in groups if group[1] in _FILES):
        limit_file, usage_file, prefix = _FILES[controller]
        own = PurePosixPath(path.lstrip("/"))
        for folder in (_CGROUPS / controller / level for level in (own, *own.parents)):
            try:
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # a level that the container hides, or whose limit is "max"
                continue
            yield limit, usage - sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
