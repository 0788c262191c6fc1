"""A child on a node of a Ray cluster: the actor that keeps it there, and the owner's end.

The child itself never imports Ray, so it may run in any Python, and its crash is an exit status like any other.
"""

import os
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
from impasto.runtime.ray import peers as lending
from impasto.runtime.ray.tunnel import CHUNK, End, FarEnd, carry
from impasto.version import __version__

_BURST = 64 << 10  # after this much at once, more is likely to follow
_GRACE = 3  # seconds
_CANNOT_START = 127
_CALLS, _CALLS_A_LINE = 10, 4  # that may be open at once in an actor, each on a thread


class Room(NamedTuple):
    """A bundle, and what an actor takes of it."""

    group: PlacementGroup
    bundle: int
    cpus: float
    gpus: float


def node_of(room: Room) -> str:
    return str(placement_group_table(room.group)["bundles_to_node_id"].get(room.bundle, ""))


def host_of(room: Room) -> str:
    wanted = node_of(room)
    return next((str(node["NodeManagerAddress"]) for node in ray.nodes() if node["NodeID"] == wanted), "")


def gather(sock: socket.socket) -> bytes:
    """What there is to read, once there is any. Empty at the end."""
    parts, size = [], 0
    more = select.poll()
    with suppress(OSError, ValueError):
        more.register(sock, select.POLLIN)
        while size < CHUNK and (part := sock.recv(1 << 18)):
            parts.append(part)
            size += len(part)
            if not more.poll(2 if size >= _BURST else 0):
                break
    return b"".join(parts)


class LauncherActor:
    """The actor. Each of the owner's threads has one call open at a time, which keeps the bytes in order."""

    def start(
        self, version: str, cpus: float, beside: Sequence[Room], module: str, python: str | None, env: dict[str, str]
    ) -> tuple[str, int]:
        if version != __version__:
            raise OSError(f"the node has Impasto {__version__}, and this machine {version}")
        self._output, self._printed = socket.socketpair()
        self._requests, theirs = socket.socketpair()
        self._exchange, exchange = socket.socketpair()
        self._ringing = threading.Lock()
        self._lines: dict[str, End] = {}
        own = {
            "OMP_NUM_THREADS": str(max(1, int(cpus))),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, ray.get_gpu_ids())),  # with none, Ray would leave it all
            **lending.describe(theirs, exchange, ray.util.get_node_ip_address(), [host_of(room) for room in beside]),
        }
        with theirs, exchange:
            self._child = LocalProcess(module, python, os.environ | own | env, self._printed, theirs, exchange)

        def start_beside(index: int, module: str, python: str | None, env: Any, end: socket.socket) -> RayProcess:
            return RayProcess(beside[index], (), module, python, env, self._printed.sendall, end)

        ipc.spawn("lender", lending.serve, self._requests, start_beside)
        return ray.get_runtime_context().get_node_id(), self._child.pid

    def write(self, data: bytes) -> bool:
        try:
            if data:
                self._child.channel.sendall(data)
            else:
                self._child.channel.shutdown(socket.SHUT_WR)
        except OSError:
            return False
        return bool(data)

    def read(self) -> bytes:
        return gather(self._child.channel)

    def read_output(self) -> bytes:
        return gather(self._output)

    def wait(self) -> int:
        status = self._child.wait()
        ipc.hang_up(self._printed)
        return status

    def kill(self) -> None:
        self._child.kill()

    def next_dialled(self) -> tuple[str, str] | None:
        """A line that the child has opened, and the name that it asked for."""
        try:
            name, (fd,) = ipc.read(self._exchange, str)
        except EOFError:
            return None
        self._lines[line := uuid.uuid4().hex] = End(socket.socket(fileno=fd))
        return line, name

    def open_line(self, line: str) -> None:
        self._lines[line] = End(self._ring())

    def on_line(self, line: str, method: str, *arguments: Any) -> Any:
        """The socket of a line that is cut closes as its last call returns."""
        end = self._lines.pop(line, None) if method == "cut" else self._lines.get(line)
        return end and getattr(end, method)(*arguments)

    def carry_from(self, source: FarEnd) -> str | None:
        """For the life of a line from another actor. It gives the cause if that failed."""
        try:
            with self._ring() as sock:
                carry(source, End(sock))
        except Exception as error:
            return one_line(error)
        return None

    def _ring(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, self._ringing, suppress(ConnectionError):  # to a child that has ended, it is a line hung up
            ipc.write(self._exchange, None, [theirs.fileno()])
        return ours


_RemoteLauncher: Any = ray.remote(enable_task_events=False)(LauncherActor)  # type: ignore[call-overload]


def _to_stderr(output: bytes) -> None:
    sys.stderr.write(output.decode(errors="replace"))
    sys.stderr.flush()


class RayProcess:
    """It starts in the background. If it cannot, it ends with status 127, and `trouble` and the log say why."""

    def __init__(
        self,
        room: Room,
        beside: Sequence[Room],
        module: str,
        python: str | None,
        env: Mapping[str, str],
        log: Callable[[bytes], object] = _to_stderr,
        end: socket.socket | None = None,
        lines: int = 0,
    ) -> None:
        """`end` is the far end of a channel that another process holds. `lines` is the most that it will have."""
        self.node: str | None = None
        self.pid: int | None = None  # on that node
        self.trouble: str | None = None
        self.placed = threading.Event()  # it has started, or never will
        self._log = log
        self._status = -int(signal.SIGKILL)
        self._killed = False
        self._ended = threading.Event()
        strategy = PlacementGroupSchedulingStrategy(room.group, room.bundle)
        self.actor = _RemoteLauncher.options(
            num_cpus=room.cpus,
            num_gpus=room.gpus,
            scheduling_strategy=strategy,
            max_concurrency=_CALLS + _CALLS_A_LINE * lines,
        ).remote()
        if end is None:
            self.channel, end = map(ipc.blocking, socket.socketpair())
        self._end = end
        self._life = ipc.spawn("ray-child", self._live, (__version__, room.cpus, beside, module, python, dict(env)))

    @property
    def is_over(self) -> bool:
        return not self._life.is_alive()

    def wait(self) -> int:
        self._ended.wait()
        return self._status

    def kill(self) -> None:
        if self._killed or self.is_over:
            return
        self._killed = True
        if self.pid is None:
            self._dismiss()
        else:  # through the actor, so that `wait` returns only once the process has let go of its device
            self.actor.kill.remote()
            ipc.spawn("ray-kill", self._insist)

    def fail(self, trouble: str) -> None:
        """Kill it, unless its own end turns out to be the cause."""
        if not self._ended.wait(_GRACE) and not self._killed:
            self._complain(trouble)
            self.kill()

    def abandon(self) -> None:
        """After `kill`: wait for the end, and drop what has not been read."""
        self._ended.wait(2 * _GRACE)
        ipc.hang_up(self._end)
        self._life.join(_GRACE)

    def _live(self, arguments: tuple[Any, ...]) -> None:
        pumps = []
        try:
            self.node, self.pid = ray.get(self.actor.start.remote(*arguments))
            self.placed.set()
            pumps = [
                ipc.spawn("ray-read", self._read),
                ipc.spawn("ray-output", self._read_output),
                ipc.spawn("ray-write", self._write),
            ]
            self._status = ray.get(self.actor.wait.remote())
        except Exception as error:
            self._blame(error)
            self._dismiss()
        self.placed.set()
        for pump in pumps[:2]:  # its last words come before its end, unless nobody reads them
            pump.join(_GRACE / 2)
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_RD if pumps else socket.SHUT_RDWR)
        self._ended.set()
        for pump in pumps[:2]:
            pump.join()
        self._dismiss()
        for pump in pumps:
            pump.join()
        self._end.close()

    def _blame(self, error: Exception) -> None:
        if self._killed:
            return
        if isinstance(error, RayTaskError):
            self._status, trouble = _CANNOT_START, f"cannot start on its node: {one_line(error.cause)}"
        elif self.pid is None and "ModuleNotFoundError" in str(error):
            self._status, trouble = _CANNOT_START, "cannot start on its node: Impasto is not installed there"
        else:
            trouble = f"was lost with its Ray actor or node: {one_line(error)}"
        self._complain(trouble)

    def _complain(self, trouble: str) -> None:
        self.trouble = trouble
        with suppress(OSError, ValueError):
            self._log(f"impasto: a process {trouble}\n".encode())

    def _write(self) -> None:
        with suppress(RayError):
            while ray.get(self.actor.write.remote(gather(self._end))):
                pass
        with suppress(OSError):  # so a writer fails, as it would on a socket of the child's own
            self._end.shutdown(socket.SHUT_RD)

    def _read(self) -> None:
        self._drain(self.actor.read, self._end.sendall)
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def _read_output(self) -> None:
        self._drain(self.actor.read_output, self._log)

    def _drain(self, method: Any, deliver: Callable[[bytes], object]) -> None:
        try:
            while data := ray.get(method.remote()):
                with suppress(OSError, ValueError):  # nobody listens, which must not block the child
                    deliver(data)
        except RayError:
            self._dismiss()  # a channel with a gap in it is of no use

    def _insist(self) -> None:
        if not self._ended.wait(_GRACE):
            self._dismiss()

    def _dismiss(self) -> None:
        """Ray then kills the actor's process group, and the actors that it made."""
        with suppress(Exception):  # the cluster has gone
            ray.kill(self.actor)
