"""Runs `impasto check`, the large benchmarks and the GPU tests in pieces of under ten minutes, most valuable first.

    python benchmarks/gpu_report.py [PIECE ...] [--minutes N] [--output-dir DIR] [--device cuda] [--tiny]

Each piece's result goes into DIR/report.json as it ends, and DIR/report.md has the summary and the logs. With no
PIECE, those that have no result yet are run. It needs Impasto's libraries, but not an installed Impasto or a network.
"""

import argparse
import contextlib
import hashlib
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

# These import only the standard library, so that a missing library is reported by name.
from impasto.check.features import FEATURES  # noqa: E402
from impasto.errors import RequestError  # noqa: E402
from impasto.runtime import interpreter  # noqa: E402

SPEED = "Impasto, speed mode"
FP8, INT8 = f"{SPEED}, FP8 matmuls", f"{SPEED}, int8 matmuls"
# The piece, its contender, and the speed of FLUX.1's step that is the target, against stock diffusers in bfloat16.
TARGETS = [("flux", SPEED, 1.35), ("flux-8bit", FP8, 1.7), ("flux-8bit", INT8, 1.7)]
GRACE_SECONDS = 10  # for a piece that is out of time to print what it has
MAX_LOG_CHARS = 200_000
DESCRIBE = """
import sys
from impasto.check.machine import describe
from impasto.errors import RequestError
from impasto.models.devices import choose_device
try:
    print(*describe(choose_device(sys.argv[1]), "each piece's own precision"), sep="\\n")
except RequestError as error:
    sys.exit(error.reason)
"""


@dataclass(frozen=True)
class Piece:
    """The arguments of one run of Python, and its time limit. With `has_figures`, it also takes --output-file."""

    arguments: list
    seconds: float
    has_figures: bool = False


def pieces_for(device, tiny):
    """Return the pieces by name, the most valuable first."""

    def check(seconds, *words):
        return Piece(["-m", "impasto", "check", *words, "--device", device], seconds)

    def large(model, *contenders):
        words = [f"tiny-{model}" if tiny else model, "--device", device, "--only", *contenders]
        return Piece(["benchmarks/large.py", *words], 540, has_figures=True)

    def tests(marks):
        # Only the files with such tests, and none of the project's plugins, as each may need a library that is absent.
        files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
        flags = ["-v", "-ra", "--tb=short", "-o", "addopts=", "--continue-on-collection-errors", "-m", marks]
        return Piece(["-m", "pytest", *flags, *(str(file.relative_to(ROOT)) for file in files)], 540)

    # FLUX.1's contenders are split up, as each set of load options needs its own copy of the weights on the device.
    return {
        "check": check(240, "--quick"),
        "flux": large("flux", SPEED, "stock, blocks compiled"),
        "flux-8bit": large("flux", FP8, INT8),
        "kernel-tests": tests("gpu and real_gpu"),
        "check-slow": check(420, *(name for name, feature in FEATURES.items() if feature.slow)),
        "wan": large("wan", SPEED, "stock, blocks compiled", INT8),
        "other-tests": tests("gpu and not real_gpu"),
        "flux-cache": large("flux", f"{SPEED}, block cache", "cache-dit", "cache-dit, blocks compiled"),
        "flux-offload": large("flux", "stock, group offload", "Impasto, layerwise offload"),
        "flux-whole": large("flux", "Impasto", "stock, compiled whole"),
    }


def run_piece(piece):
    """Run a piece to its end or its time limit, and return its result."""
    with tempfile.TemporaryDirectory() as folder:
        log, figures, started = Path(folder, "log"), Path(folder, "figures.json"), time.monotonic()
        command = [sys.executable, *piece.arguments, *(["--output-file", figures] if piece.has_figures else [])]
        with log.open("wb") as file:
            streams = dict(stdin=subprocess.DEVNULL, stdout=file, stderr=file)
            process = subprocess.Popen(command, cwd=ROOT, process_group=0, **streams)
        try:
            status = "failed" if process.wait(piece.seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):  # whatever it has left would hold the device's memory
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return dict(
            status=status,
            seconds=time.monotonic() - started,
            command=shlex.join(["python", *piece.arguments]),
            figures=json.loads(figures.read_text()) if figures.exists() else {},
            log=log.read_text(errors="replace")[-MAX_LOG_CHARS:],
        )


def run_report(pieces, named, folder, setting, deadline=math.inf):
    """Run the named pieces, or else those with no result, until one might outlast `deadline`. Return all results.

    `setting` is stored with each result: the "machine", the "source", and whether it is "full_size" on a GPU.
    """
    file = folder / "report.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    for name in named or [name for name in pieces if name not in results]:
        if time.monotonic() + pieces[name].seconds + GRACE_SECONDS > deadline:
            print(f"Stopping before {name}, which may take {pieces[name].seconds} s.", flush=True)
            break
        print(f"{name}: running, for at most {pieces[name].seconds} s", flush=True)
        results[name] = run_piece(pieces[name]) | setting | dict(ended=time.strftime("%F %T UTC", time.gmtime()))
        print(f"{name}: {results[name]['status']} after {results[name]['seconds']:.0f} s", flush=True)
        file.with_suffix(".part").write_text(json.dumps(results, indent=2))
        file.with_suffix(".part").replace(file)
        (folder / "report.md").write_text("\n".join([*summary(pieces, results, setting), *logs(results), ""]))
    return results


def summary(pieces, results, setting):
    """Yield the lines of the summary, in Markdown."""
    machines = list(dict.fromkeys(result["machine"] for result in results.values()))
    for number, machine in enumerate(machines, 1):
        yield f"Machine {number}: {machine}\n"
    yield "| Piece | Result | Time | Machine | Last line |\n|---|---|---|---|---|"
    for name in pieces:
        if (result := results.get(name)) is None:
            yield f"| {name} | not run | | | |"
            continue
        status = result["status"] + (", on other source code" if result["source"] != setting["source"] else "")
        last = "".join(result["log"].strip().splitlines()[-1:]).strip("= ")[:120]
        cells = [status, f"{result['seconds']:.0f} s", machines.index(result["machine"]) + 1, last * ("|" not in last)]
        yield f"| {name} | {' | '.join(map(str, cells))} |"
    yield "\n| FLUX.1 against stock | Target | A step (range of rounds) | A request | Error | Verdict |"
    yield "|---|---|---|---|---|---|"
    for name, contender, target in TARGETS:
        yield f"| {contender} | {target}x | {' | '.join(judge(results.get(name), contender, target))} |"


def judge(result, contender, target):
    """Return the cells of a target's row."""
    if not (figures := result and result["figures"].get(contender)):
        return "", "", "", "not measured"
    step, error = figures["step_speedup"], figures["error"]
    verdict = "met" if step["median"] >= target else "MISSED"
    if not math.isfinite(error):
        verdict = "MISSED, as the output is not finite"
    if not result["full_size"]:
        verdict = "not judged, as this is not FLUX.1 on a GPU"
    speed = "{median:.2f}x ({min:.2f} to {max:.2f})".format(**step)
    return speed, f"{figures['request_speedup']['median']:.2f}x", f"{error:.1e}", verdict


def logs(results):
    for name, result in results.items():
        yield f"\n## {name}\n\n`{result['command']}`, ended {result['ended']}\n\n```text\n{result['log']}\n```"


def source_digest():
    """Identify the code, since a copy of the working tree may have no .git."""
    files = sorted(file for folder in ("src", "benchmarks", "tests") for file in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def describe_machine(device):
    """Describe the hardware and the libraries, or exit if no piece could run."""
    try:
        interpreter.check_python(sys.executable, interpreter.ENGINE_NEEDS)
    except RequestError as error:
        sys.exit(f"Cannot use {sys.executable}: {error.reason}")
    done = subprocess.run([sys.executable, "-c", DESCRIBE, device], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Cannot use {device}: {done.stderr.strip()}")
    return "; ".join(done.stdout.splitlines())


def main():
    started, names = time.monotonic(), list(pieces_for("cuda", tiny=False))
    listing = f"The pieces, in order: {', '.join(names)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help="run these, even if they have a result")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no piece that might end after this long")
    parser.add_argument("--output-dir", type=Path, help="default: outputs/gpu-report, or gpu-report-trial off a GPU")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="use the tiny recipes, to try this script")
    options = parser.parse_args()
    if unknown := [name for name in options.pieces if name not in names]:
        parser.error(f"there is no piece {unknown[0]}. {listing}")
    full_size = options.device == "cuda" and not options.tiny
    folder = options.output_dir or ROOT / "outputs" / ("gpu-report" if full_size else "gpu-report-trial")
    folder.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=paths, PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1", IMPASTO_TEST_DEVICE=options.device)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running piece is killed too
    setting = dict(machine=describe_machine(options.device), source=source_digest(), full_size=full_size)
    pieces = pieces_for(options.device, options.tiny)
    results = run_report(pieces, options.pieces, folder, setting, started + 60 * options.minutes)
    print("", *summary(pieces, results, setting), f"\nThe logs are in {folder / 'report.md'}.", sep="\n")
    sys.exit(any(result["status"] != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
