"""The output files of stored jobs. Each job has a folder, with a copy of its record from which it can be recovered."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from impasto.server.jobs.record import ID, Record, without_bytes
from impasto.utils.files import sync

_RECORD = "record.msgpack"
# A job's folder has this suffix while it is written or deleted. No other folder is ever removed unasked.
_TEMPORARY = ".tmp"
_LITTER = re.compile(ID.pattern + re.escape(_TEMPORARY))


class OutputFolder:
    """The folder that holds the outputs. A job's own folder appears in it whole, or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(mode=0o700, exist_ok=True)
        self._litter = {entry for entry in path.iterdir() if _LITTER.fullmatch(entry.name)}

    def fault(self) -> str | None:
        """Say what is wrong, if anything. The folder may be missing, as deleting it is a way to free the disk."""
        is_unwritable = os.path.lexists(self.path) and not os.access(self.path, os.W_OK)
        return f"{self.path.name} in the state folder is read-only" if is_unwritable else None

    def names(self) -> list[str]:
        """List everything but the temporary folders. Jobs come in order of age, whatever their task."""
        names = (name for name in os.listdir(self.path) if not _LITTER.fullmatch(name))
        return sorted(names, key=lambda name: name.rpartition("_")[2])

    def file(self, id: str, index: int, format: str) -> Path:
        return self.path / id / f"{index}.{format}"

    def size(self, name: str) -> int:
        """Return the bytes of the outputs in a job's folder, or of what can be read of any other entry."""
        entry, total = self.path / name, 0
        with suppress(OSError):
            for file in entry.rglob("*") if entry.is_dir() else [entry]:
                total += file.stat().st_size if file.is_file() and file.name != _RECORD else 0
        return total

    def record(self, id: str) -> Record | None:
        """Return the record in a job's folder, if it has one and all the outputs that this names."""
        if (record := self.unchecked_record(id)) and record.outcome:
            files = [self.file(id, index, output.format) for index, output in enumerate(record.outcome.outputs)]
            return record if all(os.path.isfile(file) for file in files) else None
        return None

    def unchecked_record(self, id: str) -> Record | None:
        """Return the record in a job's folder, even if some of its outputs are gone."""
        with suppress(OSError, msgspec.DecodeError):
            record = msgspec.msgpack.decode((self.path / id / _RECORD).read_bytes(), type=Record)
            return record if record.id == id else None
        return None

    def write(self, record: Record) -> int:
        """Store a completed job's files, unless an earlier try has. Return the size of its outputs."""
        assert record.outcome
        files = {
            self.file(record.id, index, format).name: data
            for index, output in enumerate(record.outcome.outputs)
            for format, data in ((output.format, output.data), ("thumbnail", output.thumbnail))
            if data
        }
        if self.record(record.id) != (stored := without_bytes(record)):
            self._replace(record.id, files | {_RECORD: msgspec.msgpack.encode(stored)})
        sync(self.path)
        return sum(map(len, files.values()))

    def remove(self, *ids: str) -> None:
        """Delete jobs' folders. Each is renamed first, so that what a crash leaves of it is known to be unwanted."""
        if not (folders := [self.path / id for id in ids if (self.path / id).exists()]):
            return
        for folder in folders:
            try:
                self._litter.add(folder.rename(f"{folder}{_TEMPORARY}"))
            except OSError:  # on a full disk, even a new name may need room
                shutil.rmtree(folder)
        with suppress(OSError):
            sync(self.path)  # or a power cut could leave a folder without its row, which the next start would recover
        self.sweep()

    def sweep(self) -> None:
        """Delete the temporary folders. Any that cannot be deleted now is left for the next call."""
        for folder in self._litter:
            shutil.rmtree(folder, ignore_errors=True)
        self._litter = set(filter(os.path.lexists, self._litter))

    def _replace(self, id: str, files: dict[str, bytes]) -> None:
        self.remove(id)  # what an earlier run of this job left
        self._litter.add(folder := self.path / f"{id}{_TEMPORARY}")
        try:
            self.path.mkdir(mode=0o700, exist_ok=True)
            folder.mkdir(exist_ok=True)
            for name, data in files.items():
                (folder / name).write_bytes(data)
                sync(folder / name)
            sync(folder)
            folder.rename(self.path / id)
        finally:
            self.sweep()
