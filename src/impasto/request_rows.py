"""Reads a file with one request in each row: a table (CSV or TSV) or JSON Lines."""

import csv
import io
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from impasto.errors import RequestError, one_line, suggestion
from impasto.request import FIELDS, LIST_FIELDS, MEDIA_FIELDS, Request, argument_media
from impasto.utils.files import read_text
from impasto.utils.parsing import parse_json
from impasto.utils.schema import allowed_types

_MAX_TITLE_LINES = 50
_DELIMITERS = "\t;,"  # a tie goes to the tab, so that the cells of a table with one column may hold the other two
_FOOTERS = ("total", "```")  # a spreadsheet's sums, and the end of a table that was pasted from Markdown
_PATH_FIELDS = {*MEDIA_FIELDS, "prompt_path", "cache_plan", "cache_dit_config"}
_TYPES = {name: allowed_types(info.annotation) for name, info in Request.model_fields.items()}
# The fields in which 1,024 or 1.024 may be a number over a thousand.
_LARGE_FIELDS = {
    name for name, info in Request.model_fields.items() if any(getattr(rule, "le", 0) > 1000 for rule in info.metadata)
}


@dataclass(frozen=True)
class Row:
    """One request of a file."""

    number: int  # from 1: a table's row as a spreadsheet shows it, or the line of JSON Lines
    values: dict[str, Any]  # the fields of `Request` that the row gives, checked and typed


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the rows that are not empty. A bad row raises a RequestError once it is reached, as does a file of none."""
    text = read_text(path, "requests")
    rows = _json_rows(text, path) if _is_json_lines(path) else _table_rows(text, path)
    is_empty = True
    for row in rows:
        if row.values:
            is_empty = False
            yield row
    if is_empty:
        raise RequestError(f"{path} has no requests; write one in each row", "requests")


def row_error(path: Path, number: int, error: RequestError) -> RequestError:
    """Return `error` with the file and the row that caused it."""
    return RequestError(f"{path}, {'line' if _is_json_lines(path) else 'row'} {number}: {error}", "requests")


def _is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    folder = _folder_of(path)
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            data = parse_json(line.rstrip(), "it") if line.strip() else {}
            if not isinstance(data, dict):
                raise RequestError('it is not a JSON object; write one such as {"prompt": "a fox"}')
            yield _row(number, dict(zip(_fields(data), data.values(), strict=True)), folder)
        except RequestError as error:
            raise row_error(path, number, error) from error


def _table_rows(text: str, path: Path) -> Iterator[Row]:
    folder, delimiter = _folder_of(path), _delimiter(text)
    header: list[str] = []
    for number, cells in _records(text, delimiter, path):
        try:
            if header and any(cells):
                given = _by_column(header, cells)
                yield _row(number, {name: _value(name, cell, delimiter, folder) for name, cell in given}, folder)
            elif _count_fields(cells):  # the rows above the header are a title
                _fields(filter(None, cells))
                header = [_field_name(cell) for cell in cells]
        except RequestError as error:
            raise row_error(path, number, error) from error
    if not header:
        remedy = "name the columns above the requests, as in prompt,seed, or give JSON Lines as a .jsonl file"
        raise RequestError(f"{path} has no header that names a request field; {remedy}", "requests")


def _delimiter(text: str) -> str:
    """Return the delimiter that splits one of the first lines, the header, into the most field names."""
    lines = [line.replace('"', "") for line in itertools.islice(io.StringIO(text), _MAX_TITLE_LINES + 1)]
    return max(_DELIMITERS, key=lambda mark: max((_count_fields(line.split(mark)) for line in lines), default=0))


def _records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's number and cells. The reader is strict, or an open quote would swallow the rows below it."""
    number = 0
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        for number, cells in enumerate(reader, 1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        remedy = 'put quotes around the whole cell, and write "" for a quote inside it'
        cause = RequestError(f"a cell is too long or has a stray quote ({one_line(error)}); {remedy}")
        raise row_error(path, number + 1, cause) from error


def _field_name(column: str) -> str:
    return "_".join(re.findall(r"[^\s_-]+", column.lower()))


def _count_fields(cells: Iterable[str]) -> int:
    return sum(_field_name(cell) in FIELDS for cell in cells)


def _fields(columns: Iterable[str]) -> list[str]:
    """Return the field that each column names. Refuse an unknown or repeated one."""
    names: list[str] = []
    for column in columns:
        if (name := _field_name(column)) not in FIELDS:
            raise RequestError(f"{column[:100]!r} is not a request field; {suggestion(name, FIELDS, 'drop it')}")
        if name in names:
            raise RequestError(f"{name} is given twice; keep one")
        names.append(name)
    return names


def _by_column(header: list[str], cells: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the cells that are not empty, each after its field."""
    if len(cells) > len(header):  # even an empty cell at the end may have been pushed there
        cause = f"it has {len(cells)} cells, and the header has {len(header)}"
        raise RequestError(f"{cause}; put quotes around a cell that holds a comma, a semicolon or a tab")
    if [_field_name(cell) for cell in cells] == header:
        raise RequestError("it repeats the header; drop it")
    if cells[0].lower() in _FOOTERS:
        raise RequestError(f"it starts with {cells[0]!r}, which looks like the table's footer; drop it or reword it")
    for column, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if cell and not name:
            raise RequestError(f"column {column} holds {cell[:100]!r}, and has no header; name it or empty it")
        if cell:
            yield name, cell


def _value(name: str, cell: str, delimiter: str, folder: str) -> object:
    """Turn a cell into what its flag would give: JSON data, a list of words, or text for `Request` to convert."""
    types = _TYPES[name]
    is_number = int in types or float in types
    if dict in types or (name in LIST_FIELDS and re.match(r'\[\s*["\d\].-]', cell) and cell.endswith("]")):
        return parse_json(cell, "the cell", name)
    if name not in LIST_FIELDS:
        return _number(name, cell) if is_number else cell
    if not is_number:
        return [cell] if os.path.exists(_beside(cell, folder)) else _words(name, cell)
    if delimiter == "," and re.fullmatch(r"-?\d+,\d+", cell):
        raise RequestError(f"{cell} could be one number or two; write a decimal point or a space", name)
    return [_number(name, word) for word in cell.split()]


def _number(name: str, text: str) -> str:
    """Replace a decimal comma by a point."""
    if name in _LARGE_FIELDS and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        remedy = f"write {re.sub('[.,]', '', text)}" + (f", or {text}0" if float in _TYPES[name] else "")
        raise RequestError(f"{text} could be thousands or a decimal; {remedy}", name)
    return text.replace(",", ".") if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", text) else text


def _words(name: str, cell: str) -> list[str]:
    """Split a list as a shell does, but keep the backslashes of Windows paths."""
    words = shlex.shlex(cell, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        return list(words)
    except ValueError as error:
        raise RequestError(
            f"{cell[:100]!r} is no file, and as a list it has an open quote; correct it", name
        ) from error


def _row(number: int, given: dict[str, object], folder: str) -> Row:
    values = Request.parse(given).given()
    for name in values.keys() & _PATH_FIELDS:
        values[name] = _beside(values[name], folder)
    if loras := values.get("lora_path"):  # one that is not beside the file may be a hub id
        values["lora_path"] = [file if os.path.exists(file := _beside(lora, folder)) else lora for lora in loras]
    if extras := values.get("diffusers_kwargs"):
        values["diffusers_kwargs"] = extras | {k: _beside(v, folder) for k, v in extras.items() if argument_media(k)}
    return Row(number, values)


def _folder_of(path: Path) -> str:
    return str(Path(os.path.expanduser(path)).absolute().parent)


def _beside(value: Any, folder: str) -> Any:
    """Make a path, or each path of a list, start from `folder` if it is relative. Other values stay as they are."""
    if isinstance(value, list):
        return [_beside(item, folder) for item in value]
    if isinstance(value, Path):
        return folder / value
    return os.path.join(folder, os.path.expanduser(value)) if value and isinstance(value, str) else value
