"""The manifest's format: JSON Lines with an `Entry` for each row. The journal has the same format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from impasto.errors import OutputError, one_line

VERSION = 1
_START = b'{"version": '  # of every line


class Entry(msgspec.Struct, kw_only=True):
    """What is known of one row. Its file names are relative to the output folder."""

    version: int
    row: int | None  # None once the table no longer has it
    status: Literal["done", "failed", "stale", "unfinished"]  # only the journal has unfinished entries
    id: str  # a hash of the row's request, with a number after it for a repeated row
    notes: dict[str, Any]
    files: list[str]
    seeds: list[int]  # one for each output
    outputs: dict[int, list[str]]  # the files of each output that is saved
    request: dict[str, Any]  # with its defaults filled in
    warnings: list[str]
    error: str | None
    model: dict[str, Any]  # the load options that affect the output, and the weights' fingerprint
    flags: dict[str, Any]  # the command's defaults for rows

    def with_outputs(self, outputs: dict[int, list[str]]) -> "Entry":
        outputs = dict(sorted(outputs.items()))
        return self.but(outputs=outputs, files=[file for files in outputs.values() for file in files])

    def then(self, later: "Entry") -> "Entry":
        """Return a later entry of the same row, with the outputs and warnings of both."""
        warnings = list(dict.fromkeys([*self.warnings, *later.warnings]))
        return later.but(warnings=warnings).with_outputs(self.outputs | later.outputs)

    def but(self, **changes: object) -> "Entry":
        return msgspec.structs.replace(self, **changes)

    def line(self) -> bytes:
        return json.dumps(msgspec.structs.asdict(self)).encode() + b"\n"


def read_entries(path: Path) -> Iterator[Entry]:
    """Yield a file's entries, if it exists. A last line that a kill cut short is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not (line := line.strip(b"\0 \r\n")):  # a power cut may leave zeros
                continue
            try:
                entry = _decode(line, path)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                if _START.startswith(line[: len(_START)]) and not file.read().strip():
                    return
                cause = f"line {number} of {path} is not a line of a manifest ({one_line(error, 100)})"
                raise OutputError(f"{cause}; move the file away, or give another --output-path") from error
            yield entry


def _decode(line: bytes, path: Path) -> Entry:
    data = json.loads(line)
    if isinstance(data, dict) and isinstance(version := data.get("version"), int) and version > VERSION:
        raise OutputError(f"{path} has format version {version}, and this Impasto reads up to {VERSION}; upgrade")
    return msgspec.convert(data, Entry, str_keys=True)
