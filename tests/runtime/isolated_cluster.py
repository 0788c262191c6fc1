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


def outside_attempts():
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
    control = outside_attempts()
    fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP

with RayCluster() as nodes, connect(nodes.address).reserve(2, cpus=2) as reservation:
    children = [
        launcher.start("scripted_child", None, {"PYTHONPATH": str(Path(__file__).parent)})
        for launcher in reservation.launchers
    ]
    for child in children:
        ipc.write(child.sock, ["look up", None])
        ipc.write(child.sock, ["describe", None])
    hosts = sorted(ipc.read(child.sock)[0]["host"] for child in children)
print(json.dumps({"control": control, "outside_attempts": outside_attempts() - control, "hosts": hosts}))
