"""`impasto check`. The trials run in a child process, so that one which crashes takes no other with it."""

import json
import math
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from impasto.check.features import FEATURES, Outcome
from impasto.cli.flags import Parser
from impasto.errors import ImpastoError, RequestError, one_line, suggestion
from impasto.options import ModelOptions, WorkerOptions
from impasto.runtime import interpreter

_NAME_WIDTH = max(map(len, FEATURES))


def run_check(words: Sequence[str]) -> int:
    summary = "Try each device feature on the bundled model, against stock diffusers."
    parser = Parser(prog="impasto check", description=summary, epilog=f"The features: {', '.join(FEATURES)}.")
    parser.add_argument("features", nargs="*", default=[], metavar="FEATURE", help="try only these")
    parser.add_argument("--quick", action="store_true", help="leave out those that compile or start ranks")
    parser.add_schema("device", ModelOptions, without=[name for name in ModelOptions.model_fields if name != "device"])
    parser.add_schema("environment", WorkerOptions)
    values = parser.parse(words)
    device = ModelOptions.parse(ModelOptions.pick(values) | {"model_path": "demo"}).device
    for name in values["features"]:
        if name not in FEATURES:
            hint = suggestion(name, FEATURES, "see `impasto check --help`")
            raise RequestError(f"there is no feature {name}; {hint}")
    if values["features"] and "quick" in values:
        raise RequestError("--quick chooses the features, and so do their names; drop one")
    names = values["features"] or [name for name, f in FEATURES.items() if not (f.slow and "quick" in values)]
    return _report(list(dict.fromkeys(names)), device, WorkerOptions.parse(WorkerOptions.pick(values)).worker_python)


def _report(names: list[str], device: str, python: str | None) -> int:
    """Print the table a row at a time, and return the exit status."""
    if python:
        interpreter.check_python(python, interpreter.ENGINE_NEEDS)
    outcomes: list[Outcome] = []
    while pending := names[len(outcomes) :]:
        with _worker(python, device, pending) as replies:
            first = next(replies)
            if "machine" not in first:
                raise ImpastoError(first.get("error") or f"no feature could be tried, as {first['note']}")
            if not outcomes:
                print(*first["machine"], "", _line("Feature", "Result", "PSNR", "Floor", "Note"), sep="\n")
                print(_line("-" * _NAME_WIDTH, "-" * 7, "-" * 8, "-" * 5, "-" * 4), flush=True)
            for name, reply in zip(pending, replies, strict=False):
                outcomes.append(Outcome(**reply))
                print(_row(name, outcomes[-1]), flush=True)
    counts = Counter(outcome.result for outcome in outcomes)
    print(f"\n{counts['ok']} ok, {counts['FAILED']} failed, {counts['skipped']} skipped.")
    return int(counts["FAILED"] > 0)


@contextmanager
def _worker(python: str | None, device: str, names: list[str]) -> Iterator[Iterator[dict[str, Any]]]:
    """The replies of a new worker. If it dies, the last is a failure that says how."""
    with tempfile.TemporaryDirectory(prefix="impasto-check-") as folder, Path(folder, "log").open("w+b") as log:
        command = interpreter.command(python, "impasto.check.worker", device, folder, *names)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)

        def replies() -> Iterator[dict[str, Any]]:
            lines = 0
            for line in process.stdout or ():
                if line.startswith(b"{"):  # an environment may print as it starts
                    lines += 1
                    yield json.loads(line)
            if (status := process.wait()) or lines < 2:
                log.seek(0)
                yield {"result": "FAILED", "note": _cause_of_death(status, log.read().decode(errors="replace"))}

        with process:
            try:
                yield replies()
            finally:
                process.kill()


def _cause_of_death(status: int, log: str) -> str:
    how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    last_words = log.strip().splitlines()[-1:]
    return ": ".join([f"the process {how}", *map(one_line, last_words)])


def _row(name: str, outcome: Outcome) -> str:
    note = outcome.note.replace("|", "/")
    if outcome.psnr is None:
        return _line(name, outcome.result, "", "", note)
    psnr = "exact" if outcome.psnr == math.inf else f"{outcome.psnr:.1f} dB"
    return _line(name, outcome.result, psnr, f"{FEATURES[name].floor} dB", note)


def _line(name: str, result: str, psnr: str, floor: str, note: str) -> str:
    """A row that reads well both in a terminal and as Markdown."""
    return f"| {name:{_NAME_WIDTH}} | {result:7} | {psnr:>8} | {floor:>5} | {note}".rstrip()
