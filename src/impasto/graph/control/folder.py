"""The private folder that holds a running graph's sockets."""

import fcntl
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from impasto import wire
from impasto.errors import RequestError
from impasto.files import reason

_PREFIX = "impasto-graph-"
_LONGEST_BASE = 103 - len(f"/{_PREFIX}12345678/999")  # a socket's path has 103 bytes on macOS, and 107 on Linux


class SocketFolder:
    """Locked while in use, so that one whose processes were all killed can be told apart and removed."""

    def __init__(self, base: Path | None) -> None:
        if base is None:
            base = Path(tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_BASE else "/tmp")
        base, field = base.absolute(), "endpoints.base_path"
        if len(os.fsencode(base)) > _LONGEST_BASE:
            raise RequestError(f"{base} is too long for sockets; give one of at most {_LONGEST_BASE} bytes", field)
        try:
            base.mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=base))  # mode 700
        except OSError as error:
            raise RequestError(f"cannot make a folder in {base} ({reason(error)}); choose another", field) from error
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._listeners: list[socket.socket] = []
        for other in base.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                _remove_if_abandoned(other)

    def listen(self) -> socket.socket:
        listener = wire.blocking(socket.socket(socket.AF_UNIX))
        self._listeners.append(listener)
        listener.bind(str(self.path / str(len(self._listeners))))
        listener.listen()
        return listener

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _remove_if_abandoned(folder: Path) -> None:
    entries = list(folder.iterdir())  # an empty one may be too new to be locked
    ours = all(entry.is_socket() or entry.suffix == ".ranks" for entry in entries)
    if folder.lstat().st_uid == os.getuid() and entries and ours:
        fd = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(fd)
