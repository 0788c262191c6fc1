"""How a child on a cluster starts others in its group: it asks the actor that keeps it, over a private socket."""

import json
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from impasto.runtime import ipc

_VARIABLE = "IMPASTO_PLACE"
_asking = threading.Lock()


class Setting(NamedTuple):
    host: str
    places: list["LentPlace"]
    exchange: socket.socket  # for its lines


def describe(requests: socket.socket, exchange: socket.socket, host: str, others: list[str]) -> dict[str, str]:
    """For the environment of a child that inherits the two sockets."""
    fds = [requests.fileno(), exchange.fileno()]
    return {_VARIABLE: json.dumps([fds, os.fstat(fds[0]).st_ino, host, others])}


@cache
def setting() -> Setting | None:
    """None unless an actor started this very process: its own children inherit the variable, but not the socket."""
    with suppress(KeyError, OSError):
        fds, inode, host, others = json.loads(os.environ[_VARIABLE])
        if os.fstat(fds[0]).st_ino == inode:
            for fd in fds:
                os.set_inheritable(fd, False)
            requests, exchange = (ipc.blocking(socket.socket(fileno=fd)) for fd in fds)
            return Setting(host, [LentPlace(requests, index, other) for index, other in enumerate(others)], exchange)
    return None


class LentPlace:
    def __init__(self, requests: socket.socket, index: int, host: str) -> None:
        self._requests, self._index = requests, index
        self.host = host

    def start(self, module: str, python: str | None, env: Mapping[str, str]) -> "LentChild":
        channel, far_channel = map(ipc.blocking, socket.socketpair())
        leash, far_leash = map(ipc.blocking, socket.socketpair())
        with far_channel, far_leash, _asking:
            fds = [far_channel.fileno(), far_leash.fileno()]
            ipc.write(self._requests, [self._index, module, python, dict(env)], fds)
        return LentChild(channel, leash)


class LentChild:
    """The exit status comes down the leash, and letting go of the leash kills."""

    trouble: str | None = None

    def __init__(self, channel: socket.socket, leash: socket.socket) -> None:
        self.channel, self._leash = channel, leash
        self._status = -int(signal.SIGKILL)
        self._watcher = ipc.spawn("leash", self._watch)

    def wait(self) -> int:
        self._watcher.join()
        return self._status

    def kill(self) -> None:
        with suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)

    def _watch(self) -> None:
        with self._leash, suppress(EOFError):
            self._status, _ = ipc.read(self._leash, int)


def serve(requests: socket.socket, start: Callable[..., Any]) -> None:
    """The actor's side. `start` takes a request's fields and the channel's far end, and gives a child."""
    with suppress(EOFError):
        while True:
            request, fds = ipc.read(requests)
            end, leash = (socket.socket(fileno=fd) for fd in fds)
            ipc.spawn("lent", _keep, start, request, end, leash)


def _keep(start: Callable[..., Any], request: list[Any], end: socket.socket, leash: socket.socket) -> None:
    def kill_when_let_go() -> None:
        with suppress(OSError):
            leash.recv(1)
        child.kill()

    with leash:
        child = start(*request, end)
        holder = ipc.spawn("leash", kill_when_let_go)
        with suppress(OSError):
            ipc.write(leash, child.wait())
        holder.join()
