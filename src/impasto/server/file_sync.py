"""The operator's small files, such as plans and LoRAs, sent to a worker on a machine that does not have them."""

import functools
import hashlib
import operator
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from impasto.server.protocol import PARCEL, Data, Message

_CHUNK = 4 << 20


class Parcel(NamedTuple):
    at: Sequence[str | int]  # the keys that lead to its path in the settings
    path: Path
    files: Sequence[Path]  # the path itself with any that go beside it, or those that are needed of a folder
    root: Path  # the folder above the path from which names are kept

    def messages(self) -> Iterator[Message]:
        for file in self.files:
            name = os.path.relpath(file, self.root)
            with file.open("rb") as source:
                while True:
                    yield Message(PARCEL, data={"name": name, "bytes": (chunk := source.read(_CHUNK))})
                    if len(chunk) < _CHUNK:
                        break
        yield Message(PARCEL, data={"name": os.path.relpath(self.path, self.root), "at": self.at})


def unpack(messages: Iterator[Message]) -> Message:
    """Store the parcels that come first. Gives the message that follows them, with their new paths in its settings.

    A parcel's folder is named after its content, so that a machine keeps one copy however many workers it has had.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "impasto", "received")
    paths: list[tuple[Sequence[str | int], Path]] = []
    folder, digest = None, hashlib.sha256()
    for message in messages:
        if message.kind != PARCEL:
            break
        data = message.data
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = folder or Path(tempfile.mkdtemp(prefix="partial-", dir=home))
        digest.update(data["name"].encode())
        if "bytes" in data:
            _append(folder / data["name"], data["bytes"])
            digest.update(data["bytes"])
        else:
            paths.append((data["at"], _keep(folder, home / digest.hexdigest()[:32]) / data["name"]))
            folder, digest = None, hashlib.sha256()
    for (*keys, last), path in paths:
        holder: Data = functools.reduce(operator.getitem, keys, message.data["settings"])
        holder[last] = str(path)  # type: ignore[index]
    return message


def _append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def _keep(folder: Path, target: Path) -> Path:
    try:
        folder.rename(target)
    except OSError:
        shutil.rmtree(folder)
        if not target.is_dir():
            raise
    return target
