"""Runs a batch's rows side by side on an engine, and saves each output while later ones are computed."""

import queue
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from impasto.batch.check import PendingRow
from impasto.batch.folder import OutputFolder
from impasto.batch.manifest import VERSION, Entry
from impasto.batch.names import default_name
from impasto.engine.engine import Engine
from impasto.engine.job import Job
from impasto.engine.job_state import JobState, Work
from impasto.errors import GenerationError, ImpastoError, RequestError, one_line
from impasto.media.formats import numbered
from impasto.models.lora.adapters import MAX_LOADED
from impasto.models.lora.registry import Lora
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import storable
from impasto.result import Result

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.01, 0.2
_MIN_IN_FLIGHT = 4


class Observer(Protocol):
    """Is told how a batch goes."""

    def on_output(self, result: Result, files: list[Path]) -> None: ...

    def on_row(self, entry: Entry) -> None: ...

    def on_progress(self, outputs: float) -> None:
        """`outputs` counts those that have ended, and the finished parts of those that are running."""


@dataclass
class _Started:
    """A row that has been started."""

    entry: Entry
    left: int  # of its outputs that have not ended


@dataclass(frozen=True)
class _Output:
    row: _Started
    index: int
    name: str


class BatchRunner:
    """Runs rows. A row that fails is recorded, and only a failure that would hit every row is raised."""

    def __init__(
        self,
        engine: Engine,
        folder: OutputFolder,
        observer: Observer,
        default_name: str | None,
        model: dict[str, Any],
        flags: dict[str, Any],
    ) -> None:
        """`model` and `flags` go into each entry."""
        self._engine, self._folder, self._observer = engine, folder, observer
        self._default_name, self._model, self._flags = default_name, model, flags
        self._in_flight: dict[Job[Result], _Output] = {}
        self._ended: queue.SimpleQueue[Job[Result]] = queue.SimpleQueue()
        self._ended_outputs = self._most_running = 0
        self._poll_seconds = _MIN_POLL_SECONDS
        self._loras: frozenset[Lora] = frozenset()  # those used since nothing was in flight

    def run(self, rows: list[PendingRow]) -> None:
        for pending in rows:
            self._wait_for_loras(pending.shape.loras)
            for output, call in self._outputs(pending):
                job = self._engine.submit_call(call)
                self._in_flight[job] = output
                job.add_done_callback(self._ended.put)
        self._save_all()

    def _outputs(self, pending: PendingRow) -> Iterator[tuple[_Output, ResolvedRequest]]:
        """Yield each output of a row once there is room for it. Its inputs are decoded no sooner."""
        row, earlier = pending.row, pending.earlier
        values = row.values | ({"seed": earlier.seeds[0]} if earlier and earlier.seeds else {})
        self._wait_for_room()
        try:
            call = self._engine.processor.admit(values)
        except RequestError as error:  # one of its files has changed since the check
            self._ended_outputs += len(pending.outputs)
            self._end_row(self._entry(pending, values, earlier.seeds if earlier else []).but(error=str(error)))
            return
        requests = call.request.outputs()
        # A plan is named as it was given, since its contents are long.
        shown = call.request.given() | {name: values[name] for name in ("cache_plan", "speedup") if name in values}
        entry = self._entry(pending, shown, [request.seed or 0 for request in requests])
        started = _Started(entry, len(pending.outputs))
        for index in pending.outputs:
            self._wait_for_room()
            if row.file_name is None:
                name = default_name(self._default_name, requests[index], pending.id)
            else:
                name = numbered(Path(row.file_name), index, len(requests)).as_posix()
            yield _Output(started, index, name), replace(call, request=requests[index])

    def _entry(self, pending: PendingRow, request: Mapping[str, object], seeds: list[int]) -> Entry:
        earlier = pending.earlier if pending.earlier and pending.earlier.outputs else None
        return Entry(
            version=VERSION,
            row=pending.row.number,
            status="unfinished",
            id=pending.id,
            notes=pending.row.notes,
            files=earlier.files if earlier else [],
            seeds=seeds,
            outputs=earlier.outputs if earlier else {},
            request=storable(request),
            warnings=earlier.warnings if earlier else [],
            error=None,
            model=self._model,
            flags=self._flags,
        )

    def _wait_for_room(self) -> None:
        """Keep twice as many outputs in flight as the engine runs at once."""
        most = 2 * self._engine.processor.checkpoint.options.batching_max_size
        while True:
            if (running := sum(job.state != "queued" for job in self._in_flight)) > self._most_running:
                self._most_running, self._poll_seconds = running, _MIN_POLL_SECONDS  # it may soon take more still
            if len(self._in_flight) < max(_MIN_IN_FLIGHT, min(most, 2 * self._most_running)):
                return
            self._save_next()

    def _wait_for_loras(self, loras: frozenset[Lora]) -> None:
        """Finish what is in flight before more LoRAs are used than the engine holds, or it may unload a needed one."""
        self._loras |= loras
        if len(self._loras) > MAX_LOADED:
            self._save_all()
            self._loras = loras

    def _save_all(self) -> None:
        while self._in_flight:
            self._save_next()

    def _save_next(self) -> None:
        """Wait a short while for a job to end, and save its output."""
        timeout, self._poll_seconds = self._poll_seconds, min(_MAX_POLL_SECONDS, self._poll_seconds * 1.2)
        with suppress(queue.Empty):
            job = self._ended.get(timeout=timeout)
            self._end_output(job, self._in_flight.pop(job))
        self._observer.on_progress(self._ended_outputs + sum(job.progress.fraction for job in self._in_flight))

    def _end_output(self, job: Job[Result], output: _Output) -> None:
        row = output.row
        try:
            result = job.result()
        except Exception as error:
            self._engine.submit_work(_check_device).result()  # this also raises once a rank is lost
            cause = str(error) if isinstance(error, ImpastoError) else f"{type(error).__name__}: {one_line(error)}"
            row.entry = row.entry.but(error=row.entry.error or cause)
        else:
            self._save(result, output)
        self._ended_outputs += 1
        row.left -= 1
        if not row.left:
            self._end_row(row.entry)

    def _save(self, result: Result, output: _Output) -> None:
        row, own = output.row, output.row.entry.outputs.get(output.index, [])
        try:
            saved = self._folder.save(result, output.name, row.entry.but(warnings=result.warnings), output.index, own)
        except RequestError as error:
            row.entry = row.entry.but(error=row.entry.error or str(error))
        else:
            row.entry = row.entry.then(saved)
            self._observer.on_output(result, [self._folder.path / file for file in saved.files])

    def _end_row(self, entry: Entry) -> None:
        entry = entry.but(status="failed" if entry.error else "done")
        self._folder.end_row(entry)
        self._observer.on_row(entry)


def _check_device(model: Model, job: JobState[None]) -> Work[None]:
    """Raise after a CUDA error, which fails every later call too."""
    yield from ()
    if model.device.type == "cuda":
        try:
            torch.cuda.synchronize(model.device)
        except RuntimeError as error:
            raise GenerationError(f"{model.device} has failed ({one_line(error)})") from error
