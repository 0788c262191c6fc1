"""A child process on a node of a Ray cluster: the actor that launches it there, and its owner's handle.

The child itself never imports Ray, so it may run in any Python, and its crash is an exit status like any other.
"""

import select
import signal
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from impasto.errors import one_line
from impasto.runtime import ipc
from impasto.runtime.process import LocalProcess
from impasto.runtime.ray import peers
from impasto.runtime.ray.tunnel import MAX_BATCH_BYTES, LocalEnd, RemoteEnd, pump
from impasto.version import __version__

_BURST_BYTES = 64 << 10  # after this much at once, more is likely to follow
_GRACE_SECONDS = 3
_CANNOT_START = 127
_BASE_CALLS, _CALLS_PER_TUNNEL = 10, 4  # that may be open at once in an actor, each on a thread


class Allocation(NamedTuple):
    """The CPUs and GPUs that one actor takes from a bundle of a placement group."""

    group: PlacementGroup
    bundle: int
    cpus: float
    gpus: float

    @property
    def node(self) -> str:
        """Ray's id of the bundle's node, or "" while it has none. Nodes may share a host."""
        return str(placement_group_table(self.group)["bundles_to_node_id"].get(self.bundle, ""))

    @property
    def host(self) -> str:
        """The address of the bundle's node, or "" while it has none."""
        wanted = self.node
        return next((str(node["NodeManagerAddress"]) for node in ray.nodes() if node["NodeID"] == wanted), "")


def _read_available(sock: socket.socket) -> bytes:
    """Wait for data, and return what has arrived. Empty at EOF."""
    parts, size = [], 0
    readable = select.poll()
    with suppress(OSError, ValueError):
        readable.register(sock, select.POLLIN)
        while size < MAX_BATCH_BYTES and (part := sock.recv(1 << 18)):
            parts.append(part)
            size += len(part)
            if not readable.poll(2 if size >= _BURST_BYTES else 0):
                break
    return b"".join(parts)


class LauncherActor:
    """The Ray actor that starts one child on its node, and relays the child's socket, output and tunnels.

    Each of the owner's threads has one call open at a time, which keeps the bytes in order.
    """

    def start(
        self,
        version: str,
        cpus: float,
        for_peers: Sequence[Allocation],
        module: str,
        python: str | None,
        env: dict[str, str],
    ) -> tuple[str, int]:
        """Start the child, and return its node's id and its pid."""
        if version != __version__:
            raise OSError(f"the node has Impasto {__version__}, and this machine {version}")
        self._output_reader, self._output_writer = socket.socketpair()
        requests, far_requests = socket.socketpair()
        self._tunnel_socket, far_tunnels = socket.socketpair()
        self._announcing = threading.Lock()
        self._tunnels: dict[str, LocalEnd] = {}
        peer_hosts = [allocation.host for allocation in for_peers]
        defaults = {
            "OMP_NUM_THREADS": str(max(1, int(cpus))),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, ray.get_gpu_ids())),  # with none, Ray would leave all visible
            **peers.link_env(far_requests, far_tunnels, ray.util.get_node_ip_address(), peer_hosts),
        }
        with far_requests, far_tunnels:
            inherited, output = [far_requests, far_tunnels], self._output_writer.fileno()
            self._child = LocalProcess(module, python, defaults | env, inherited=inherited, output=output)

        def start_peer(request: peers.StartPeer, far_sock: socket.socket) -> RayProcess:
            allocation, log = for_peers[request.index], self._output_writer.sendall
            return RayProcess(allocation, (), request.module, request.python, request.env, log, far_sock)

        ipc.spawn("peers", peers.serve, requests, start_peer)
        return ray.get_runtime_context().get_node_id(), self._child.pid

    def write(self, data: bytes) -> bool:
        """Write to the child's socket, or send EOF for empty `data`. Returns whether more can be written."""
        try:
            if data:
                self._child.sock.sendall(data)
            else:
                self._child.sock.shutdown(socket.SHUT_WR)
        except OSError:
            return False
        return bool(data)

    def read(self) -> bytes:
        return _read_available(self._child.sock)

    def read_output(self) -> bytes:
        return _read_available(self._output_reader)

    def wait(self) -> int:
        status = self._child.wait()
        ipc.hang_up(self._output_writer)
        return status

    def kill(self) -> None:
        self._child.kill()

    def next_dialed(self) -> tuple[str, str] | None:
        """Wait for the child to open a tunnel. Return its id and the name dialed, or None once the child has ended."""
        try:
            name, (fd,) = ipc.read(self._tunnel_socket, str)
        except EOFError:
            return None
        self._tunnels[tunnel_id := uuid.uuid4().hex] = LocalEnd(socket.socket(fileno=fd))
        return tunnel_id, name

    def open_tunnel(self, tunnel_id: str) -> None:
        self._tunnels[tunnel_id] = LocalEnd(self._connect_to_child())

    def call_tunnel(self, tunnel_id: str, method: str, *arguments: object) -> object:
        """Call a method of a tunnel's `LocalEnd`. After `shut_down`, its socket closes as the last call returns."""
        end = self._tunnels.pop(tunnel_id, None) if method == "shut_down" else self._tunnels.get(tunnel_id)
        return end and getattr(end, method)(*arguments)

    def pump_from(self, source: RemoteEnd) -> str | None:
        """Pump a tunnel from another actor to the child until it ends. Returns the cause if it failed."""
        try:
            with self._connect_to_child() as sock:
                pump(source, LocalEnd(sock))
        except Exception as error:
            return one_line(error)
        return None

    def _connect_to_child(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, self._announcing, suppress(ConnectionError):  # if the child has ended, `ours` just reads EOF
            ipc.write(self._tunnel_socket, None, [theirs.fileno()])
        return ours


_RemoteLauncher = ray.remote(enable_task_events=False)(LauncherActor)  # type: ignore[call-overload]


def _to_stderr(output: bytes) -> None:
    sys.stderr.write(output.decode(errors="replace"))
    sys.stderr.flush()


class RayProcess:
    """The `ProcessHandle` of a child on a cluster, whose threads relay `sock` to and from a `LauncherActor`.

    The child starts in the background. If it cannot, it ends with status 127, and `exit_reason` and the log say why.
    """

    def __init__(
        self,
        allocation: Allocation,
        for_peers: Sequence[Allocation],
        module: str,
        python: str | None,
        env: Mapping[str, str],
        log: Callable[[bytes], object] = _to_stderr,
        far_sock: socket.socket | None = None,
        max_tunnels: int = 0,
    ) -> None:
        """With `far_sock`, another process holds the owner's end of the channel, and this handle has no `sock`."""
        self.pid: int | None = None  # on its node
        self.location: dict[str, object] = {"pid": None, "node": None}
        self.exit_reason: str | None = None
        self.start_settled = threading.Event()  # the child has started, or never will
        self._log = log
        self._status = -int(signal.SIGKILL)
        self._killed = False
        self._exited = threading.Event()
        self.actor = _RemoteLauncher.options(
            num_cpus=allocation.cpus,
            num_gpus=allocation.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(allocation.group, allocation.bundle),
            max_concurrency=_BASE_CALLS + _CALLS_PER_TUNNEL * max_tunnels,
        ).remote()
        if far_sock is None:
            self.sock, far_sock = ipc.socket_pair()
        self._far_sock = far_sock
        arguments = __version__, allocation.cpus, for_peers, module, python, dict(env)
        self._thread = ipc.spawn("ray-child", self._run, arguments)

    @property
    def is_finished(self) -> bool:
        """Whether the child has ended and all that it sent has been relayed."""
        return not self._thread.is_alive()

    def wait(self) -> int:
        self._exited.wait()
        return self._status

    def kill(self) -> None:
        if self._killed or self.is_finished:
            return
        self._killed = True
        if self.pid is None:
            self._kill_actor()
        else:  # through the actor, so that `wait` returns only once the process has released its device
            self.actor.kill.remote()
            ipc.spawn("ray-kill", self._kill_actor_if_slow)

    def fail(self, reason: str) -> None:
        """Kill the child for this reason, unless it soon ends by itself, which was then the real cause."""
        if not self._exited.wait(_GRACE_SECONDS) and not self._killed:
            self._report(reason)
            self.kill()

    def abandon(self) -> None:
        """After `kill`, wait for the child to end, and drop whatever it sent that has not been read."""
        self._exited.wait(2 * _GRACE_SECONDS)
        ipc.hang_up(self._far_sock)
        self._thread.join(_GRACE_SECONDS)

    def _run(self, arguments: tuple[object, ...]) -> None:
        readers, writers = [], []
        try:
            node, self.pid = ray.get(self.actor.start.remote(*arguments))
            self.location = {"pid": self.pid, "node": node}
            self.start_settled.set()
            readers = [
                ipc.spawn("ray-read", self._relay_from_child),
                ipc.spawn("ray-output", self._drain, self.actor.read_output, self._log),
            ]
            writers = [ipc.spawn("ray-write", self._relay_to_child)]
            self._status = ray.get(self.actor.wait.remote())
        except Exception as error:
            self._explain(error)
            self._kill_actor()
        self.start_settled.set()
        for thread in readers:  # the child's last messages come before its exit, unless nobody reads them
            thread.join(_GRACE_SECONDS / 2)
        ipc.hang_up(self._far_sock, socket.SHUT_RD if readers else socket.SHUT_RDWR)
        self._exited.set()
        for thread in readers:
            thread.join()
        self._kill_actor()
        for thread in writers:
            thread.join()
        self._far_sock.close()

    def _explain(self, error: Exception) -> None:
        if self._killed:
            return
        if isinstance(error, RayTaskError):
            self._status, reason = _CANNOT_START, f"cannot start on its node: {one_line(error.cause)}"
        elif self.pid is None and "ModuleNotFoundError" in str(error):
            self._status, reason = _CANNOT_START, "cannot start on its node: Impasto is not installed there"
        else:
            reason = f"was lost with its Ray actor or node: {one_line(error)}"
        self._report(reason)

    def _report(self, reason: str) -> None:
        self.exit_reason = reason
        with suppress(OSError, ValueError):
            self._log(f"impasto: a process {reason}\n".encode())

    def _relay_to_child(self) -> None:
        with suppress(RayError):
            while ray.get(self.actor.write.remote(_read_available(self._far_sock))):
                pass
        ipc.hang_up(self._far_sock, socket.SHUT_RD)  # so that a writer fails, as it would with a local child

    def _relay_from_child(self) -> None:
        self._drain(self.actor.read, self._far_sock.sendall)
        ipc.hang_up(self._far_sock, socket.SHUT_WR)

    def _drain(self, actor_method: Any, deliver: Callable[[bytes], object]) -> None:
        try:
            while data := ray.get(actor_method.remote()):
                with suppress(OSError, ValueError):  # nobody listens, which must not block the child
                    deliver(data)
        except RayError:
            self._kill_actor()  # a stream with a gap in it is of no use

    def _kill_actor_if_slow(self) -> None:
        if not self._exited.wait(_GRACE_SECONDS):
            self._kill_actor()

    def _kill_actor(self) -> None:
        """Kill the actor. Ray then kills its process group, and the actors that it made."""
        with suppress(Exception):  # the cluster has gone
            ray.kill(self.actor)
