"""Private temporary folders that are cleaned up even if their process is killed."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

PARENTS_FOLDER = "_IMPASTO_PARENTS_FOLDER"  # the environment variable that gives a child its parent's folder
_MARKER = ".scratch"


class PrivateTempDir:
    """A temporary folder that is locked while in use. Creating one removes unlocked folders with the same prefix."""

    def __init__(self, prefix: str, base: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=base))  # mode 700
        self._lock: int | None = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self.path / _MARKER).touch()  # after locking, or another process could remove it as abandoned
        for other in self.path.parent.glob(f"{prefix}*"):
            with suppress(OSError):
                _remove_if_abandoned(other)

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(lock)


def remove_parents_folder() -> None:
    """Remove the folder of a parent process that has exited, and that may have been killed before it could do so."""
    if folder := os.environ.get(PARENTS_FOLDER):
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    if folder.lstat().st_uid == os.getuid() and (folder / _MARKER).exists():
        fd = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(fd)
