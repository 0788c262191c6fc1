"""Tuned plans and the block cache beside stock diffusers, fewer steps and cache-dit: speed and fidelity, in one run.

    python benchmarks/plans.py {scenes,cifar,cifar-ddim} [--samples N] [--device cpu]

Plans come from `impasto tune`. They are then scored on prompts and seeds that the tuning never saw, against stock
diffusers' pictures. The contenders take turns at each sample, so that a slow spell of the machine hits them all.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from contenders import DEMO, STANDARD_CALL, Contender, impasto, interval, setting, stock

PROMPTS = Path(__file__).parents[1] / "examples/prompts.txt"
CIFAR = "google/ddpm-cifar10-32"
FIRST_SEED = 10_000  # tuning counts from 0


def dbcache(warmup, threshold, in_a_row, **more):
    limits = dict(max_warmup_steps=warmup, max_continuous_cached_steps=in_a_row)
    return dict(Fn_compute_blocks=1, Bn_compute_blocks=0, residual_diff_threshold=threshold, **limits, **more)


# The last two are the best of a sweep of 28 settings: the fastest above 40 dB, and the most faithful near a 5x cut.
CACHE_DIT = {
    "the servers' defaults": dbcache(4, 0.24, 3),
    "TaylorSeer 2, 4 cached in a row": dbcache(3, 1.0, 4, taylorseer_order=2),
    "TaylorSeer 1, 6 cached in a row": dbcache(2, 9.0, 6, taylorseer_order=1),
}


def unseen_prompts(count):
    words = (
        ["small", "large"],
        ["red", "yellow", "blue", "white", "black", "orange", "purple", "pink"],
        ["circle", "square", "triangle", "ring", "cross"],
        ["grass", "sand", "water", "clouds", "stone"],
    )
    every = {"a {} {} {} on {}".format(*choice) for choice in itertools.product(*words)}
    return random.Random(0).sample(sorted(every - set(PROMPTS.read_text().splitlines())), count)


def with_ddim(folder):
    import diffusers

    pipe = diffusers.DiffusionPipeline.from_pretrained(CIFAR)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    pipe.save_pretrained(folder)
    return str(folder)


def tune(model, call, speedup, device, flags, folder):
    plan = folder / f"plan-{speedup}.json"
    flags = [*flags, *(f"--{name}={value}" for name, value in call.items()), f"--device={device}"]
    flags += [f"--model-path={model}", f"--speedup={speedup}", f"--output={plan}", "--dit-precision=fp32"]
    subprocess.run([sys.executable, "-m", "impasto", "tune", *flags], check=True, stdout=sys.stderr)
    return plan


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 255**2 * 1e-10))


def compare(model, call, samples, speedups, tune_flags, peers, device, folder):
    plans = {speedup: tune(model, call, speedup, device, tune_flags, folder) for speedup in speedups}
    theirs, ours = Contender(stock, model, device), Contender(impasto, model, device)
    methods = {"stock diffusers": (theirs, {})}
    for speedup, plan in plans.items():
        fewer = round(call["num_inference_steps"] / speedup)
        methods[f"`tune --speedup {speedup}`"] = ours, dict(cache_plan=plan)
        methods[f"`--speedup {speedup}`, no fitting"] = ours, dict(speedup=speedup)
        methods[f"simply {fewer} steps"] = theirs, dict(num_inference_steps=fewer)
    for name, settings in peers.items():
        methods[f"cache-dit, {name}"] = Contender(stock, model, device, settings), {}
        taylor = dict(enable_taylorseer="taylorseer_order" in settings)
        methods[f"Impasto's block cache, {name}"] = ours, dict(cache_config=settings | taylor)

    runs = {name: [] for name in methods}
    for number, sample in enumerate([samples[0], *samples]):
        print(f"sample {number} of {len(samples)}", file=sys.stderr)
        for name, (contender, options) in methods.items():
            run = contender(**call | sample | options)
            if number:  # the first warms up
                runs[name].append(run)

    for contender in {contender for contender, _ in methods.values()}:
        contender.close()

    full = runs.pop("stock diffusers")
    seconds = sum(run["seconds"] for run in full)
    print(f"{len(samples)} samples; stock takes {seconds / len(full):.2f} s each; {setting(device)}\n")
    print("| Method | Speed | Mean PSNR (95% interval) | Worst |\n|---|---|---|---|")
    for name, own in runs.items():
        scores = [psnr(run["pixels"], reference["pixels"]) for run, reference in zip(own, full, strict=True)]
        speed = seconds / sum(run["seconds"] for run in own)
        mean = "{:.1f} dB ({:.1f} to {:.1f})".format(statistics.fmean(scores), *interval(scores))
        print(f"| {name} | {speed:.2f}x | {mean} | {min(scores):.1f} dB |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["scenes", "cifar", "cifar-ddim"])
    parser.add_argument("--samples", type=int, help="default: 64 for scenes, 24 for CIFAR")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if args.case == "scenes":
            samples = [dict(prompt=p, seed=FIRST_SEED + i) for i, p in enumerate(unseen_prompts(args.samples or 64))]
            compare(DEMO, STANDARD_CALL, samples, [5, 7], [f"--prompt-path={PROMPTS}"], CACHE_DIT, args.device, folder)
        else:  # cache-dit needs a stack of transformer blocks, which a UNet lacks
            model = CIFAR if args.case == "cifar" else with_ddim(folder / "model")
            samples = [dict(seed=FIRST_SEED + i) for i in range(args.samples or 24)]
            compare(model, dict(num_inference_steps=50), samples, [5], [], {}, args.device, folder)


if __name__ == "__main__":
    main()
