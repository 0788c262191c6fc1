"""Checks a whole table against the model and the output folder, and finds the rows that are left to run.

No weights are loaded, and nothing that is decoded here is kept.
"""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from impasto.batch.errors import RowErrors
from impasto.batch.folder import OutputFolder
from impasto.batch.identity import RowKeys, difference, model_identity, row_ids
from impasto.batch.manifest import Entry
from impasto.batch.names import expected_files, folded, own_name
from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.media.formats import SavedKind
from impasto.models.lora.registry import Lora, lora_choices
from impasto.request import LORA_FIELDS, MAX_OUTPUTS, MAX_SEED, SIZE_FIELDS, Request, read_prompts, storable
from impasto.request_rows import NAME_COLUMN, Row, read_rows, row_word


@dataclass(frozen=True)
class Shape:
    """What a row's check tells of its work."""

    kind: SavedKind | None
    outputs: int
    size: tuple[tuple[str, float], ...]  # the size fields that have a value
    loras: frozenset[Lora]
    pipeline: str

    @property
    def group(self) -> Hashable:
        """Rows of one group can share batches and compiled graphs."""
        return self.pipeline, self.size, self.loras


@dataclass(frozen=True, slots=True)
class PendingRow:
    """A row that has outputs to make."""

    row: Row
    id: str
    shape: Shape
    outputs: tuple[int, ...]  # those to make
    earlier: Entry | None


@dataclass(frozen=True)
class Batch:
    """A table that has been checked."""

    rows: int
    groups: list[list[PendingRow]]  # in the order of their first rows
    entries: list[Entry]  # what stays of earlier runs, in the table's order
    newly_stale: int  # the rows with outputs that the table has lost since the last run

    @property
    def pending(self) -> list[PendingRow]:
        return [each for group in self.groups for each in group]


class BatchCheck:
    """The check of one table. `flags` are the defaults for its rows, and `default_name` that for their files."""

    def __init__(
        self,
        processor: RequestProcessor,
        folder: OutputFolder,
        table: Path,
        flags: Mapping[str, Any],
        default_name: str | None,
    ) -> None:
        self._processor, self._folder, self._table = processor, folder, table
        self._flags, self._default_name = flags, default_name
        self.stored_flags = storable({**flags, NAME_COLUMN: default_name} if default_name else flags)
        self._errors = RowErrors(table)
        self._loras: dict[str, dict[str, Any]] = {}
        self._shapes: dict[str, Shape | str] = {}  # or the reason for a refusal

    def run(self, on_progress: Callable[[float], None]) -> Batch:
        """Return the checked table, or raise a RequestError with all that is wrong with it."""
        if "lora_path" in self._flags:
            self._with_loras(self._flags)  # they load with the model, and rows may use their nicknames
        if not self._processor.checkpoint.options.compiling_option:
            self._processor.loras.close()  # the rows' own LoRAs load in turn, unless they must be compiled in
        keyed, earlier = list(self._read()), self._folder.read()
        ids = row_ids([(key, row.notes) for row, key in keyed], earlier.values())
        rows = {id: row for id, (row, _) in zip(ids, keyed, strict=True)}
        lost = [entry for id, entry in earlier.items() if id not in rows]
        self._refuse_other_settings(earlier, lost)

        entries = {id: self._renewed(earlier[id], row) for id, row in rows.items() if id in earlier}
        stale = [each for each in map(self._as_stale, lost) if each.outputs]
        owners = {folded(file): entry.row for entry in (*stale, *entries.values()) for file in entry.files}
        groups: dict[Hashable, list[PendingRow]] = {}
        for position, (id, row) in enumerate(rows.items()):
            on_progress(position / len(rows))
            if (entry := entries.get(id)) and entry.status == "done":
                continue
            try:
                shape = self._shape(row.values)
                made = self._whole_outputs(entry) if entry else {}
                outputs = tuple(index for index in range(shape.outputs) if index not in made)
                self._claim_files(row, shape, outputs, owners)
            except RequestError as error:
                self._errors.add(row.number, error)
            else:
                groups.setdefault(shape.group, []).append(PendingRow(row, id, shape, outputs, entry))
        self._errors.raise_if_any()
        newly_stale = sum(earlier[entry.id].status != "stale" for entry in stale)
        return Batch(len(rows), list(groups.values()), [*entries.values(), *stale], newly_stale)

    def _read(self) -> Iterator[tuple[Row, str]]:
        """Yield each good row, with its prompts, LoRAs and file name spelled out, and its key."""
        keys = RowKeys()
        for row in read_rows(self._table, self._flags, self._errors.add):
            try:
                values = self._with_loras(row.values)
                if path := values.pop("prompt_path", None):
                    values["prompt"] = read_prompts(path)
                name = None if row.file_name is None else own_name(row.file_name, self._default_name, self._folder.path)
            except RequestError as error:
                self._errors.add(row.number, error)
            else:
                yield replace(row, values=values, file_name=name), keys.of(values, name or self._default_name)

    def _with_loras(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Replace nicknames and folders by the files that they stand for at this row."""
        if not (given := {name: values[name] for name in LORA_FIELDS if name in values}):
            return dict(values)
        if (key := json.dumps(given)) not in self._loras or "lora_nickname" in given:
            self._loras[key] = self._processor.loras.admit(Request.parse(given)).given()
        return {name: value for name, value in values.items() if name not in given} | self._loras[key]

    def _refuse_other_settings(self, earlier: Mapping[str, Entry], lost: list[Entry]) -> None:
        """Refuse another model, and other flags if they would make finished rows again."""
        made = next((entry for entry in earlier.values() if entry.outputs), None)
        changes = [difference(made.model, model_identity(self._processor))] if made else []
        if not self._errors:  # or a bad row would count as lost
            changes += [difference(e.flags, self.stored_flags) for e in lost if e.outputs and e.status != "stale"]
        if change := next(filter(None, changes), None):
            cause = f"{self._folder.path} holds a batch that was made with {change}"
            raise RequestError(f"{cause}; give the same to resume it, or give another folder", "output_path")

    def _renewed(self, entry: Entry, row: Row) -> Entry:
        status = "done" if 0 < len(entry.seeds) == len(self._whole_outputs(entry)) else "unfinished"
        return entry.but(row=row.number, notes=row.notes, flags=self.stored_flags, status=status, error=None)

    def _as_stale(self, entry: Entry) -> Entry:
        return entry.but(row=None, status="stale").with_outputs(self._whole_outputs(entry))

    def _whole_outputs(self, entry: Entry) -> dict[int, list[str]]:
        return {index: files for index, files in entry.outputs.items() if all(map(self._folder.has, files))}

    def _shape(self, values: Mapping[str, Any]) -> Shape:
        """Check a row against the model. Rows that differ only in their words and seeds share one check."""
        prompts = values.get("prompt")
        alike = {
            "prompt": len(prompts) if isinstance(prompts, list) else prompts and "",
            "negative_prompt": values.get("negative_prompt") and "text",
            "seed": max(values.get("seed", 0), MAX_SEED - MAX_OUTPUTS),
        }
        if (key := json.dumps(storable({**values, **alike}))) not in self._shapes:
            try:
                self._shapes[key] = self._admit(values)
            except RequestError as error:
                self._shapes[key] = str(error)  # the error itself would keep what its frames have decoded
        if isinstance(shape := self._shapes[key], str):
            raise RequestError(shape)
        return shape

    def _admit(self, values: Mapping[str, Any]) -> Shape:
        call = self._processor.admit(values)
        request = call.request
        size = tuple((name, value) for name in SIZE_FIELDS if (value := getattr(request, name)) is not None)
        loras = frozenset(choice.lora() for choice in lora_choices(request))
        outputs = len(request.prompts) * (request.num_outputs_per_prompt or 1)
        return Shape(call.saved_kind, outputs, size, loras, call.signature.name)

    def _claim_files(self, row: Row, shape: Shape, outputs: tuple[int, ...], owners: dict[str, int | None]) -> None:
        """Refuse a file that exists or that another row has. `owners` gives each file's row, or None if it is stale."""
        if row.file_name is None:  # its names hold its id
            expected_files(self._default_name or "output", 0, 1, shape.kind)
            return
        for file in (file for i in outputs for file in expected_files(row.file_name, i, shape.outputs, shape.kind)):
            path, is_new = self._folder.path / file, folded(file) not in owners
            if (owner := owners.setdefault(folded(file), row.number)) is None:
                cause = f"{path} was made from another request; delete it to make this one, or change the name"
            elif owner != row.number:
                cause = f"{file} is also a file of {row_word(self._table)} {owner}; change one name"
            elif is_new and self._folder.has(file):
                cause = f"{path} exists, and this batch did not make it; move it away, or change the name"
            else:
                continue
            raise RequestError(cause, NAME_COLUMN)
