"""How a child on a cluster starts its peers and opens tunnels, without importing Ray: it asks its launcher actor."""

import json
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from impasto.runtime import ipc

if TYPE_CHECKING:
    from impasto.runtime.process import ProcessHandle

_VARIABLE = "IMPASTO_ACTOR_LINK"
_requesting, _dialing = threading.Lock(), threading.Lock()


class StartPeer(ipc.Message):
    """A request to the actor. It carries two descriptors: the peer's end of the channel, and of a liveness socket."""

    index: int  # among the bundles that are reserved for peers
    module: str
    python: str | None
    env: dict[str, str]


class ActorLink(NamedTuple):
    """What a child on a cluster inherits from the actor that launched it."""

    host: str
    launchers: list["PeerLauncher"]
    tunnels: socket.socket  # over which the sockets of new tunnels are passed, in both directions


def link_env(requests: socket.socket, tunnels: socket.socket, host: str, peer_hosts: list[str]) -> dict[str, str]:
    """Return the environment from which `actor_link` is built, in a child that inherits the two sockets."""
    fds = [requests.fileno(), tunnels.fileno()]
    return {_VARIABLE: json.dumps([fds, os.fstat(fds[0]).st_ino, host, peer_hosts])}


@cache
def actor_link() -> ActorLink | None:
    """Return None unless an actor started this very process. Its own children inherit the variable, but no socket."""
    with suppress(KeyError, OSError):
        fds, inode, host, peer_hosts = json.loads(os.environ[_VARIABLE])
        if os.fstat(fds[0]).st_ino == inode:
            for fd in fds:
                os.set_inheritable(fd, False)
            requests, tunnels = (ipc.blocking(socket.socket(fileno=fd)) for fd in fds)
            return ActorLink(host, [PeerLauncher(requests, *peer) for peer in enumerate(peer_hosts)], tunnels)
    return None


def dial(name: str) -> socket.socket:
    """Open a tunnel to the process of that name, without waiting for it to be up. Write frames, and read bytes."""
    ours, theirs = ipc.socket_pair()
    with theirs, _dialing:
        ipc.write(_tunnel_socket(), name, [theirs.fileno()])
    return ours


def accept() -> socket.socket:
    """Wait for the next tunnel to this process. Raises EOFError once the actor is gone."""
    if not (fds := ipc.read(_tunnel_socket(), object)[1]):
        raise OSError("no descriptor is free for a tunnel")
    return socket.socket(fileno=fds[0])


def _tunnel_socket() -> socket.socket:
    if (link := actor_link()) is None:
        raise OSError("this process was not started on a cluster")
    return link.tunnels


class PeerLauncher:
    """The `Launcher` for another bundle of this child's placement group."""

    def __init__(self, requests: socket.socket, index: int, host: str) -> None:
        self._requests, self._index, self.host = requests, index, host

    def start(self, module: str, python: str | None, env: Mapping[str, str]) -> "PeerProcess":
        (sock, far_sock), (liveness, far_liveness) = ipc.socket_pair(), ipc.socket_pair()
        with far_sock, far_liveness, _requesting:
            fds = [far_sock.fileno(), far_liveness.fileno()]
            ipc.write(self._requests, StartPeer(self._index, module, python, dict(env)), fds)
        return PeerProcess(sock, liveness)


class PeerProcess:
    """A peer's `ProcessHandle`. Its exit status arrives on the liveness socket, and shutting that down kills it."""

    exit_reason: str | None = None

    def __init__(self, sock: socket.socket, liveness: socket.socket) -> None:
        self.sock, self._liveness = sock, liveness
        self.location: dict[str, object] = {}  # only the actor knows
        self._status = -int(signal.SIGKILL)
        self._watcher = ipc.spawn("liveness", self._read_status)

    def wait(self) -> int:
        self._watcher.join()
        return self._status

    def kill(self) -> None:
        ipc.hang_up(self._liveness, socket.SHUT_WR)

    def _read_status(self) -> None:
        with self._liveness, suppress(EOFError):
            self._status, _ = ipc.read(self._liveness, int)


def serve(requests: socket.socket, start: Callable[[StartPeer, socket.socket], "ProcessHandle"]) -> None:
    """In the actor, start each peer that the child asks for. `start` is given the peer's end of the channel."""

    def run_peer(request: StartPeer, far_sock: socket.socket, liveness: socket.socket) -> None:
        def kill_at_eof() -> None:
            with suppress(OSError):
                liveness.recv(1)
            peer.kill()

        with liveness:
            peer = start(request, far_sock)
            killer = ipc.spawn("liveness", kill_at_eof)
            with suppress(OSError):
                ipc.write(liveness, peer.wait())
            killer.join()

    with suppress(EOFError):
        while True:
            request, (sock_fd, liveness_fd) = ipc.read(requests, StartPeer)
            ipc.spawn("peer", run_peer, request, socket.socket(fileno=sock_fd), socket.socket(fileno=liveness_fd))
