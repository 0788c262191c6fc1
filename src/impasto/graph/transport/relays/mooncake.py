"""The relay over Mooncake's transfer engine, whose two ends shake hands directly, with no metadata server."""

import os
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil

from impasto.graph.transport.relays.pull import PATIENCE, PullInlet, PullOutlet
from impasto.graph.transport.relays.window import WindowSink, WindowSource
from impasto.runtime.network import interface_of, is_loopback

os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
os.environ.setdefault("MC_TRANSFER_TIMEOUT", str(PATIENCE))

from mooncake.engine import TransferEngine

_starting = threading.Lock()


class Engine:
    def __init__(self, host: str, window: Any) -> None:
        if is_loopback(host):
            os.environ.setdefault("MC_FORCE_TCP", "1")  # or it would open any RDMA adapter that it finds
        name, interface = f"[{host}]" if ":" in host else host, interface_of(host)
        self._engine, self._start = TransferEngine(), window.ctypes.data
        try:
            with _starting:
                before = _open_to_all()
                _check(self._engine.initialize(name, "P2PHANDSHAKE", "tcp", ""), "start")
                _confine(_open_to_all() - before, interface)
            _check(self._engine.register_memory(self._start, window.size), "register memory")
        except BaseException:
            self.close()
            raise
        self.address = f"{name}:{self._engine.get_rpc_port()}"

    def read(self, peer: Any, start: int, size: int, gone: Callable[[], bool]) -> None:
        _check(self._engine.transfer_sync_read(peer, self._start, start, size), f"read from {peer}")

    def close(self) -> None:
        self._engine = None


def _check(status: int, action: str) -> None:
    if status:
        raise OSError(f"Mooncake could not {action} (status {status})")


def _open_to_all() -> set[tuple[int, int]]:
    """The descriptor and port of each of this process's sockets that listen on every interface."""
    listeners = [each for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    return {(each.fd, each.laddr.port) for each in listeners if each.laddr and each.laddr.ip in ("0.0.0.0", "::")}


def _confine(listeners: set[tuple[int, int]], interface: str) -> None:
    """Mooncake listens on every interface, whatever address it is given, and has no setting against that."""
    for fd, _ in listeners:
        borrowed = socket.socket(fileno=fd)
        try:
            borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
        finally:
            borrowed.detach()
    ports = {port for _, port in listeners}
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and each.laddr and each.laddr.port in ports:  # no peer has been told of them yet
            raise OSError(f"{each.raddr.ip} connected to Mooncake's port before it was confined to {interface}")


outlet = partial(PullOutlet, partial(WindowSource, Engine))
inlet = partial(PullInlet, partial(WindowSink, Engine))
