"""The parent's side of the runtime: starting a child process, watching it, and saying how it ended."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from impasto.runtime import interpreter, ipc
from impasto.runtime.ray import peers

EXIT_GRACE_SECONDS = 2  # for a child to exit once its socket is shut down, before it is killed
_MAX_RESTART_DELAY = 60


class ProcessHandle(Protocol):
    """A running child process, here or on a cluster. The child exits when `sock` is shut down."""

    sock: socket.socket
    location: dict[str, object]  # for stats: its "pid", and on a cluster its "node"
    exit_reason: str | None  # why it ended, where its status does not say: its node was lost, for example

    def wait(self) -> int:
        """Wait for the exit status, or a signal's number negated. After that, reading `sock` soon gives EOF."""

    def kill(self) -> None: ...


class Launcher(Protocol):
    """Starts a child process in one place: on this machine, or in a bundle of a Ray placement group."""

    @property
    def host(self) -> str:
        """The address at which the other processes of its group reach the child."""

    def start(self, module: str, python: str | None, env: Mapping[str, str]) -> ProcessHandle:
        """Run `module` as a program, with `env` laid over that machine's environment."""


class LocalLauncher:
    """The `Launcher` for this machine."""

    host = "127.0.0.1"

    def start(self, module: str, python: str | None, env: Mapping[str, str]) -> ProcessHandle:
        return LocalProcess(module, python, env)


class LocalProcess:
    """A child process on this machine. Its first argument is the descriptor of the other end of `sock`."""

    exit_reason: str | None = None

    def __init__(
        self,
        module: str,
        python: str | None,
        env: Mapping[str, str],
        *arguments: object,
        inherited: Sequence[socket.socket] = (),
        output: int | None = None,
        new_session: bool = False,
    ) -> None:
        """`output` takes stdout and stderr. In a `new_session`, whatever the child has started is killed with it."""
        self.sock, theirs = ipc.socket_pair()
        try:
            with theirs:
                self._process = subprocess.Popen(
                    interpreter.command(python, module, theirs.fileno(), *arguments),
                    env=os.environ | dict(env),
                    pass_fds=[sock.fileno() for sock in (theirs, *inherited)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=new_session,
                )
        except BaseException:
            self.sock.close()
            raise
        self.pid, self._new_session = self._process.pid, new_session
        self.location: dict[str, object] = {"pid": self.pid}

    def wait(self) -> int:
        status = self._process.wait()
        if self._new_session:
            self.kill()
        ipc.hang_up(self.sock, socket.SHUT_RD)  # a process that the child forked may still hold the other end
        return status

    def kill(self) -> None:
        if self._new_session:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        else:
            self._process.kill()


def watch(
    process: ProcessHandle, channel: ipc.Channel[ipc.Incoming, ipc.Outgoing], handler: Callable[[ipc.Incoming], object]
) -> int:
    """Pass a child's messages to `handler`, on another thread, until the child has ended. Return its exit status.

    A child that outlives its channel is killed after a grace period, so shutting down the socket stops any child. The
    child's last messages are handled before this returns, unless the handler is stuck.
    """
    exited = threading.Event()

    def read() -> None:
        try:
            channel.dispatch(handler)
        finally:
            if not exited.wait(EXIT_GRACE_SECONDS):
                process.kill()

    reader = ipc.spawn("child-messages", read)
    status = process.wait()
    exited.set()
    reader.join(EXIT_GRACE_SECONDS)
    ipc.hang_up(process.sock)
    return status


def restart_delay(failures: int, first: float) -> float:
    """Return the seconds to wait after so many failed starts in a row: none, `first`, then doubling up to a minute."""
    return min(first * 2.0 ** min(failures - 1, 16), _MAX_RESTART_DELAY) if failures else 0


def cause_of(status: int) -> str:
    """Name an exit status, for the parentheses after "died": "exit status 3", or "Killed"."""
    return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"


def peer_launchers() -> list[Launcher] | None:
    """Return the launchers that a cluster has reserved for this process's other ranks, or None off a cluster."""
    link = peers.actor_link()
    return list(link.launchers) if link else None


def own_host() -> str:
    """Return the address at which the other processes of its group reach this one."""
    link = peers.actor_link()
    return link.host if link else LocalLauncher.host
