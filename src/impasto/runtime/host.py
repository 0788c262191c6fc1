"""This machine's CPU cores and network interfaces."""

import math
import os
import platform
import re
import socket
from contextlib import suppress
from pathlib import Path

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def usable_cores() -> int:
    """Count the cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container sees all of its host's cores, however few it may use
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def threads_each(processes: int) -> int:
    """Return the threads for each of so many processes: OMP_NUM_THREADS if it is set, or else an equal share."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdecimal() else max(1, usable_cores() // processes)


def is_loopback(host: str) -> bool:
    return host.startswith("127.") or host == "::1"


def interface_of(host: str) -> str:
    """Return the name of the interface that has this address."""
    import psutil  # here, since the environment of a graph's worker need not have it

    wanted = "127.0.0.1" if is_loopback(host) else host  # the loopback interface lists no other address
    for name, addresses in psutil.net_if_addrs().items():
        if any(a.address == wanted for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)):
            return name
    raise OSError(f"no network interface has the address {host}")
