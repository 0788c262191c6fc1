"""`impasto check`. The trials run in a child process, so that a crash fails only its own row."""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing, suppress

from impasto.check.features import FEATURES, TrialResult
from impasto.check.worker import CheckInit, FromChecker, TrialResultMsg
from impasto.cli.flags import Parser
from impasto.errors import ImpastoError, RequestError, suggestion
from impasto.options import ModelOptions, WorkerOptions
from impasto.runtime import interpreter
from impasto.runtime.child import Fatal
from impasto.runtime.logged_process import LoggedProcess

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
    outcomes: list[TrialResult] = []
    while pending := names[len(outcomes) :]:
        with closing(_run_worker(python, device, pending)) as messages:
            for message in messages:
                if isinstance(message, Fatal):
                    raise ImpastoError(message.failure.message)
                if isinstance(message, TrialResultMsg):
                    print(_row(names[len(outcomes)], message.outcome), flush=True)
                    outcomes.append(message.outcome)
                    if len(outcomes) == len(names):
                        break
                elif not outcomes:
                    print(*message.lines, "", _line("Feature", "Result", "PSNR", "Floor", "Note"), sep="\n")
                    print(_line("-" * _NAME_WIDTH, "-" * 7, "-" * 8, "-" * 5, "-" * 4), flush=True)
    counts = Counter(outcome.result for outcome in outcomes)
    print(f"\n{counts['ok']} ok, {counts['FAILED']} failed, {counts['skipped']} skipped.")
    return int(counts["FAILED"] > 0)


def _run_worker(python: str | None, device: str, names: list[str]) -> Generator[FromChecker, None, None]:
    """Start a worker and yield its messages. If it dies during a trial, yield that trial's failure last."""
    with (
        tempfile.TemporaryDirectory(prefix="impasto-check-") as folder,
        LoggedProcess[FromChecker, CheckInit]("impasto.check.worker", python, FromChecker) as process,
    ):
        received = 0
        process.channel.send(CheckInit(device, os.fsencode(folder), names))
        with suppress(EOFError):
            while True:
                yield process.channel.receive()
                received += 1
        if process.wait() or received < 2:  # a clean exit after an outcome asks for a fresh process
            if not received:
                raise ImpastoError(f"no feature could be tried, as {process.describe_ending()}")
            yield TrialResultMsg(TrialResult("FAILED", note=process.describe_ending()))


def _row(name: str, outcome: TrialResult) -> str:
    note = outcome.note.replace("|", "/")
    if outcome.psnr is None:
        return _line(name, outcome.result, "", "", note)
    psnr = "exact" if outcome.psnr == math.inf else f"{outcome.psnr:.1f} dB"
    return _line(name, outcome.result, psnr, f"{FEATURES[name].floor} dB", note)


def _line(name: str, result: str, psnr: str, floor: str, note: str) -> str:
    """Format a row that reads well both in a terminal and as Markdown."""
    return f"| {name:{_NAME_WIDTH}} | {result:7} | {psnr:>8} | {floor:>5} | {note}".rstrip()
