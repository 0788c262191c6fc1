"""Where a graph's processes run, and how its edges find them. This is the site without a cluster."""

import os
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

from impasto.graph.config.plan import ProcessPlan
from impasto.graph.coordinator.folder import SocketFolder
from impasto.graph.spec import CLIENT, ProcessSpec
from impasto.graph.transport.link import dial_path
from impasto.runtime.process import launch

WORKER = "impasto.graph.worker.main"


class Life(Protocol):
    """One run of a stage's process."""

    channel: socket.socket

    @property
    def whereabouts(self) -> dict[str, Any]:
        """For the stages' figures."""

    @property
    def trouble(self) -> str | None:
        """Why it ended, where its status does not say."""

    def shortage(self) -> str | None:
        """What it lacks, if there is no room for it just now. It starts once there is."""

    def wait(self) -> int: ...

    def kill(self) -> None:
        """With whatever its stages started."""


class Site(Protocol):
    addresses: dict[str, str]  # by stage
    keeps_what_was_sent: bool  # a message outlives its sender

    def localise(self, spec: ProcessSpec) -> ProcessSpec:
        """In the terms of the machine that will run it."""

    def start(self, process: ProcessPlan, env: Mapping[str, str]) -> Life:
        """Does not wait. `env` is laid over the machine's own."""

    def dial(self, address: str) -> socket.socket: ...

    def close(self) -> None: ...


class ThisMachine:
    """A listener outlives its process, so an edge to one that is starting again just waits."""

    keeps_what_was_sent = True

    def __init__(self, leaders: list[ProcessPlan], folder: SocketFolder, client: str) -> None:
        self._listeners = {process.stages[0]: folder.listen() for process in leaders}
        self.addresses = {CLIENT: client} | {
            name: self._listeners[process.stages[0]].getsockname() for process in leaders for name in process.stages
        }

    def localise(self, spec: ProcessSpec) -> ProcessSpec:
        return spec

    def start(self, process: ProcessPlan, env: Mapping[str, str]) -> Life:
        return _Session(process.python, os.environ | dict(env), self._listeners[process.stages[0]])

    def dial(self, address: str) -> socket.socket:
        return dial_path(address)

    def close(self) -> None:
        """The folder closes the listeners."""


class _Session:
    """In a session of its own, so that Ctrl-C reaches the coordinator alone."""

    trouble = None

    def __init__(self, python: str | None, env: Mapping[str, str], listener: socket.socket) -> None:
        self.channel, self._process = launch(
            WORKER, python, env, listener.fileno(), inherited=[listener], start_new_session=True
        )
        self.whereabouts = {"pid": self._process.pid}

    def shortage(self) -> None:
        return None

    def wait(self) -> int:
        status = self._process.wait()
        self.kill()
        return status

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
