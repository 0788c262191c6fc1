"""Reads users' files with a size limit and in any common encoding, and writes files atomically."""

import codecs
import io
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from impasto.errors import OutputError, RequestError, one_line
from impasto.utils.parsing import parse_json, parse_yaml

MAX_TEXT_BYTES = 16 * 2**20


def read_bytes(path: str | os.PathLike[str], field: str, limit: int) -> bytes:
    """Read a file of at most `limit` bytes. It may be a pipe or a device, which reports no size and may never end."""
    data = io.BytesIO()
    try:
        with open(os.path.expanduser(path), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            while max(size, data.tell()) <= limit and (chunk := file.read(2**20)):
                data.write(chunk)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {path} ({reason(error)}); check the path", field) from error
    if max(size, data.tell()) > limit:
        raise RequestError(f"{path} is over the limit of {limit >> 20} MB; give a smaller file", field)
    return data.getvalue()


def read_text(path: Path, field: str, limit: int = MAX_TEXT_BYTES) -> str:
    data = read_bytes(path, field, limit)
    with suppress(UnicodeDecodeError):
        # json tells UTF-8, -16 and -32 apart, with or without a byte order mark.
        text = codecs.decode(data, json.detect_encoding(data))
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise RequestError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8", field)


def read_json(path: Path, field: str) -> Any:
    return parse_json(read_text(path, field), str(path), field)


def read_data(path: Path, field: str) -> Any:
    """Read JSON or YAML, chosen by the extension, since YAML is not quite a superset of JSON."""
    if path.suffix.lower() == ".json":
        return read_json(path, field)
    return parse_yaml(read_text(path, field), str(path), field) or {}


def check_writable(path: Path) -> None:
    """Make the folder for `path` and check that it is writable, before any work is spent on the output."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise OutputError(f"cannot write {path}, which is a folder; give a file name")
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write {path}, which is not a regular file; choose another place")
        tempfile.TemporaryFile(dir=path.parent).close()
    except (OSError, ValueError) as error:
        raise OutputError(f"cannot write {path} ({reason(error)}); choose another place") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only once it is complete."""
    check_writable(path)
    temporary = path.with_name(f".impasto-{uuid.uuid4().hex}.part")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write {path} ({reason(error)}); free some space or choose another place") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def reason(error: Exception) -> str:
    """Return an error's cause for a message, without the errno and path that an OSError adds."""
    return getattr(error, "strerror", None) or one_line(error)


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
