"""Checks `impasto tune`'s floors on fresh samples, against stock diffusers' outputs.

    python benchmarks/floors.py coverage {scenes,clips,cifar-ddim} --min-psnr DB [--plans DIR]
    python benchmarks/floors.py stack cifar-ddim --min-psnr DB [--plans DIR]

`coverage` tunes with `--coverage 0.9`, and counts the outputs that reach the floor. `stack` tunes to a mean PSNR with
every technique, and then with each alone, and times the plans in turns. DIR is as in plans.py.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from plans import Method, case_named, compare, tuned

from impasto import Plan

from contenders import impasto

COVERAGE = 0.9
CIFAR_STEPS = 30  # 200 full runs of 50 take too long on a CPU
ALONE = ("forecast", "fewer-steps", "int8", "block-cache", "cfg-truncation")


def method(name, case, flags, args, folder):
    """Return the plan for a goal as a method, or None if no plan reaches it."""
    file = folder / f"{args.check}-{args.min_psnr:g}-{name.replace(' ', '-')}.json"
    try:
        tuned(file, case.model, case.call, args.device, [*case.tune_flags, f"--min-psnr={args.min_psnr}", *flags])
    except subprocess.CalledProcessError:
        return None
    return Method(name, "tuned plan", impasto, dict(cache_plan=str(file)), dict(cache_plan=file))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["coverage", "stack"])
    parser.add_argument("case", choices=["scenes", "clips", "cifar-ddim"])
    parser.add_argument("--min-psnr", type=float, required=True)
    parser.add_argument("--plans", type=Path, metavar="DIR", help="default: a temporary folder")
    parser.add_argument("--samples", type=int, default=200, help="to score (default: 200)")
    parser.add_argument("--timed", type=int, default=8, help="how many of them to time (default: 8)")
    parser.add_argument("--alone", nargs="+", default=ALONE, metavar="TECHNIQUE", help="to compare the stack with")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    goals = {"coverage": [f"--coverage={COVERAGE}"]}
    if args.check == "stack":
        goals = {"every technique": []} | {f"{name} alone": [f"--techniques={name}"] for name in args.alone}
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.plans or Path(scratch)) / args.case
        folder.mkdir(parents=True, exist_ok=True)
        case = case_named(args.case, args.samples, folder)
        if args.case == "cifar-ddim":
            case.call = case.call | dict(num_inference_steps=CIFAR_STEPS)
        methods = {name: method(name, case, flags, args, folder) for name, flags in goals.items()}
        results = compare(case, list(filter(None, methods.values())), args.timed, args.device, folder)
        print(f"{results['samples']} samples; {results['timed']} timed; {results['setting']}\n")
        print("| Plan | Speed | Mean PSNR (95% interval) | Worst | Reach the floor | In tuning |\n" + "|---" * 6 + "|")
        for row in results["rows"]:
            score = Plan.load(methods[row["method"]].options["cache_plan"]).score
            cells = [row["method"], f"{row['speed']:.2f}x" if row["speed"] else ""]
            cells += ["{:.1f} dB ({:.1f} to {:.1f})".format(row["mean"], *row["interval"]), f"{row['worst']:.1f} dB"]
            cells += [f"{sum(each >= args.min_psnr for each in row['scores'])} of {len(row['scores'])}"]
            print("|", " | ".join([*cells, f"{score.samples - score.below} of {score.samples}"]), "|")
        for name in (name for name, found in methods.items() if found is None):
            print(f"| {name} | no plan | | | | |")


if __name__ == "__main__":
    main()
