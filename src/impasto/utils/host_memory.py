"""Host memory: how much this process may use within its container's limits."""

import sys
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


def allocatable_bytes() -> int:
    """Return how much more this process can allocate, within the host's memory, its cgroups' and its own limits."""
    if sys.platform != "linux":  # swap grows on demand there, and no limit on address space is enforced
        return int(psutil.virtual_memory().total + psutil.swap_memory().total)
    room = min([psutil.virtual_memory().available + psutil.swap_memory().free, *(a - b for a, b in _cgroup_limits())])
    process = psutil.Process()
    memory = process.memory_info()
    for resource, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            room = min(room, limit - used)
    return max(0, int(room))


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit of this process's cgroup and of each ancestor, with the usage that cannot be reclaimed."""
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
