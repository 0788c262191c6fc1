"""A child's side of its lines: sockets that lead to other children on any node, by way of the actor that keeps it."""

import socket
import threading

from impasto.runtime import ipc
from impasto.runtime.ray import peers

_dialling = threading.Lock()


def _exchange() -> socket.socket:
    setting = peers.setting()
    if setting is None:
        raise OSError("this process was not started on a cluster")
    return setting.exchange


def dial(name: str) -> socket.socket:
    """At once, even if nobody has that name just now. Write frames to it, and read bytes."""
    ours, theirs = map(ipc.blocking, socket.socketpair())
    with theirs, _dialling:
        ipc.write(_exchange(), name, [theirs.fileno()])
    return ours


def answer() -> socket.socket:
    """The next line that leads here. Raises EOFError once the actor is gone."""
    _, fds = ipc.read(_exchange())
    if not fds:
        raise OSError("no descriptor is free for a line")
    return socket.socket(fileno=fds[0])
