"""Compares `--speedup` with simply asking for fewer steps, at the same number of denoiser calls.

    python benchmarks/speedup_rule.py CASE... [--steps N...] [--speedups X...] [--samples N] [--scheduler NAME]

Both run on one engine, with the same prompts and seeds, and are scored by PSNR against the full run. The difference
is paired, sample by sample. Nothing is timed.
"""

import argparse
import functools
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
from plans import case_named, psnr

from impasto import Engine, ImpastoWarning
from impasto.accelerators.forecast.forecast import budget

from contenders import interval


def rows(case, step_counts, speedups, device, scheduler):
    call = case.sample(slice(None)) | dict(scheduler=scheduler)
    call["seed"] = call["seed"][0]  # a request's seeds count up by one, as the case's do
    if "prompt" not in call:
        call["num_outputs_per_prompt"] = len(case.prompts)
    with Engine.from_pretrained(case.model, device=device, dit_precision="fp32") as engine:

        @functools.cache
        def generate(steps, speedup=1):
            return engine.generate(**call | dict(num_inference_steps=steps, speedup=speedup))

        def scores(result, full):
            return np.array(list(map(psnr, *(map(np.asarray, each.frames or each.images) for each in (result, full)))))

        for steps in step_counts:
            for speedup in (each for each in speedups if steps / each >= 2):
                count = budget(steps, speedup)
                fast, fewer = generate(steps, speedup), generate(count)
                if len({each.metrics["denoiser_calls_computed"] for each in (fast, fewer)}) > 1:
                    raise SystemExit(f"{steps} steps at {speedup:g}x and {count} steps differ in their denoiser calls")
                ours, theirs = (scores(each, generate(steps)) for each in (fast, fewer))
                method = "forecast" if any(fast.metrics["steps_skipped"]) else "fewer steps"
                gains = list(ours - theirs)
                gain = "{:+.1f} dB ({:+.1f} to {:+.1f})".format(statistics.fmean(gains), *interval(gains))
                yield steps, f"{speedup:g}", count, method, f"{ours.mean():.1f} dB", f"{theirs.mean():.1f} dB", gain


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=["scenes", "clips", "cifar", "cifar-ddim"], metavar="CASE")
    parser.add_argument("--steps", type=int, nargs="+", default=[8, 16, 20, 30, 50])
    parser.add_argument("--speedups", type=float, nargs="+", default=[1.5, 2.5, 3.5, 5, 10])
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--scheduler", help="default: the model's own")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ImpastoWarning)  # the table says which requests ran as fewer steps
    print("| Case | Steps | Speedup | Computed | Ran as | `--speedup` | Fewer steps | Gain (95% interval) |")
    print("|---" * 8 + "|")
    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            case = case_named(name, args.samples, Path(folder))
            for row in rows(case, args.steps, args.speedups, args.device, args.scheduler):
                print("|", " | ".join(map(str, (name, *row))), "|", flush=True)


if __name__ == "__main__":
    main()
