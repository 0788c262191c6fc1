"""The names of a batch's files, relative to its output folder."""

import os
import sys
import unicodedata
from pathlib import Path, PureWindowsPath

from impasto.batch.folder import STATE
from impasto.errors import RequestError
from impasto.media.formats import SavedKind, check_format, companion, numbered, stem_for, with_format
from impasto.request import Request
from impasto.request_rows import NAME_COLUMN

_MAX_BYTES = 240  # file systems take 255, and a number and an extension may be added


def own_name(text: str, default: str | None, folder: Path) -> str:
    """Validate the name that a row gives its output. Without an extension, it takes that of the `default` name."""
    path = PureWindowsPath(text)  # which takes either kind of slash
    if path.anchor or ".." in path.parts or text.startswith("~/"):
        raise _refusal(f"{text} leads out of the output folder; give a name within it")
    if not path.parts or text.endswith(("/", "\\")) or path.parts[0] == STATE:
        raise _refusal(f"{text!r} cannot name an output; give a file name such as fox.png")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise _refusal(f"{text!r} holds a line break or another control character; remove it")
    if text != text.encode(encoding := sys.getfilesystemencoding(), "replace").decode(encoding):
        raise _refusal(f"{text} cannot be a file's name in this locale ({encoding}); set LC_ALL=C.UTF-8")
    if max(len(part.encode()) for part in path.parts) > _MAX_BYTES:
        raise _refusal(f"is over the limit of {_MAX_BYTES} bytes; shorten it")
    for parent in (folder / each.as_posix() for each in path.parents[:-1]):
        if not Path(os.path.realpath(parent)).is_relative_to(os.path.realpath(folder)):
            raise _refusal(f"{parent} is a link that leads out of the output folder; give a name within it")
        if os.path.lexists(parent) and not parent.is_dir():
            raise _refusal(f"{parent} is not a folder; give another name")
    return path.as_posix() + ("" if path.suffix else Path(default or "").suffix)


def default_name(default: str | None, request: Request, id: str) -> str:
    """Name an output after its prompt, or the `default` name, with its seed and its row's id."""
    stem, suffix = os.path.splitext(default) if default else (stem_for(request.prompts[0]), "")
    return f"{stem.replace('.', '-')}_{request.seed}_{id}{suffix}"


def expected_files(name: str, index: int, count: int, kind: SavedKind | None) -> list[str]:
    """Return the files that one of a row's outputs will have, as far as they can be told before it is made."""
    path = numbered(Path(name), index, count)
    try:
        check_format(path, kind)
    except RequestError as error:
        raise _refusal(error.reason) from error
    path = with_format(path, kind) if kind else path
    second = companion(path) if kind == "video with sound" else None
    return [file.as_posix() for file in (path, second) if file]


def folded(name: str) -> str:
    """Return a name as the file systems of macOS and Windows compare it, since outputs are often copied there."""
    return unicodedata.normalize("NFC", name).casefold()


def _refusal(message: str) -> RequestError:
    return RequestError(message, NAME_COLUMN)
