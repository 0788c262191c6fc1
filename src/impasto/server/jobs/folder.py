"""The state folder: its lock, its move to a new name, and whether it is still the folder that the server opened."""

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

from impasto.errors import ImpastoError
from impasto.server.logs import log
from impasto.utils.files import reason


class StateFolder:
    """Locks a state folder for one server, and watches the files in it on which the server depends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._watched: dict[Path, os.stat_result] = {}
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._held = [_lock(path)]
        self.watch(path)
        self.watch(path / "jobs.lock")

    def watch(self, path: Path) -> None:
        """Expect the file or folder that is now at `path` to stay there."""
        if path not in self._watched:
            self._held.append(os.open(path, os.O_RDONLY))  # or its inode number may go to what replaces it
            self._watched[path] = os.fstat(self._held[-1])

    def fault(self) -> str | None:
        """Say what is wrong, if anything, with no path. This opens nothing, so it works without a free descriptor."""
        for path, known in self._watched.items():
            name = "the state folder" if path == self.path else f"{path.name} in the state folder"
            try:
                found = path.stat()
            except OSError as error:
                return f"{name} cannot be found ({reason(error)})"
            if not os.path.samestat(known, found):
                return f"{name} has been replaced"
            if path.suffix == ".sqlite" and not found.st_size:
                return f"{name} has been emptied"
            if not os.access(path, os.W_OK):
                return f"{name} is read-only"
        return None

    def close(self) -> None:
        """Call this after closing the databases, since closing any descriptor of a file drops SQLite's locks."""
        while self._held:
            os.close(self._held.pop())


def take_over_latest(earlier: Iterable[Path], folder: Path) -> None:
    """Rename to `folder` the one of these state folders that was used last, if any exists."""
    try:
        if not (found := sorted({each for each in earlier if each.is_dir()}, key=_last_change, reverse=True)):
            return
        lock = _lock(found[0])
        try:
            found[0].rename(folder)
        finally:
            os.close(lock)
    except OSError as error:
        raise ImpastoError(f"cannot move the earlier jobs to {folder} ({reason(error)}); give --state-dir") from error
    log.warning("Moved the state folder %s to %s, with its jobs", found[0], folder)
    for other in found[1:]:
        log.warning("The jobs in %s, which was used before that, are left there", other)


def _last_change(folder: Path) -> float:
    return max(path.stat().st_mtime for path in [folder, *folder.glob("jobs.sqlite*")])


def _lock(folder: Path) -> int:
    lock = os.open(folder / "jobs.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise ImpastoError(f"another server is using {folder}; stop it, or give another --state-dir") from None
    return lock
