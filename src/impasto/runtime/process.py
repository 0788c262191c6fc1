"""Starting one of Impasto's processes, with a private channel to it."""

import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from impasto.runtime import interpreter, ipc
from impasto.runtime.ray import peers


class ProcessHandle(Protocol):
    """A module of Impasto's at work. Its argument is the channel's descriptor, and it ends when that closes."""

    channel: socket.socket
    trouble: str | None  # why it ended, where its status does not say

    def wait(self) -> int:
        """Its exit status, or a signal's number negated. The channel is hung up by then."""

    def kill(self) -> None: ...


class Launcher(Protocol):
    """Room for one process."""

    @property
    def host(self) -> str:
        """The address at which the other places of its group reach it."""

    def start(self, module: str, python: str | None, env: Mapping[str, str]) -> ProcessHandle:
        """`env` is laid over the place's own environment."""


class LocalLauncher:
    host = "127.0.0.1"

    def start(self, module: str, python: str | None, env: Mapping[str, str]) -> ProcessHandle:
        return LocalProcess(module, python, os.environ | dict(env))


class LocalProcess:
    trouble: str | None = None

    def __init__(
        self,
        module: str,
        python: str | None,
        env: Mapping[str, str],
        output: socket.socket | None = None,
        *inherited: socket.socket,
    ) -> None:
        printed = output.fileno() if output else None
        self.channel, self._process = launch(module, python, env, inherited=inherited, stdout=printed, stderr=printed)
        self.pid = self._process.pid

    def wait(self) -> int:
        status = self._process.wait()
        with suppress(OSError):  # a process that it forked may still hold the other end
            self.channel.shutdown(socket.SHUT_RD)
        return status

    def kill(self) -> None:
        self._process.kill()


def launch(
    module: str,
    python: str | None,
    env: Mapping[str, str],
    *arguments: object,
    inherited: Sequence[socket.socket],
    **options: Any,
) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """A channel, and a process whose first argument is its other end. `options` are Popen's."""
    channel, theirs = map(ipc.blocking, socket.socketpair())
    try:
        with theirs:
            command = interpreter.command(python, module, theirs.fileno(), *arguments)
            fds = [sock.fileno() for sock in (theirs, *inherited)]
            return channel, subprocess.Popen(command, env=env, pass_fds=fds, stdin=subprocess.DEVNULL, **options)
    except BaseException:
        channel.close()
        raise


def peer_launchers() -> list[Launcher] | None:
    """The further places that a cluster has set aside for this process's ranks. None if no cluster started it."""
    setting = peers.setting()
    return list(setting.places) if setting else None


def own_host() -> str:
    """The address at which the places beside this process reach it."""
    setting = peers.setting()
    return setting.host if setting else LocalLauncher.host


def cause_of(status: int) -> str:
    return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"
