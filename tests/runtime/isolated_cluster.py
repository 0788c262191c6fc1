"""Run in a new network namespace, where the kernel counts every attempt to leave: there is no route but loopback."""

import fcntl
import json
import socket
import struct
from contextlib import suppress
from pathlib import Path

from impasto.runtime import ipc
from impasto.runtime.ray.connection import connect

from ray_cluster import RayCluster, only_loopback


def strays():
    """Connections and datagrams that had no route, and datagrams for a local name server."""
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counts = {
        (names[0], n): v
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for n, v in zip(names, values, strict=True)
    }
    total = int(counts["Ip:", "OutNoRoutes"]) + int(counts["Udp:", "NoPorts"])
    with suppress(FileNotFoundError):
        total += int(dict(map(str.split, Path("/proc/net/snmp6").read_text().splitlines()))["Ip6OutNoRoutes"])
    return total


assert only_loopback()
with socket.socket() as sock:
    sock.connect_ex(("127.0.0.1", 1))  # loopback is still down, so this shows that the count counts
    control = strays()
    fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP

with RayCluster() as nodes, connect(nodes.address).reserve(2, cpus=2) as group:
    children = [place.start("scripted_child", None, {"PYTHONPATH": str(Path(__file__).parent)}) for place in group.places]
    for child in children:
        ipc.write(child.channel, ["look up", None])
        ipc.write(child.channel, ["describe", None])
    hosts = sorted(ipc.read(child.channel)[0]["host"] for child in children)
print(json.dumps({"control": control, "strays": strays() - control, "hosts": hosts}))
