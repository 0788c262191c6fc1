"""Parses a request's body, JSON or a form, into plain values. Nothing is written to disk."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from urllib.parse import parse_qsl

import msgspec
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from impasto.errors import RequestError, one_line
from impasto.server.errors import ApiError
from impasto.server.http.uploads import is_file
from impasto.server.protocol import Data
from impasto.utils.parsing import check_size, parse_json

_MAX_DEPTH = 8
_DEEPER = {"tools": 24}  # these hold JSON schemas, and never reach the worker
_MAX_VALUES = 20_000  # in a field
_MAX_BODY_VALUES = 5 * _MAX_VALUES
_MAX_ESCAPES = 1_000_000  # each takes a hundred bytes to decode
_NAME = re.compile(r"([^\[\]]{1,100})((?:\[[^\[\]]{0,100}\]){0,8})")

Pairs = list[tuple[list[str], object]]  # the bracketed keys after a field's name, and the value


class _InMemoryParser(MultiPartParser):
    spool_max_size = 2**62  # the guard limits the body
    complete = False

    def on_end(self) -> None:
        self.complete = True


async def read_values(request: Request, structured: Collection[str] = ()) -> Data:
    """Return the body's fields. In a form, `structured` fields may be JSON text or use brackets: lora[name]."""
    kind = request.headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if kind == "multipart/form-data":
        values = _nest_form(await _multipart(request), structured)
    elif re.match(rb"\s*\{", body := await _body(request)) or kind == "application/json":  # `curl -d` says it is a form
        values = _json(body or b"{}")
    elif kind == "application/x-www-form-urlencoded":
        values = _nest_form(_urlencoded(body), structured)
    else:
        raise ApiError(415, "unsupported_media_type", "the body should be application/json or multipart/form-data")
    for field, value in values.items():
        _check_value(field, value)
    return values


async def _body(request: Request) -> bytearray:
    """Read the body. `request.body()` would keep a copy of it while the job is queued."""
    body = bytearray()  # one block, which goes back to the system when it is freed, as many small ones may not
    async for chunk in request.stream():
        body += chunk
    return body


def _json(body: bytes | bytearray) -> Data:
    try:
        text = body.decode(json.detect_encoding(body))
    except UnicodeError as error:
        raise RequestError("the body holds bytes that are not text; send it as UTF-8") from error
    values = parse_json(text, "the body", most=_MAX_BODY_VALUES)  # which lets NaN through, to be refused by name
    if not isinstance(values, dict):
        raise RequestError("the body should be a JSON object")
    return values


def _urlencoded(body: bytearray) -> Sequence[tuple[str, str | bytes]]:
    if body.count(b"%") > _MAX_ESCAPES:
        raise RequestError(f"the form is over the limit of {_MAX_ESCAPES} escapes; send JSON or multipart/form-data")
    try:
        return parse_qsl(body.decode(), True, errors="strict", max_num_fields=_MAX_VALUES)
    except ValueError as error:
        raise RequestError(f"the body is not a valid form ({one_line(error)}); correct it") from error


async def _multipart(request: Request) -> Sequence[tuple[str, str | bytes]]:
    parser = _InMemoryParser(request.headers, request.stream(), max_files=64, max_part_size=2**62)
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"the body is not a valid form ({one_line(error)}); correct it") from error
    try:
        if not parser.complete:  # the parser would drop the last field silently
            raise RequestError("the body is not a valid form (it has no closing boundary); correct it")
        return [(name, part if isinstance(part, str) else await part.read()) for name, part in form.multi_items()]
    finally:
        await form.close()


def _nest_form(parts: Sequence[tuple[str, str | bytes]], structured: Collection[str]) -> Data:
    fields: dict[str, Pairs] = {}
    count = 0
    for name, part in parts:
        value: object = part
        if not (found := _NAME.fullmatch(name)):
            raise RequestError(f"{name[:100]!r} is not a field's name; write name, name[] or name[key]")
        path = re.findall(r"\[(.*?)\]", found[2])
        if found[1] in structured and isinstance(value, str) and not re.search("name|prompt", found[2]):
            value = _parse_text(found[1], value, whole=not path)
            if (count := count + check_size(value, found[1])) > _MAX_BODY_VALUES:
                raise RequestError(f"the body is over the limit of {_MAX_BODY_VALUES} values; give fewer")
        fields.setdefault(found[1], []).append((path, value))
    return {field: _nest(field, pairs) for field, pairs in fields.items()}


def _parse_text(field: str, text: str, whole: bool) -> object:
    """Parse a form's text as JSON where possible, since structured fields hold numbers, booleans and objects."""
    if text.lstrip().startswith(("{", "[")) and whole:
        return parse_json(text, "it", field, _MAX_VALUES)
    with suppress(RequestError):
        return text if whole else parse_json(text, "it", field, _MAX_VALUES)
    return text


def _nest(field: str, pairs: Pairs) -> object:
    """Build nested lists and objects from the bracketed parts of one form field."""
    if not any(path for path, _ in pairs):  # a name that is repeated makes a list
        return pairs[0][1] if len(pairs) == 1 else [value for _, value in pairs]
    pairs = _spelled_out(field, pairs)
    if not all(path for path, _ in pairs) or len({path[0] == "" for path, _ in pairs}) > 1:
        raise RequestError("is given in two ways; keep one", field)
    groups: dict[str | tuple[str, ...], Pairs] = {}
    if pairs[0][0][0]:
        for path, value in pairs:
            groups.setdefault(path[0], []).append((path[1:], value))
        members = {key: _nest(field, group) for key, group in groups.items()}
        numbers = [str(n) for n in range(len(members))]
        return [members[n] for n in numbers] if members.keys() == {*numbers} else members
    # The SDK sends a list of objects key by key, so only their order says which belong together. Two keys that hold
    # files may be of one object, or of two that have no key in common.
    for path, value in pairs:
        groups.setdefault(tuple(path), []).append((path[1:], value))
    sizes = {len(group) for group in groups.values()}
    has_inner_lists = sizes != {1} and any("" in path[1:] for path in groups)
    if len(sizes) > 1 or has_inner_lists or sum(is_file(group[0][1]) for group in groups.values()) > 1:
        raise RequestError("is a list that a form cannot spell clearly; number its items, or send JSON text", field)
    return [_nest(field, list(row)) for row in zip(*groups.values(), strict=True)]


def _spelled_out(field: str, pairs: Pairs) -> Pairs:
    """Spell out JSON text by one level, so that parts in brackets can add to it, or take the place of a null."""
    parts = [(path, value) for path, value in pairs if path or not isinstance(value, dict | list | None)]
    keys, whole = {path[0] for path, _ in parts if path}, {path[0] for path, _ in parts if len(path) == 1}
    for text in (value for path, value in pairs if not path and isinstance(value, dict | list)):
        for key, item in text.items() if isinstance(text, dict) else enumerate(text):
            if item is not None and str(key) in whole:
                raise RequestError(f"gives {str(key)[:100]} twice, as JSON text and in brackets; keep one", field)
            if item is not None or str(key) not in keys:
                parts.append(([str(key)], item))
    return parts


def _check_value(field: str, value: object) -> None:
    """Refuse what could not be sent to the worker, or would take long to check."""
    name = field[:100].encode(errors="replace").decode()
    check_size(value, name, _DEEPER.get(field, _MAX_DEPTH), _MAX_VALUES, finite=True)
    try:
        msgspec.msgpack.encode({field: value})
    except UnicodeError:
        raise RequestError("holds bytes that are not text; give it as UTF-8", name) from None
    if len(field) > len(name):
        raise RequestError("no such option; drop it", name)
