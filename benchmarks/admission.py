"""Compares admission's estimates of the longest call and the peak memory with what requests really take, on the CPU.

python benchmarks/admission.py MODEL 256x256 512x512x9 [--warmup 32x32]

Each size is WIDTHxHEIGHT or WIDTHxHEIGHTxFRAMES. All estimates are made after the warm-up alone. It needs Linux.
"""

import argparse
import re
import time
from pathlib import Path

import torch

from impasto import Engine
from impasto.engine.open_model import open_model
from impasto.models.devices import release_memory


def sized(text):
    return dict(zip(("width", "height", "num_frames"), map(int, text.split("x")), strict=False))


def status(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(engine, call):
    """Return the seconds of the longest call, and how far the resident memory rose."""
    release_memory(torch.device("cpu"))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, metrics = status("VmRSS"), engine.submit_call(call).result().metrics
    stages = metrics["stages"]
    longest = max(stages["denoise"] / metrics["denoiser_calls_computed"], stages["decode"])
    return longest / 1000, status("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--warmup", default="32x32")
    args = parser.parse_args()
    options = {"model_path": args.model, "device": "cpu", "warmup_request": sized(args.warmup)}
    with Engine(open_model(options), estimates_costs=True) as engine:
        estimator, budget, rows = engine.costs.estimator, engine.costs.budget, []
        for size in args.sizes:
            call = engine.processor.admit({"prompt": "a red ring", "num_inference_steps": 1} | sized(size))
            started = time.perf_counter()
            cost = estimator.cost(estimator.dimensions_of(call), call)
            rows.append(
                (size, call, cost.seconds, budget.need([cost], cost.output).host, time.perf_counter() - started)
            )
        print("size | longest call: estimate, real, ratio | memory in MB: estimate, real, ratio | ms to estimate")
        for size, call, seconds, memory, spent in rows:
            real_seconds, real_memory = measure(engine, call)
            times = f"{seconds:.3f} {real_seconds:.3f} {seconds / real_seconds:.2f}"
            sizes = f"{memory / 1e6:.0f} {real_memory / 1e6:.0f} {memory / real_memory:.2f}"
            print(f"{size} | {times} | {sizes} | {spent * 1000:.2f}")


if __name__ == "__main__":
    main()
