"""Reads a file with one request in each row: a table (CSV or TSV) or JSON Lines."""

import csv
import functools
import io
import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from impasto.errors import RequestError, one_line, suggestion
from impasto.request import ACCELERATOR_FIELDS, FIELDS, LIST_FIELDS, LORA_FIELDS, MEDIA_FIELDS, Request, map_files
from impasto.utils.files import read_text
from impasto.utils.parsing import parse_json
from impasto.utils.schema import allowed_types, listed

NAME_COLUMN = "output_file_name"
PATH_FIELDS = {*MEDIA_FIELDS, "prompt_path", "cache_plan", "cache_dit_config"}
MAX_ROWS = 1_000_000
_MAX_BYTES = 256 * 2**20
_ARGUMENT = "diffusers_kwargs."  # starts a column that holds one argument of the pipeline
_NOTES = ("id", "note", "notes", "comment", "comments")  # the user's own columns, as are those that start with #
_MAX_TITLE_LINES = 50
_MAX_UNKNOWN_SHOWN = 8
_DELIMITERS = "\t;,"  # a tie goes to the tab, so that the cells of a table with one column may hold the other two
_FOOTERS = ("total", "```")  # a spreadsheet's sums, and the end of a table that was pasted from Markdown
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_FORMULA_ERROR = r"#(N/[AD]|NV|[¡¿]?[A-ZÜ/0]{3,9} ?[!?])|Err:\d{3}"  # such as #N/A, #BEZUG! and #NOM?
# A spreadsheet saves truth values in its own language.
_TRUE = ("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
_FALSE = ("false", "falsch", "faux", "falso", "onwaar")
_NUMBER = r"[-+]?(\d+|\d*\.\d+)([eE][-+]?\d+)?"
_JSON = r'\[\s*(["\d.{[-].*)?\]|\{\s*".*\}'  # and not a file name with brackets
_TYPES = {name: allowed_types(info.annotation) for name, info in Request.model_fields.items()}
# The fields in which 1,024 or 1.024 may be a number over a thousand.
_LARGE_FIELDS = {
    name for name, info in Request.model_fields.items() if any(getattr(rule, "le", 0) > 1000 for rule in info.metadata)
}


@dataclass(frozen=True)
class Row:
    """One request of a file."""

    number: int  # from 1: a table's row as a spreadsheet shows it, or the line of JSON Lines
    values: dict[str, Any]  # the fields of `Request` that the row or the defaults give, checked and typed
    file_name: str | None = None  # of its output
    notes: dict[str, Any] = field(default_factory=dict)  # the user's own columns


# A row's number, and a function that returns its values by column. One that raises does not end the file.
_Unread = tuple[int, Callable[[], dict[str, Any]]]


def read_rows(
    path: Path,
    defaults: Mapping[str, Any] | None = None,
    on_error: Callable[[int, RequestError], None] | None = None,
) -> Iterator[Row]:
    """Yield the rows that are not empty, with `defaults` for the fields that they leave out.

    A bad row raises a RequestError once it is reached, or else goes to `on_error` with its number. A bad header, a
    stray quote and a file with no rows always raise.
    """
    if path.suffix.lower() in _WORKBOOKS:
        raise RequestError(f"{path} is a workbook; save its sheet as CSV UTF-8", "requests")
    text, folder = read_text(path, "requests", _MAX_BYTES), _folder_of(path)
    is_empty = True
    for number, read in _json_rows(text) if _is_json_lines(path) else _table_rows(text, path):
        if number > MAX_ROWS:
            raise RequestError(f"{path} is over the limit of {MAX_ROWS:,} rows; split it", "requests")
        try:
            if not (given := read()):
                continue
            yield _row(number, given, defaults or {}, folder)
        except RequestError as error:
            if on_error is None:
                raise row_error(path, number, error) from error
            on_error(number, error)
        is_empty = False
    if is_empty:
        raise RequestError(f"{path} has no requests; write one in each row", "requests")


def row_word(path: Path) -> str:
    return "line" if _is_json_lines(path) else "row"


def row_error(path: Path, number: int, error: RequestError) -> RequestError:
    """Return `error` with the file and the row that caused it."""
    return RequestError(f"{path}, {row_word(path)} {number}: {error}", "requests")


def _is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def _json_rows(text: str) -> Iterator[_Unread]:
    for number, line in enumerate(io.StringIO(text), 1):
        if line.strip():
            yield number, functools.partial(_json_values, line)


def _json_values(line: str) -> dict[str, Any]:
    if not isinstance(data := parse_json(line.rstrip(), "it"), dict):
        raise RequestError('it is not a JSON object; write one such as {"prompt": "a fox"}')
    return {name: value for name, value in zip(_columns(data), data.values(), strict=True) if value is not None}


def _table_rows(text: str, path: Path) -> Iterator[_Unread]:
    folder, delimiter = _folder_of(path), _delimiter(text)
    header: list[str] = []
    for number, cells in _records(text, delimiter, path):
        if header and any(cells):
            yield number, functools.partial(_table_values, header, cells, delimiter, folder)
        elif _count_fields(cells):  # the rows above the header are a title
            try:
                _columns(filter(None, cells))
            except RequestError as error:
                raise row_error(path, number, error) from error
            header = [_column_name(cell) for cell in cells]
    if not header:
        remedy = "name the columns above the requests, as in prompt,seed, or give JSON Lines as a .jsonl file"
        raise RequestError(f"{path} has no header that names a request field; {remedy}", "requests")


def _table_values(header: list[str], cells: list[str], delimiter: str, folder: str) -> dict[str, Any]:
    return {name: _value(name, cell, delimiter, folder) for name, cell in _by_column(header, cells)}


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


def _column_name(column: str) -> str:
    """Return a column's name in its normal form. A pipeline's argument keeps its case, if the rest is exact."""
    if column.startswith("#") or _is_argument(column):
        return column
    return ".".join("_".join(re.findall(r"[^\s_-]+", part)) for part in column.lower().split("."))


def _is_argument(name: str) -> bool:
    return name.startswith(_ARGUMENT) and name.removeprefix(_ARGUMENT).isidentifier()


def _is_field(name: str) -> bool:
    return name in FIELDS or name == NAME_COLUMN or _is_argument(name)


def _is_note(name: str) -> bool:
    return name in _NOTES or name.startswith("#")


def _count_fields(cells: Iterable[str]) -> int:
    return sum(_is_field(_column_name(cell)) for cell in cells)


def _columns(columns: Iterable[str]) -> list[str]:
    """Return the columns' names. Refuse a repeated one, and the unknown ones all at once."""
    names: list[str] = []
    unknown: list[str] = []
    for column in columns:
        if not (_is_field(name := _column_name(column)) or _is_note(name)):
            unknown.append(column)
        elif name in names:
            raise RequestError(f"{name} is given twice; keep one")
        names.append(name)
    if unknown:
        others = f"A pipeline's argument is written {_ARGUMENT}NAME, and a column of your own starts with #"
        raise RequestError(" ".join([*map(_not_a_field, unknown[:_MAX_UNKNOWN_SHOWN]), others]))
    return names


def _not_a_field(column: str) -> str:
    hint = suggestion(_column_name(column), [*FIELDS, NAME_COLUMN], "drop it.")
    return f"{column[:100]!r} is not a request field; {hint}"


def _by_column(header: list[str], cells: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the cells that are not empty, each after its field."""
    if len(cells) > len(header):  # even an empty cell at the end may have been pushed there
        cause = f"it has {len(cells)} cells, and the header has {len(header)}"
        raise RequestError(f"{cause}; put quotes around a cell that holds a comma, a semicolon or a tab")
    if all(_column_name(cell) == name for name, cell in itertools.zip_longest(header, cells, fillvalue="")):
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
    if _is_field(name) and re.fullmatch(_FORMULA_ERROR, cell):
        raise RequestError(f"{cell} is a spreadsheet's error; correct the cell's formula", name)
    if name.startswith(_ARGUMENT):
        return _argument(name, cell, delimiter)
    if name not in FIELDS:
        return cell
    types = _TYPES[name]
    if bool in types and cell.lower() in (*_TRUE, *_FALSE):
        return cell.lower() in _TRUE
    is_number = int in types or float in types
    is_list = name in LIST_FIELDS or (is_number and list in types)
    if dict in types or ((is_list or name in MEDIA_FIELDS) and re.fullmatch(_JSON, cell, re.DOTALL)):
        return parse_json(cell, "the cell", name)
    if not is_list:
        return _number(name, cell) if is_number else cell
    if not is_number:
        return _names(name, cell, folder)
    if delimiter == "," and re.fullmatch(r"-?\d+,\d+", cell):
        raise RequestError(f"{cell} could be one number or two; write a decimal point or a space", name)
    numbers = [_number(name, word) for word in re.split(r",?\s+|\s*;\s*", cell)]
    return numbers if name in LIST_FIELDS or len(numbers) > 1 else numbers[0]


def _argument(name: str, cell: str, delimiter: str) -> object:
    """Return a pipeline's argument, whose type is unknown: a number, a truth value or other JSON, or else text."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) and ("," in cell or delimiter == ";"):
        remedy = f"write {re.sub('[.,]', '', cell)}, or {cell}0"
        raise RequestError(f"{cell} could be thousands or a decimal; {remedy}", name)
    if re.fullmatch(_NUMBER, text := cell.replace(",", ".")):
        return int(text) if re.fullmatch(r"[-+]?\d{1,30}", text) else float(text)
    if cell.lower() in ("true", "false", "null"):
        return parse_json(cell.lower(), "the cell", name)
    if cell.isupper() and cell.lower() in (*_TRUE, *_FALSE):  # in other cases, "faux" may be text
        return cell.lower() in _TRUE
    return parse_json(cell, "the cell", name) if cell[0] in '[{"' else cell


def _number(name: str, text: str) -> str:
    """Replace a decimal comma by a point. Refuse a number that a spreadsheet's format has made uncertain."""
    if float not in _TYPES[name] and re.fullmatch(r"\d([.,]\d+)?E\+\d+", text):
        raise RequestError(f"{text} was rounded by a spreadsheet; format the column as text, and enter it again", name)
    if re.fullmatch(r"[1-9]\d{0,2}(([.,]\d{3}){2,}|([\s']\d{3})+)", text):
        return re.sub(r"\D", "", text)  # these marks can only separate thousands
    if name in _LARGE_FIELDS and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        remedy = f"write {re.sub('[.,]', '', text)}" + (f", or {text}0" if float in _TYPES[name] else "")
        raise RequestError(f"{text} could be thousands or a decimal; {remedy}", name)
    return text.replace(",", ".") if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", text) else text


def _names(name: str, cell: str, folder: str) -> list[str]:
    """Return the items of a list. Files that exist may have spaces, and be separated by commas, semicolons or lines."""
    for paths in ([cell], re.split(r"\s*[,;\n]\s*", cell)):
        if all(_exists(_beside(path, folder)) for path in paths):
            return paths
    words = _words(name, cell)
    is_one_missing_file = name in MEDIA_FIELDS and not all(
        os.path.splitext(word)[1] or _exists(_beside(word, folder)) for word in words
    )
    return [cell] if is_one_missing_file else words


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


def _row(number: int, given: dict[str, Any], defaults: Mapping[str, Any], folder: str) -> Row:
    if not isinstance(file_name := given.get(NAME_COLUMN), str | None):
        raise RequestError("should be text; put it in quotes", NAME_COLUMN)
    values = {name: value for name, value in given.items() if name in FIELDS}
    for name in values.keys() & PATH_FIELDS:
        value = values[name]  # a media field may hold conditions
        values[name] = _files_beside("conditions", value, folder) if name in MEDIA_FIELDS else _beside(value, folder)
    if loras := values.get("lora_path"):  # one that is not beside the file may be a hub id
        values["lora_path"] = [file if _exists(file := _beside(lora, folder)) else lora for lora in listed(loras)]
    if extras := _extras(given):
        values["diffusers_kwargs"] = {name: _files_beside(name, value, folder) for name, value in extras.items()}
    notes = {name: value for name, value in given.items() if _is_note(name)}
    return Row(number, Request.parse(_over(defaults, values)).given(), file_name, notes)


def _extras(given: Mapping[str, Any]) -> dict[str, Any]:
    """Join the diffusers_kwargs column and the columns of single arguments."""
    if not isinstance(extras := given.get("diffusers_kwargs", {}), dict):
        raise RequestError('should be a JSON object, such as {"eta": 0.5}', "diffusers_kwargs")
    singles = {name.removeprefix(_ARGUMENT): value for name, value in given.items() if name.startswith(_ARGUMENT)}
    if twice := extras.keys() & singles.keys():
        raise RequestError(f"{min(twice)} also has a column of its own; keep one", "diffusers_kwargs")
    return extras | singles


def _over(defaults: Mapping[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return a row's values over the defaults, less the defaults that belong with one that the row replaces."""
    dropped: set[str] = set()
    if values.keys() & {"prompt", "prompt_path"}:
        dropped |= {"prompt", "prompt_path"}
    if "lora_path" in defaults and values.keys() & {"lora_path", "lora_nickname"}:
        dropped |= {*LORA_FIELDS}
    if "scheduler" in defaults and values.get("scheduler", defaults["scheduler"]) != defaults["scheduler"]:
        dropped.add("scheduler_config")
    if own := Request.parse({name: values.get(name) for name in values.keys() & ACCELERATOR_FIELDS}).given():
        picks_a_plan = own.keys() == {"speedup"} and own["speedup"] != 1
        settings = ("cache_config", "cache_dit_config") if own == {"cache_backend": "cache_dit"} else ()
        dropped |= {*ACCELERATOR_FIELDS} - {*(["cache_plan"] if picks_a_plan else settings)}
    extras = defaults.get("diffusers_kwargs", {}) | values.get("diffusers_kwargs", {})
    kept = {name: value for name, value in defaults.items() if name not in dropped}
    return kept | values | {"diffusers_kwargs": extras or None}


def _files_beside(name: str, value: Any, folder: str) -> Any:
    """Make the files in one of a pipeline's arguments start from `folder`."""
    return _named_files_beside(map_files(name, value, functools.partial(_beside, folder=folder)), folder)


def _named_files_beside(value: Any, folder: str) -> Any:
    """Take any text that names a file for a path, since not every argument's name tells that it holds media.

    A file that is found only from the working folder counts too, so that a table means the same from anywhere.
    """
    if isinstance(value, dict):
        return {key: _named_files_beside(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_named_files_beside(item, folder) for item in value]
    is_file = (
        isinstance(value, str) and os.path.splitext(value)[1] and any(map(_exists, (_beside(value, folder), value)))
    )
    return _beside(value, folder) if is_file else value


def _exists(path: object) -> bool:
    return isinstance(path, str) and os.path.exists(path)


def _folder_of(path: Path) -> str:
    return str(Path(os.path.expanduser(path)).absolute().parent)


def _beside(value: Any, folder: str) -> Any:
    """Make a path, or each path of a list, start from `folder` if it is relative. Other values stay as they are."""
    if isinstance(value, list):
        return [_beside(item, folder) for item in value]
    return os.path.join(folder, os.path.expanduser(value)) if value and isinstance(value, str) else value
