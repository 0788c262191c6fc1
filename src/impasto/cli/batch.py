"""`impasto generate --requests`, which runs each row of a table and resumes where an earlier command stopped."""

import time
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from impasto.batch.check import Batch, BatchCheck
from impasto.batch.errors import TableError
from impasto.batch.folder import OutputFolder
from impasto.batch.identity import model_identity
from impasto.batch.loading import prepare_loading
from impasto.batch.manifest import Entry
from impasto.batch.runner import BatchRunner
from impasto.cli.terminal import Terminal, terminal
from impasto.engine.engine import Engine
from impasto.engine.open_model import open_model
from impasto.errors import GenerationError, RequestError
from impasto.options import ModelOptions, OutputOptions
from impasto.output_files import OutputFiles
from impasto.request import ACCELERATOR_FIELDS, Request
from impasto.request_rows import row_word
from impasto.result import Result

_REFRESH_SECONDS = 0.2
_MAX_FAILURES_SHOWN = 20


def run_batch(model: ModelOptions, table: Path, flags: Mapping[str, Any], output: OutputOptions) -> None:
    """`flags` are the request flags, which are defaults for the rows."""
    folder = OutputFolder(output.folder)
    if not output.save_output:
        raise RequestError("cannot be off with --requests, which resumes from its files; drop it", "save_output")
    if output.perf_dump_path and output.perf_dump_path.resolve() in (folder.manifest.resolve(), table.resolve()):
        raise RequestError("is the batch's own file; give another", "perf_dump_path")
    dump = OutputFiles(OutputOptions(perf_dump_path=output.perf_dump_path, save_output=False), Request(seed=0), None)
    with terminal() as screen, folder.locked():
        for_plan = Request.parse({name: flags.get(name) for name in (*ACCELERATOR_FIELDS, "num_inference_steps")})
        processor = open_model(model.given() | {"cache_dit_config": for_plan.cache_dit_config}, only_request=for_plan)
        check, report = BatchCheck(processor, folder, table, flags, output.file_name), _Report(screen, table)
        try:
            batch = check.run(report.on_check)
        except TableError as error:
            for line in error.lines:
                screen.say(f"impasto: error: {line}")
            raise
        report.checked(batch, folder)
        if not batch.groups:
            folder.start(batch.entries)
            return
        screen.loading(model, prepare_loading(processor, batch))
        started = time.perf_counter()
        with Engine(processor) as engine:
            load_ms = (time.perf_counter() - started) * 1000
            runner = BatchRunner(
                engine, folder, report, output.file_name, model_identity(processor), check.stored_flags
            )
            folder.start(batch.entries)
            report.start()
            try:
                runner.run(batch.pending)
            except BaseException:
                screen.say(f"Stopped with {report.done:,} of {batch.rows:,} rows done. The same command resumes.")
                raise
            screen.warn(*(f"rows were not batched: {reason}" for reason in engine.stats()["batch_obstacles"]))
        folder.sort_manifest()
        if report.metrics:
            dump.dump([report.metrics], report.seconds * 1000, None, processor.checkpoint.served_name, load_ms)
        report.finish(folder)


class _Report:
    """Shows a batch's progress, and sums its metrics."""

    def __init__(self, screen: Terminal, table: Path) -> None:
        self._screen, self._table = screen, table
        self.metrics: dict[str, Any] = {}
        self.done = self._failed = self._rows = self._made = self._outputs = 0
        self._started = self._shown = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def on_check(self, done: float) -> None:
        if self.seconds > 2 and self._is_due():
            self._screen.progress("Checking", done)

    def checked(self, batch: Batch, folder: OutputFolder) -> None:
        pending = batch.pending
        self._rows, self.done = batch.rows, batch.rows - len(pending)
        self._outputs = sum(len(row.outputs) for row in pending)
        if batch.newly_stale:
            cause = f"{self._table} no longer has {_count(batch.newly_stale, 'finished row')}"
            self._screen.warn(f"{cause}; the files are kept, and {folder.manifest} marks them as stale")
        self._screen.say(
            f"Checked {_count(self._rows, 'row')}: {self.done:,} done already, and {len(pending):,} to run."
        )

    def start(self) -> None:
        self._started = time.perf_counter()

    def on_output(self, result: Result, files: list[Path]) -> None:
        self._made += 1
        self.metrics = _summed(self.metrics, result.metrics) if self.metrics else result.metrics
        for file in files:
            self._screen.result(str(file))
        self._shown = 0  # a result takes the bar off the screen, so draw it again at once
        self._screen.warn(*result.warnings)

    def on_row(self, entry: Entry) -> None:
        self.done += entry.error is None
        self._failed += entry.error is not None
        if entry.error and self._failed <= _MAX_FAILURES_SHOWN:
            self._screen.say(f"impasto: {self._table}, {row_word(self._table)} {entry.row} failed: {entry.error}")
        self._screen.warn()  # the libraries' logs, which would pile up while rows fail

    def on_progress(self, outputs: float) -> None:
        if self._is_due():
            failed = f", {self._failed:,} failed" if self._failed else ""
            detail = f"({self.done:,} of {self._rows:,} rows done{failed})"
            seconds_left = self.seconds * (self._outputs / outputs - 1) if outputs else None
            self._screen.progress("Generating", outputs / self._outputs, detail, seconds_left)

    def finish(self, folder: OutputFolder) -> None:
        made = f"Made {_count(self._made, 'output')} in {self.seconds:.2f} s"
        self._screen.say(f"{made}. {self.done:,} of {self._rows:,} rows are done, and listed in {folder.manifest}.")
        if self._failed:
            cause = f"{self._failed:,} of {self._rows:,} rows failed, and {folder.manifest} says why"
            raise GenerationError(f"{cause}; the same command tries only those again")

    def _is_due(self) -> bool:
        if is_due := time.perf_counter() - self._shown > _REFRESH_SECONDS:
            self._shown = time.perf_counter()
        return is_due


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _summed(total: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Add one output's metrics to those that the performance dump takes. Steps are summed by their position."""
    return {
        "request_id": total["request_id"],
        "stages": {name: duration + more["stages"][name] for name, duration in total["stages"].items()},
        "steps": [a + b for a, b in zip_longest(total["steps"], more["steps"], fillvalue=0.0)],
        "memory_snapshots": more["memory_snapshots"] | {"before_forward": total["memory_snapshots"]["before_forward"]},
        "ranks": [
            ours | {name: ours[name] + theirs[name] for name in ("denoiser_calls", "tokens")}
            for ours, theirs in zip(total["ranks"], more["ranks"], strict=True)
        ],
    }
