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

    def messages(self) -> Iterator[FileChunkMsg | FileEndMsg]:
        for file in self.files:
            name = os.path.relpath(file, self.root)
            with file.open("rb") as source:
                while True:
                    yield FileChunkMsg(name, chunk := source.read(_CHUNK))
                    if len(chunk) < _CHUNK:
                        break
        yield FileEndMsg(os.path.relpath(self.path, self.root), list(self.keys))


def receive_files(messages: Iterator[ToWorker]) -> StartMsg:
    """Store the files that precede `StartMsg`, and return that message with their new paths in its settings.

    A group's folder is named after its content, so that a machine keeps one copy however many workers it has run.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "impasto", "received")
    paths: list[tuple[Sequence[str | int], Path]] = []
    folder, digest = None, hashlib.sha256()
    while isinstance(message := next(messages), FileChunkMsg | FileEndMsg):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = folder or Path(tempfile.mkdtemp(prefix="partial-", dir=home))
        digest.update(message.name.encode())
        if isinstance(message, FileChunkMsg):
            _append(folder / message.name, message.data)
            digest.update(message.data)
        else:
            paths.append((message.keys, _keep(folder, home / digest.hexdigest()[:32]) / message.name))
            folder, digest = None, hashlib.sha256()
    assert isinstance(message, StartMsg)
    for (*keys, last), path in paths:
        holder: Data = functools.reduce(operator.getitem, keys, message.settings)  # type: ignore[arg-type]
        holder[last] = str(path)  # type: ignore[index]
    return message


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
