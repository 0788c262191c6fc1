"""Starting and reaching a graph's processes: the interface, and its implementation for one machine."""

import os
import socket
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from impasto.errors import RequestError
from impasto.graph.config.plan import ProcessPlan
from impasto.graph.spec import CLIENT, ProcessSpec
from impasto.graph.transport.edge import dial_path
from impasto.runtime import ipc
from impasto.runtime.process import LocalProcess, ProcessHandle
from impasto.utils.files import reason
from impasto.utils.temp_dir import PrivateTempDir

STAGE_MODULE = "impasto.graph.worker.main"
_PREFIX = "impasto-graph-"
_MAX_BASE_BYTES = 103 - len(f"/{_PREFIX}12345678/999")  # a socket's path has 103 bytes on macOS, and 107 on Linux


class SocketFolder:
    """A folder that only its owner can open, with a path short enough for Unix sockets, and the listeners in it."""

    def __init__(self, base: Path | None) -> None:
        if base is None:
            base = Path(tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _MAX_BASE_BYTES else "/tmp")
        base, field = base.absolute(), "endpoints.base_path"
        if len(os.fsencode(base)) > _MAX_BASE_BYTES:
            raise RequestError(f"{base} is too long for sockets; give one of at most {_MAX_BASE_BYTES} bytes", field)
        try:
            base.mkdir(parents=True, exist_ok=True)
            self._folder = PrivateTempDir(_PREFIX, base)
        except OSError as error:
            raise RequestError(f"cannot make a folder in {base} ({reason(error)}); choose another", field) from error
        self.path = self._folder.path
        self._listeners: list[socket.socket] = []

    def listen(self) -> socket.socket:
        listener = ipc.blocking(socket.socket(socket.AF_UNIX))
        self._listeners.append(listener)
        listener.bind(str(self.path / str(len(self._listeners))))
        listener.listen()
        return listener

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        self._folder.close()


class GraphLauncher(ABC):
    """Starts a graph's processes and opens sockets to them: on this machine, or on a Ray cluster."""

    addresses: dict[str, str]  # by stage
    keeps_what_was_sent: bool  # a message that was sent still arrives if its sender dies

    @abstractmethod
    def start(self, process: ProcessPlan, env: Mapping[str, str]) -> ProcessHandle:
        """Start a stage process, without waiting for it. Killing it also kills whatever its stages started."""

    @abstractmethod
    def dial(self, address: str) -> socket.socket: ...

    def localize(self, spec: ProcessSpec) -> ProcessSpec:
        """Translate a spec's GPU numbers and paths for the machine that will run it."""
        return spec

    def shortage(self) -> str | None:
        """Describe what the cluster lacks, if it cannot place the graph just now. Processes start once it can."""
        return None

    def close(self) -> None:  # noqa: B027 (only a cluster has anything to release)
        """Release the graph's resources."""


class LocalGraphLauncher(GraphLauncher):
    """Runs a graph on this machine. It holds each process's listener, so connections wait while one restarts."""

    keeps_what_was_sent = True

    def __init__(self, leaders: list[ProcessPlan], folder: SocketFolder, client: str) -> None:
        self._listeners = {process.stages[0]: folder.listen() for process in leaders}
        self.addresses = {CLIENT: client} | {
            name: self._listeners[process.stages[0]].getsockname() for process in leaders for name in process.stages
        }

    def start(self, process: ProcessPlan, env: Mapping[str, str]) -> ProcessHandle:
        sock = self._listeners[process.stages[0]]
        # In a session of its own, so that Ctrl-C reaches the coordinator alone.
        return LocalProcess(STAGE_MODULE, process.python, env, sock.fileno(), inherited=[sock], new_session=True)

    def dial(self, address: str) -> socket.socket:
        return dial_path(address)
