"""Measures `impasto generate --requests` on the demo: its memory over a long table, and its speed against a stock loop.

python benchmarks/batch.py memory [--rows 10000]
python benchmarks/batch.py speed [--rows 32] [--steps 4] [--rounds 3]
"""

import argparse
import contextlib
import csv
import io
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from contenders import STANDARD_CALL, setting, stock

PROMPTS = (Path(__file__).parents[1] / "examples/prompts.txt").read_text().splitlines()


def write_table(path, prompts):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "prompt", "seed"), *((n, prompt, n) for n, prompt in enumerate(prompts))])


def command(folder, *flags):
    files = ["--requests", folder / "rows.csv", "--output-path", folder / "out", "--perf-dump-path", folder / "perf"]
    return ["generate", "demo", "--device", "cpu", *map(str, files), *map(str, flags)]


def memory(args, folder):
    """Run the real command on the cheapest rows, each with a long prompt of its own, and watch it from outside."""
    words, draw = " ".join(PROMPTS).split(), random.Random(0)
    write_table(folder / "rows.csv", (" ".join(draw.choices(words, k=60)) for _ in range(args.rows)))
    flags = ["--height", 16, "--width", 16, "--num-inference-steps", 1, "--true-cfg-scale", 1]
    words = [sys.executable, "-m", "impasto", *command(folder, *flags)]
    started, sizes = time.perf_counter(), {}
    with (folder / "log").open("w") as log, subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log) as process:
        for count, _ in enumerate(process.stdout, 1):
            if count == 1 or count % (args.rows // 10) == 0:
                sizes[count] = psutil.Process(process.pid).memory_info().rss / 2**20
                print(f"{count:>7,} rows, {time.perf_counter() - started:4.0f} s: {sizes[count]:.1f} MB", flush=True)
    assert process.returncode == 0, (folder / "log").read_text()
    assert len([*folder.glob("out/*.png")]) == len((folder / "out/manifest.jsonl").read_bytes().splitlines()) == count
    warm = sorted(sizes)[2]  # by then the embedding cache is full
    print(f"growth from row {warm:,}: {(sizes[count] - sizes[warm]) * 2**20 / (count - warm):.0f} bytes a row")
    started = time.perf_counter()
    assert not subprocess.run(words, capture_output=True, check=True).stdout
    print(f"the same command again, with nothing left to do: {time.perf_counter() - started:.1f} s")


def speed(args, folder):
    """Both sides save PNGs. The command's time includes its check and its loading, and the loop's has neither."""
    from impasto.cli.main import main
    from impasto.models.demo import FOLDER

    prompts = [PROMPTS[n % len(PROMPTS)] for n in range(args.rows)]
    generate, call = stock(str(FOLDER), "cpu"), dict(STANDARD_CALL, num_inference_steps=args.steps)

    def loop(folder, size):
        for first in range(0, args.rows, size):
            seeds = list(range(args.rows))[first : first + size]
            for seed, image in zip(seeds, generate(seeds, prompt=prompts[first : first + size], **call), strict=True):
                image.save(folder / f"{seed}.png")

    def ours(folder):
        write_table(folder / "rows.csv", prompts)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            assert main(command(folder, "--num-inference-steps", args.steps, "--embedding-cache-mb", 0)) == 0

    sides = {
        "stock, a row at a time": lambda folder: loop(folder, 1),
        "stock, in batches of 8": lambda folder: loop(folder, 8),
        "impasto": ours,
    }
    rates = {name: [] for name in sides}
    for turn in range(args.rounds + 1):
        for name, run in list(sides.items())[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            run(Path(tempfile.mkdtemp(dir=folder)))
            if turn:  # the first is a warm-up
                rates[name].append(args.rows / (time.perf_counter() - started))
    for name, each in rates.items():
        ratios = [a / b for a, b in zip(each, rates["stock, a row at a time"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(each):.2f} rows a second, {statistics.median(ratios):.2f}x ({spread})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    each = commands.add_parser("memory")
    each.add_argument("--rows", type=int, default=10_000)
    each.set_defaults(run=memory)
    each = commands.add_parser("speed")
    each.add_argument("--rows", type=int, default=32)
    each.add_argument("--steps", type=int, default=4)
    each.add_argument("--rounds", type=int, default=3)
    each.set_defaults(run=speed)
    args = parser.parse_args()
    print(setting("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        args.run(args, Path(folder))


if __name__ == "__main__":
    main()
