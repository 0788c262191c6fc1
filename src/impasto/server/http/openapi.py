"""OpenAPI entries for routes that parse their own bodies, and the /docs page, which needs no JavaScript."""

import json
from collections.abc import Iterator
from html import escape
from typing import Any

from pydantic import BaseModel

from impasto.server.jobs.manager import KEY_HEADER
from impasto.server.protocol import Data

_KEY = {"name": KEY_HEADER, "in": "header", "schema": {"type": "string"}, "description": "a repeat gets the same job"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
details { border-top: 1px solid #8884; padding: .6rem 0 }
summary { cursor: pointer; padding-left: 23.3rem; text-indent: -23.3rem }
summary code { display: inline-block; min-width: 22rem; font-weight: 600; text-indent: 0 }
@media (max-width: 44rem) { summary { padding-left: 0; text-indent: 0 } }
table { border-collapse: collapse; width: 100%; font-size: .9rem; table-layout: fixed }
td { border-top: 1px solid #8882; padding: .25rem .6rem .25rem 0; vertical-align: top; overflow-wrap: anywhere }
td:first-child { width: 27%; font-family: ui-monospace, monospace }
td:nth-child(2) { width: 30%; opacity: .75 }
"""


def request_docs(body: type[BaseModel], keyed: bool = True) -> Data:
    """Return a route's `openapi_extra` for its body. `keyed` adds the Idempotency-Key header."""
    schema = body.model_json_schema()
    content = {"schema": _inline(schema, schema.pop("$defs", {}))}
    forms = dict.fromkeys(("application/json", "multipart/form-data"), content)
    return {"requestBody": {"required": True, "content": forms}} | ({"parameters": [_KEY]} if keyed else {})


def response_docs(*media_types: str) -> dict[int | str, Data]:
    """Return a route's `responses` for replies of these media types."""
    return {200: {"content": {media_type: {} for media_type in media_types}}}


def page(description: Data) -> str:
    """Render an OpenAPI description as HTML."""
    definitions = description.get("components", {}).get("schemas", {})
    routes = [
        _route(f"{method.upper()} {path}", _inline(operation, definitions))
        for path, operations in description["paths"].items()
        for method, operation in operations.items()
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<title>Impasto API</title><link rel="stylesheet" href="docs.css"><link rel="icon" href="data:,">'
        f'<h1>Impasto API</h1><p>{escape(description["info"]["description"])} As data: <a href="openapi.json">'
        f"openapi.json</a>.</p>{''.join(routes)}</html>"
    )


def _inline(value: Any, definitions: Data) -> Any:
    """Replace each $ref in a schema by its definition."""
    if isinstance(value, list):
        return [_inline(item, definitions) for item in value]
    if not isinstance(value, dict):
        return value
    named = definitions[value["$ref"].rpartition("/")[2]] if "$ref" in value else {}
    return {key: _inline(item, definitions) for key, item in (named | value).items() if key != "$ref"}


def _route(title: str, operation: Data) -> str:
    parameters = {
        p["name"]: p["schema"] | {"description": p.get("description", f"in the {p['in']}")}
        for p in operation.get("parameters", [])
    }
    sections = {"Parameters": {"properties": parameters}}
    for heading, part in (("Body", operation.get("requestBody", {})), ("Reply", operation["responses"]["200"])):
        if content := part.get("content"):
            sections[f"{heading}: {', '.join(content)}"] = content.get("application/json", {}).get("schema", {})
    tables = [
        f"<h4>{escape(heading)}</h4><table>{''.join(_rows(schema))}</table>"
        for heading, schema in sections.items()
        if heading != "Parameters" or parameters
    ]
    summary = f"<summary><code>{escape(title)}</code> {escape(operation.get('description', ''))}</summary>"
    return f"<details>{summary}{''.join(tables)}</details>"


def _rows(schema: Data, prefix: str = "") -> Iterator[str]:
    for option in schema.get("anyOf", []):
        yield from _rows(option, prefix)
    if "items" in schema:
        yield from _rows(schema["items"], prefix)
    for name, field in schema.get("properties", {}).items():
        default = f"; default {json.dumps(field['default'])}" if field.get("default") not in (None, []) else ""
        cells = (prefix + name, _type(field) + default, field.get("description", ""))
        yield "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in cells) + "</tr>"
        yield from _rows(field, f"{prefix}{name}.")


def _type(schema: Data) -> str:
    if "anyOf" in schema:
        return " or ".join(_type(option) for option in schema["anyOf"] if option.get("type") != "null")
    if words := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return ", ".join(map(str, words))
    if "items" in schema:
        return f"list of {_type(schema['items'])}"
    kind = {"binary": "file", "uri": "URL"}.get(schema.get("format", "")) or str(schema.get("type", "any"))
    return " ".join([kind, *(f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema)])
