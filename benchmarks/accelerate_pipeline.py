"""Measures `impasto.accelerate` against the pipeline that it wraps, on the demo, in turns in one process.

python benchmarks/accelerate_pipeline.py [--rounds 12] [--device cpu]
"""

import argparse
import statistics
import time

import numpy as np
import torch

import impasto
from impasto.utils.psnr import psnr

from contenders import STANDARD_CALL, interval, setting

COLORS = "red", "yellow", "blue", "white", "black", "orange", "purple", "pink"
SHAPES = "circle", "square", "triangle", "ring", "cross"
GROUNDS = "grass", "sand", "water"


def load(device):
    pipe = impasto.demo_pipeline().to(device)
    pipe.set_progress_bar_config(disable=True)
    # Stock encodes its prompts every time.
    contenders = {
        "pipe": pipe,
        "accelerate(pipe)": impasto.accelerate(pipe, embedding_cache_mb=0),
        "accelerate(pipe, speedup=3)": impasto.accelerate(pipe, embedding_cache_mb=0, speedup=3),
    }
    for each in contenders.values():
        each("a warm-up", **STANDARD_CALL)
    return contenders


def one_round(contenders, number):
    """Return each contender's seconds and pixels for one prompt and seed. The order turns with each round."""
    prompt = f"a large {COLORS[number % 8]} {SHAPES[number % 5]} on {GROUNDS[number % 3]}"
    names, results = list(contenders), {}
    for name in np.roll(names, number):
        start = time.perf_counter()
        image = contenders[name](prompt, generator=torch.Generator().manual_seed(number), **STANDARD_CALL).images[0]
        results[name] = time.perf_counter() - start, np.asarray(image)
    return {name: results[name] for name in names}


def report(rounds):
    for name in rounds[0]:
        speeds = [each["pipe"][0] / each[name][0] for each in rounds]
        low, high = interval(speeds, statistics.median)
        pairs = [(each[name][1], each["pipe"][1]) for each in rounds]
        scores = [psnr(*pair) for pair in pairs]
        fidelity = f"{statistics.fmean(scores):.1f} dB, worst {min(scores):.1f}"
        fidelity = "equal" if all(np.array_equal(*pair) for pair in pairs) else fidelity
        seconds = statistics.median(each[name][0] for each in rounds)
        print(f"{name}: {seconds:.2f} s, {statistics.median(speeds):.2f}x ({low:.2f} to {high:.2f}), {fidelity}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    contenders = load(args.device)
    print(setting(args.device))
    report([one_round(contenders, number) for number in range(args.rounds)])


if __name__ == "__main__":
    main()
