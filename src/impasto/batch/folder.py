"""The output folder of a batch, which stays consistent if the process is killed at any instant.

An output is written to a staging folder, then entered in the journal, and then moved into place. It counts as made if
it is entered and its files exist. So no file is ever in place without an entry, or half-written. A row's line is added
to the manifest after its last output, and the manifest is written again from the journal at each start.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from impasto.batch.manifest import Entry, read_entries
from impasto.errors import OutputError, RequestError
from impasto.result import Result
from impasto.utils.files import reason

MANIFEST = "manifest.jsonl"
STATE = ".impasto"
_BAD_NAME = (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EXDEV)


class OutputFolder:
    """An output folder that this process has locked. An OutputError means that nothing more can be written to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / MANIFEST
        self._journal = path / STATE / "journal.jsonl"
        self._staging = path / STATE / "staging"

    def read(self) -> dict[str, Entry]:
        """Return what earlier runs entered, by id. An output whose files are all gone is left out."""
        entries: dict[str, Entry] = {}
        # The manifest is enough for a folder that was copied without its hidden files.
        for entry in (*read_entries(self.manifest), *read_entries(self._journal)):
            entries[entry.id] = entries[entry.id].then(entry) if entry.id in entries else entry
        return {
            id: entry.with_outputs({i: files for i, files in entry.outputs.items() if any(map(self.has, files))})
            for id, entry in entries.items()
        }

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def start(self, entries: list[Entry]) -> None:
        """Replace all that earlier runs entered."""
        self._replace(self.manifest, (entry.line() for entry in entries if entry.status != "unfinished"))
        self._replace(self._journal, (entry.line() for entry in entries))

    def save(self, result: Result, name: str, entry: Entry, index: int, own: Iterable[str]) -> Entry:
        """Save output `index` of a row, and return `entry` with its files. A RequestError concerns this row alone.

        `own` are the files that the output had before. Any of them that still exists is kept.
        """
        target = self.path / name
        try:
            staged = {(Path(name).parent / f.name).as_posix(): f for f in result.save(self._staging / target.name)}
            if taken := [file for file in staged.keys() - own if self.has(file)]:
                raise RequestError(f"{self.path / min(taken)} exists, and this row did not make it; move it away")
            target.parent.mkdir(parents=True, exist_ok=True)
            entry = entry.with_outputs({index: list(staged)})
            self._append(self._journal, entry, sync=True)
            for file, source in staged.items():
                if self.has(file):
                    source.unlink()
                else:
                    source.rename(self.path / file)
        except (OutputError, OSError) as error:
            if not isinstance(cause := error if isinstance(error, OSError) else error.__cause__, OSError):
                raise RequestError(
                    str(error).replace(str(self._staging), str(target.parent))
                ) from error  # an encoder's
            kind = RequestError if cause.errno in _BAD_NAME else OutputError
            raise kind(f"cannot write {target} ({reason(cause)})") from error
        return entry

    def end_row(self, entry: Entry) -> None:
        self._append(self.manifest, entry, sync=False)  # the journal can restore it

    def sort_manifest(self) -> None:
        """Put the manifest's lines in the table's order, with only their positions in memory."""
        with _writing(self.manifest), self.manifest.open("rb") as file:
            places = []
            while line := file.readline():
                places.append((json.loads(line)["row"] or float("inf"), file.tell() - len(line), len(line)))
            self._replace(self.manifest, (os.pread(file.fileno(), size, start) for _, start, size in sorted(places)))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out of the folder. The lock ends with the process, however that ends."""
        with _writing(self.path):
            (self.path / STATE).mkdir(parents=True, exist_ok=True)
            lock = (self.path / STATE / "lock").open("ab")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                remedy = "wait for it, or give another --output-path"
                raise OutputError(f"another command is writing a batch to {self.path}; {remedy}") from None
            try:
                self._clear_staging()
                yield
            finally:
                self._clear_staging()

    def _clear_staging(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def _append(self, path: Path, entry: Entry, sync: bool) -> None:
        with _writing(path), path.open("ab") as file:
            file.write(entry.line())
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def _replace(self, path: Path, lines: Iterable[bytes]) -> None:
        """Replace a file atomically. Its draft is in the staging folder, so that a kill leaves none behind."""
        with _writing(path):
            self._staging.mkdir(exist_ok=True)
            with (draft := self._staging / path.name).open("wb") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path} ({reason(error)})") from error
