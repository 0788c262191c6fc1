"""File sync: sends the operator's small files, such as plans and LoRAs, to a worker on another machine."""

import functools
import hashlib
import operator
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from impasto.server.protocol import Data, FileChunkMsg, FileEndMsg, StartMsg, ToWorker

_CHUNK = 4 << 20


class FileGroup(NamedTuple):
    """A file or folder that one setting names, with everything that has to be sent for it."""

    keys: Sequence[str | int]  # lead to its path in the settings
    path: Path
    files: Sequence[Path]  # a file with its companion files, or the needed files of a folder
    root: Path  # the worker keeps each name relative to this folder
    addition_id: str = ""  # of the addition that the files are for

    def messages(self) -> Iterator[FileChunkMsg | FileEndMsg]:
        for file in self.files:
            name = os.path.relpath(file, self.root)
            with file.open("rb") as source:
                while True:
                    yield FileChunkMsg(name, chunk := source.read(_CHUNK))
                    if len(chunk) < _CHUNK:
                        break
        yield FileEndMsg(os.path.relpath(self.path, self.root), list(self.keys), self.addition_id)


class FileReceiver:
    """Stores the groups of files that precede a message.

    A group's folder is named after its content, so that a machine keeps one copy however many workers it has run.
    """

    def __init__(self) -> None:
        self._home = _home()
        self._paths: list[tuple[Sequence[str | int], Path]] = []
        self._partial: Path | None = None
        self._digest = hashlib.sha256()
        self._error: OSError | None = None

    def receive(self, message: FileChunkMsg | FileEndMsg) -> None:
        """Store the next piece. An error waits for `finish`, since it must not end a worker that has jobs."""
        try:
            if self._error is None:
                self._store(message)
        except OSError as error:
            self._error = error

    def finish(self) -> list[tuple[Sequence[str | int], Path]]:
        """Return the keys and the new path of each complete group, and drop one that the sender could not read."""
        if self._partial:
            shutil.rmtree(self._partial, ignore_errors=True)
        if self._error:
            raise self._error
        return self._paths

    def _store(self, message: FileChunkMsg | FileEndMsg) -> None:
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._partial = self._partial or Path(tempfile.mkdtemp(prefix="partial-", dir=self._home))
        self._digest.update(message.name.encode())
        if isinstance(message, FileChunkMsg):
            _append(self._partial / message.name, message.data)
            self._digest.update(message.data)
        else:
            parent = _folder_of(message.addition_id) if message.addition_id else self._home
            parent.mkdir(exist_ok=True)
            folder = _keep(self._partial, parent / self._digest.hexdigest()[:32])
            self._paths.append((message.keys, folder / message.name))
            self._partial, self._digest = None, hashlib.sha256()


def receive_files(messages: Iterator[ToWorker]) -> StartMsg:
    """Store the files that precede `StartMsg`, and return that message with their new paths in its settings."""
    receiver = FileReceiver()
    while isinstance(message := next(messages), FileChunkMsg | FileEndMsg):
        receiver.receive(message)
    assert isinstance(message, StartMsg)
    for (*keys, last), path in receiver.finish():
        holder: Data = functools.reduce(operator.getitem, keys, message.settings)  # type: ignore[arg-type]
        holder[last] = str(path)  # type: ignore[index]
    return message


def delete_received(addition_id: str) -> None:
    """Delete this machine's copies of an addition's files, if it has any."""
    shutil.rmtree(_folder_of(addition_id), ignore_errors=True)


def _home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "impasto", "received")


def _folder_of(addition_id: str) -> Path:
    return _home() / f"added-{addition_id}"


def _append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def _keep(folder: Path, target: Path) -> Path:
    """Rename `folder` to `target`, or drop it if another worker has stored the same content there."""
    try:
        folder.rename(target)
    except OSError:
        shutil.rmtree(folder)
        if not target.is_dir():
            raise
    return target
