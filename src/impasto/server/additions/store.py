"""Keeps additions in the state folder. Each has a folder in added/, with its record and any copy of its file."""

import re
import shutil
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from impasto.errors import ImpastoError, OutputError
from impasto.server.errors import cannot_write
from impasto.server.logs import log
from impasto.server.protocol import Addition
from impasto.utils.files import atomic, reason, sync

VERSION = 1
_RECORD = "record.json"
_SUFFIXES = {"lora": ".safetensors", "plan": ".plan.json"}


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Stored(_Versioned, frozen=True):
    """An addition's record. The source of a copy is a file's name, so that the state folder may be moved."""

    model: str
    created_at: float
    addition: Addition
    is_copy: bool


class AdditionStore:
    """Reads and writes the records. Each is written last and deleted first, so a crash leaves no half of one."""

    def __init__(
        self, state_folder: Path, models: Collection[str], check_folder: Callable[[], Awaitable[None]]
    ) -> None:
        """`models` has every name that is served. The additions of other models stay on disk."""
        self.check_folder = check_folder  # raises while the state folder has failed
        self._folder = state_folder / "added"
        found = filter(None, map(_read, self._folder.glob("*/")))
        self.found = sorted(found, key=lambda stored: stored.created_at)  # at the start
        for stored in self.found:
            if stored.model not in models:
                what = f"The added {kind_name(stored.addition)} {stored.addition.name}"
                log.warning("%s is for %s, which is not served. It is kept", what, stored.model)

    def locate(self, stored: Stored) -> Addition:
        """Return the addition as a worker needs it, with the full path of a copy."""
        addition = stored.addition
        return (
            replace(addition, source=str(self._folder / addition.id / addition.source)) if stored.is_copy else addition
        )

    def write_copy(self, addition: Addition, data: bytes) -> Addition:
        """Store an addition's file, and return the addition with the copy's name as its source."""
        name = addition.name + _SUFFIXES[addition.kind]
        self._write(addition.id, name, data)
        return replace(addition, source=name)

    def save(self, stored: Stored) -> None:
        self._write(stored.addition.id, _RECORD, msgspec.json.format(msgspec.json.encode(stored)) + b"\n")

    def delete(self, id: str) -> None:
        with _writing():
            if (record := self._folder / id / _RECORD).exists():
                record.unlink()
                sync(record.parent)
        shutil.rmtree(record.parent, ignore_errors=True)  # or else the next start does

    def _write(self, id: str, name: str, data: bytes) -> None:
        with _writing():
            self._folder.mkdir(mode=0o700, exist_ok=True)
            with atomic(self._folder / id / name) as temporary:
                temporary.write_bytes(data)
            for folder in (self._folder / id, self._folder, self._folder.parent):
                sync(folder)


def kind_name(addition: Addition) -> str:
    return "LoRA" if addition.kind == "lora" else "plan"


def _read(folder: Path) -> Stored | None:
    if not re.fullmatch(r"[0-9a-f]{32}", folder.name):
        return None
    try:
        text = (folder / _RECORD).read_bytes()
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            found = f"{folder / _RECORD} has format version {version}, and this Impasto reads {VERSION}"
            raise ImpastoError(f"{found}; upgrade, or give another --state-dir")
        return msgspec.json.decode(text, type=Stored)
    except FileNotFoundError:  # the server stopped while it was adding or deleting this one
        shutil.rmtree(folder, ignore_errors=True)
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        log.error("The LoRA or plan in %s is not served, as its record cannot be read (%s)", folder, reason(error))
    return None


@contextmanager
def _writing() -> Iterator[None]:
    """Raise errors without their paths."""
    try:
        yield
    except OSError as error:
        raise cannot_write(error) from error
    except OutputError as error:
        raise cannot_write(error.__cause__ if isinstance(error.__cause__, OSError) else OSError("no file")) from error
