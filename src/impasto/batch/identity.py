"""Tells whether finished work is what a row asks for. These hashes are stored, so they must never change."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from impasto.batch.manifest import Entry
from impasto.engine.processor import RequestProcessor
from impasto.errors import one_line
from impasto.options import RECORDED, ModelOptions
from impasto.request import storable
from impasto.request_rows import PATH_FIELDS

# These hardly change an output, and a rerun may need them to fit in memory or to finish sooner.
_MAY_CHANGE = ("vae_tiling", "enable_torch_compile", "performance_mode")


class RowKeys:
    """Hashes requests. A file counts by its contents, so a project may move, and a changed input is noticed."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}

    def of(self, values: Mapping[str, object], name: str | None) -> str:
        data = storable(values)
        for field in data.keys() & {*PATH_FIELDS, "lora_path", "diffusers_kwargs"}:
            data[field] = self._contents(data[field], is_path=field in PATH_FIELDS)
        return hashlib.sha256(json.dumps([data, name], sort_keys=True).encode()).hexdigest()[:12]

    def _contents(self, value: Any, is_path: bool) -> object:
        if isinstance(value, dict):
            return {key: self._contents(item, is_path) for key, item in value.items()}
        if isinstance(value, list):
            return [self._contents(item, is_path) for item in value]
        if not isinstance(value, str):
            return value
        if value not in self._files:
            with suppress(OSError):  # the row's check reports a file that cannot be read
                if os.path.isfile(path := os.path.expanduser(value)):
                    self._files[value] = _digest(path)
                elif os.path.isdir(path) and (is_path or os.path.isabs(path)):  # a video's frames
                    files = sorted(each.path for each in os.scandir(path) if each.is_file() and each.name[0] != ".")
                    self._files[value] = hashlib.sha256("".join(map(_digest, files)).encode()).hexdigest()
        return self._files.get(value, value)


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def row_ids(rows: Sequence[tuple[str, Mapping[str, Any]]], earlier: Iterable[Entry]) -> list[str]:
    """Return an id for each row's key and notes.

    Identical rows are numbered. Each takes the id of an earlier entry with its notes, or else of any that is left.
    """
    by_notes: dict[tuple[str, str], list[str]] = defaultdict(list)
    by_key: dict[str, list[str]] = defaultdict(list)
    for entry in reversed(list(earlier)):
        key = entry.id.partition("-")[0]
        by_notes[key, json.dumps(entry.notes, sort_keys=True)].append(entry.id)
        by_key[key].append(entry.id)
    matches = (by_notes.get((key, json.dumps(notes, sort_keys=True))) for key, notes in rows)
    ids = [match.pop() if match else "" for match in matches]
    used, repeats = set(ids), dict[str, int]()
    for position, (key, _) in enumerate(rows):
        while not ids[position]:
            if by_key.get(key):
                id = by_key[key].pop()
            else:
                repeats[key] = repeats.get(key, 0) + 1
                id = key if repeats[key] == 1 else f"{key}-{repeats[key]}"
            if id not in used:
                ids[position] = id
                used.add(id)
    return ids


def model_identity(processor: RequestProcessor) -> dict[str, Any]:
    """Return the load options that decide the outputs, and the weights' fingerprint. This may download the model."""
    options = {
        name: value
        for name, value in processor.load_options.items()
        if name in RECORDED and name not in _MAY_CHANGE and value != ModelOptions.model_fields[name].default
    }
    return dict(storable(options), fingerprint=processor.checkpoint.fingerprint)


def difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describe the first option that differs, if any. Two spellings of one path do not differ."""
    for name in (*then, *now):
        before, after = then.get(name), now.get(name)
        if before != after and not (name.endswith("_path") and _real(before) == _real(after)):
            before, after = ("unset" if each is None else one_line(json.dumps(each), 200) for each in (before, after))
            return f"{name} {before}, not {after}"
    return None


def _real(paths: object) -> object:
    if isinstance(paths, list):
        return list(map(_real, paths))
    return os.path.realpath(os.path.expanduser(paths)) if isinstance(paths, str) else paths
