"""The relay over Mooncake's transfer engine, whose two ends handshake directly, with no metadata server."""

import os
import socket
import threading
from collections.abc import Callable
from functools import partial

import psutil

from impasto.graph.transport.relays.pull import TRANSFER_TIMEOUT, PullReceiver, PullSender, StagedSink, StagedSource
from impasto.graph.transport.tensors import ByteArray
from impasto.runtime.host import interface_of, is_loopback

os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
os.environ.setdefault("MC_TRANSFER_TIMEOUT", str(TRANSFER_TIMEOUT))

from mooncake.engine import TransferEngine

_start_lock = threading.Lock()


class MooncakeEndpoint:
    """A Mooncake transfer engine with one registered staging buffer."""

    def __init__(self, host: str, buffer: ByteArray) -> None:
        if is_loopback(host):
            os.environ.setdefault("MC_FORCE_TCP", "1")  # or it would open any RDMA adapter that it finds
        name, interface = f"[{host}]" if ":" in host else host, interface_of(host)
        self._engine, self._pointer = TransferEngine(), buffer.ctypes.data
        try:
            with _start_lock:
                before = _wildcard_listeners()
                _check_status(self._engine.initialize(name, "P2PHANDSHAKE", "tcp", ""), "start")
                _bind_to_interface(_wildcard_listeners() - before, interface)
            _check_status(self._engine.register_memory(self._pointer, buffer.size), "register memory")
        except BaseException:
            self.close()
            raise
        self.address: object = f"{name}:{self._engine.get_rpc_port()}"

    def read(self, peer: object, pointer: int, size: int, disconnected: Callable[[], bool]) -> None:
        _check_status(self._engine.transfer_sync_read(peer, self._pointer, pointer, size), f"read from {peer}")

    def close(self) -> None:
        self._engine = None


def _check_status(status: int, action: str) -> None:
    if status:
        raise OSError(f"Mooncake could not {action} (status {status})")


def _wildcard_listeners() -> set[tuple[int, int]]:
    """Return the descriptor and port of each of this process's sockets that listen on every interface."""
    listeners = [each for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    return {(each.fd, each.laddr.port) for each in listeners if each.laddr and each.laddr.ip in ("0.0.0.0", "::")}


def _bind_to_interface(listeners: set[tuple[int, int]], interface: str) -> None:
    """Restrict Mooncake's sockets to one interface. It listens on all of them, whatever address it is given."""
    for fd, _ in listeners:
        borrowed = socket.socket(fileno=fd)
        try:
            borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
        finally:
            borrowed.detach()
    ports = {port for _, port in listeners}
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and each.laddr and each.laddr.port in ports:  # no legitimate peer knows these ports yet
            raise OSError(f"{each.raddr.ip} connected to Mooncake's port before it was confined to {interface}")


Sender = partial(PullSender, partial(StagedSource, MooncakeEndpoint))
Receiver = partial(PullReceiver, partial(StagedSink, MooncakeEndpoint))
