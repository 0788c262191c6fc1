"""Measures the time and peak memory of the engine, with no acceleration, against stock diffusers. Times `--help` too.

python benchmarks/overhead.py [--rounds 6] [--pairs 6] [--device cpu]
"""

import argparse
import statistics
import subprocess
import sys
import time

from contenders import SCENES, STANDARD_CALL, Contender, impasto, interval, setting, stock


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="fresh processes, as memory layout differs in each")
    parser.add_argument("--pairs", type=int, default=6, help="timed requests for each process")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    call = dict(STANDARD_CALL, prompt="a large red ring on sand")
    times, peaks, seconds = [], [], []
    for _ in range(args.rounds):
        both = [Contender(factory, SCENES, args.device) for factory in (stock, impasto)]
        for contender in both:
            contender(seed=0, **call)
        for seed in range(args.pairs):
            order = -1 if seed % 2 else 1
            theirs, ours = [contender(seed=seed, **call) for contender in both[::order]][::order]
            assert (ours["pixels"] == theirs["pixels"]).all(), "the engine's image is not stock's"
            times.append(ours["seconds"] / theirs["seconds"])
            seconds.append(theirs["seconds"])
        peaks.append((ours["peak_mb"], theirs["peak_mb"]))
        for contender in both:
            contender.close()

    helps = []
    for _ in range(9):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "impasto", "generate", "--help"], capture_output=True, check=True)
        helps.append(time.perf_counter() - start)

    low, high = interval(times, statistics.median)
    ours, theirs = map(max, zip(*peaks, strict=True))
    print(setting(args.device))
    print(f"time: {statistics.median(times):.3f}x stock's {statistics.median(seconds):.2f} s ({low:.3f} to {high:.3f})")
    print(f"peak resident memory: {ours / theirs:.3f}x stock's {theirs:.0f} MB")
    print(f"--help: {statistics.median(helps):.2f} s")


if __name__ == "__main__":
    main()
