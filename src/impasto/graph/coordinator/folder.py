"""The private folder that holds a running graph's sockets."""

import os
import socket
import tempfile
from pathlib import Path

from impasto.errors import RequestError
from impasto.runtime import ipc
from impasto.utils.files import reason
from impasto.utils.temp_dir import PrivateTempDir

_PREFIX = "impasto-graph-"
_LONGEST_BASE = 103 - len(f"/{_PREFIX}12345678/999")  # a socket's path has 103 bytes on macOS, and 107 on Linux


class SocketFolder:
    def __init__(self, base: Path | None) -> None:
        if base is None:
            base = Path(tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_BASE else "/tmp")
        base, field = base.absolute(), "endpoints.base_path"
        if len(os.fsencode(base)) > _LONGEST_BASE:
            raise RequestError(f"{base} is too long for sockets; give one of at most {_LONGEST_BASE} bytes", field)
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
