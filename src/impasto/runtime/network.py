"""This machine's network interfaces, for libraries that would otherwise listen on any of them."""

import socket

import psutil


def is_loopback(host: str) -> bool:
    return host.startswith("127.") or host == "::1"


def interface_of(host: str) -> str:
    """Return the name of the interface that has this address."""
    wanted = "127.0.0.1" if is_loopback(host) else host  # the loopback interface lists no other address
    for name, addresses in psutil.net_if_addrs().items():
        if any(a.address == wanted for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)):
            return name
    raise OSError(f"no network interface has the address {host}")
