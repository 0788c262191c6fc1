"""A command's terminal output: progress and warnings on standard error, and results on standard output."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from impasto.errors import one_line
from impasto.options import ModelOptions
from impasto.utils.libraries import captured_logs, disable_progress_bars, loading_warnings_in

_LOG_INTERVAL = 10.0
_MAX_WARNINGS = 100


class Terminal:
    """Prints a command's messages around its progress bar."""

    def __init__(self, bar: Progress, logs: list[logging.LogRecord]) -> None:
        self._bar = bar
        self._logs = logs
        self._task = bar.add_task("", total=1, visible=False)
        self._label: str | None = None
        self._logged_at = time.monotonic()
        self._warned: set[str] = set()

    def loading(self, model: ModelOptions, offload: str | None) -> None:
        if offload:
            self.say(offload)
        if model.compiling_option:  # compiling shows no progress, and would look like a hang
            self.say("Loading and compiling, which takes minutes the first time.")

    def progress(self, label: str, done: float, detail: str = "", seconds_left: float | None = None) -> None:
        """Show progress: a bar on a terminal, or else a line at intervals and whenever the label changes.

        `detail` follows the label, and may change from call to call. Only a line shows `seconds_left`, since the bar
        has its own estimate.
        """
        changed, self._label = self._label not in (None, label), label
        if self._bar.console.is_terminal:
            if changed or self._bar.tasks[0].completed > done:
                self._bar.reset(self._task)
            self._bar.update(self._task, description=f"{label} {detail}".rstrip(), completed=done, visible=True)
            self._bar.start()  # after the update, or it would first show the old state
            self._bar.refresh()
        elif changed or time.monotonic() - self._logged_at > _LOG_INTERVAL:
            self._logged_at = time.monotonic()
            left = "" if seconds_left is None else f", about {timedelta(seconds=round(seconds_left))} left"
            self.say(f"{label}: {done:.0%} {detail}".rstrip() + left)

    def say(self, text: str) -> None:
        self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def result(self, text: str) -> None:
        """Print a line to standard output."""
        if self._bar.live.is_started:
            self._bar.stop()
        try:
            print(text, flush=True)
        except BrokenPipeError:  # the reader has left, but the files are still wanted
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def warn(self, *messages: str) -> None:
        """Print these warnings and those that the libraries have logged so far, each only once, up to a limit."""
        logged = [one_line(record.getMessage()) for record in self._logs]
        self._logs.clear()
        for message in [*logged, *messages]:
            if message not in self._warned and len(self._warned) <= _MAX_WARNINGS:
                self._warned.add(message)
                is_shown = len(self._warned) <= _MAX_WARNINGS
                self.say(f"impasto: warning: {message if is_shown else 'further warnings are not shown'}")


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    """Yield rows as lines with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


@contextmanager
def terminal() -> Iterator[Terminal]:
    """Yield a Terminal, with the libraries' own logs, warnings and progress bars kept off the screen."""
    disable_progress_bars()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
    try:
        with captured_logs() as logs, loading_warnings_in(logs):
            yield Terminal(bar, logs)
    finally:
        if bar.live.is_started:
            bar.stop()
