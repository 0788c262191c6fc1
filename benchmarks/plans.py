"""Compares tuned plans and the block cache with stock diffusers, fewer steps and cache-dit, in speed and fidelity.

    python benchmarks/plans.py {scenes,compiled,clips,cifar,cifar-ddim} [--plans DIR] [--samples N] [--timed N]

The case `compiled` is scenes-flux with every method compiled, and the other cases compile nothing.

Plans come from `impasto tune`. They are then scored on prompts and seeds that the tuning never saw, against stock
diffusers' outputs. In the timed samples the contenders take turns, so that a slow spell of the machine hits them all.

DIR/CASE keeps the plans, stock's outputs, the scores and results.json, which plot_plans.py draws. A later run reuses
them, and scores a method afresh if its timed samples do not bear its kept scores out. Delete a plan to tune it again.
With --timed 0 nothing that was kept is checked.
"""

import argparse
import functools
import hashlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from contenders import SCENES, STANDARD_CALL, Contender, impasto, interval, setting, stock

PROMPTS = Path(__file__).parents[1] / "examples/prompts.txt"
CIFAR = "google/ddpm-cifar10-32"
CLIPS = str(Path(__file__).parent / "clips-wan")
CLIPS_CALL = dict(height=32, width=32, num_frames=9, max_sequence_length=8, num_inference_steps=50, guidance_scale=3.0)
FIRST_SEED = 10_000  # tuning counts from 0
STOCK = "stock diffusers"
BATCH = 8  # of samples that are not timed
AGREEMENT_DB = 0.2  # batches and thread counts change the rounding
SAME_DB = 55  # two outputs that differ only by that rounding


def dbcache(warmup, threshold, in_a_row, **more):
    limits = dict(max_warmup_steps=warmup, max_continuous_cached_steps=in_a_row)
    return dict(Fn_compute_blocks=1, Bn_compute_blocks=0, residual_diff_threshold=threshold, **limits, **more)


# The last two are the best of a sweep of 28 settings: the fastest above 40 dB, and the most faithful near a 5x cut.
CACHE_DIT = {
    "the servers' defaults": dbcache(4, 0.24, 3),
    "TaylorSeer 2, 4 cached in a row": dbcache(3, 1.0, 4, taylorseer_order=2),
    "TaylorSeer 1, 6 cached in a row": dbcache(2, 9.0, 6, taylorseer_order=1),
}


def unseen_prompts(count, without=(), draw=0):
    words = (
        ["small", "large"],
        ["red", "yellow", "blue", "white", "black", "orange", "purple", "pink"],
        ["circle", "square", "triangle", "ring", "cross"],
        ["grass", "sand", "water", "clouds", "stone"],
    )
    every = {"a {} {} {} on {}".format(*choice) for choice in itertools.product(*words)}
    return random.Random(draw).sample(sorted(every - {*PROMPTS.read_text().splitlines(), *without}), count)


def clip_prompts():
    words = (
        ["red", "yellow", "blue", "white", "black", "purple"],
        ["circle", "square", "triangle"],
        ["left", "right", "up", "down"],
        ["grass", "sand", "water", "stone"],
    )
    every = ["a {} {} moving {} on {}".format(*choice) for choice in itertools.product(*words)]
    return random.Random(0).sample(every, len(every))


def with_ddim(folder):
    if not (folder / "unet").exists():
        import diffusers

        pipe = diffusers.DiffusionPipeline.from_pretrained(CIFAR)
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
        pipe.save_pretrained(folder)
    return str(folder)


@dataclass
class Case:
    model: str
    call: dict
    prompts: list  # one for each sample; None where the model takes none
    speedups: list
    tune_flags: list = field(default_factory=list)
    baselines: dict = field(default_factory=dict)
    compiled: bool = False

    def sample(self, number):
        """Return the call for a sample's index, or for a slice of indexes."""
        seeds = list(range(FIRST_SEED, FIRST_SEED + len(self.prompts)))
        return self.call | dict(seed=seeds[number]) | (dict(prompt=self.prompts[number]) if self.prompts[0] else {})


def case_named(name, samples, folder):
    if name in ("scenes", "compiled"):
        prompts, compiled = unseen_prompts(samples or 64), name == "compiled"
        speedups = [6] if compiled else [5, 6, 7]
        return Case(SCENES, STANDARD_CALL, prompts, speedups, [f"--prompt-path={PROMPTS}"], CACHE_DIT, compiled)
    if name == "clips":
        tuned_on, unseen = clip_prompts()[:24], clip_prompts()[24:]
        return Case(CLIPS, CLIPS_CALL, unseen[: samples or 32], [5, 7], ["--prompt", *tuned_on], CACHE_DIT)
    # cache-dit needs a stack of transformer blocks, which a UNet lacks.
    model = CIFAR if name == "cifar" else with_ddim(folder / "model")
    return Case(model, dict(num_inference_steps=50), [None] * (samples or 24), [5, 7])


def tune(model, call, speedups, device, flags, folder):
    """Return the file with a forecast for each speedup. It is tuned unless `folder` has it."""
    speedups = [str(speedup) for speedup in np.atleast_1d(speedups)]
    goal = ["--speedup", *speedups, "--techniques=forecast"]
    return tuned(folder / f"plan-{'-'.join(speedups)}.json", model, call, device, [*flags, *goal])


def tuned(plan, model, call, device, flags):
    """Return `plan`, after `impasto tune` has written it unless it exists."""
    flags = [*flags, *(f"--{name}={value}" for name, value in call.items()), f"--device={device}"]
    flags += [f"--model-path={model}", f"--output={plan}", "--dit-precision=fp32"]
    if not plan.exists():
        subprocess.run([sys.executable, "-m", "impasto", "tune", *flags], check=True, stdout=sys.stderr)
    return plan


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 255**2 * 1e-10))


@dataclass
class Method:
    name: str
    family: str  # a line of the plot
    factory: object
    loading: dict | None = None
    options: dict = field(default_factory=dict)


def methods_of(case):
    for speedup in case.speedups:
        fewer, asked = round(case.call["num_inference_steps"] / speedup), dict(speedup=speedup)
        tuned, planned = f"`tune --speedup {speedup}`", asked | dict(cache_plan=None)  # the file comes later
        yield Method(tuned, "tuned plan", impasto, None, planned)
        yield Method(f"`--speedup {speedup}`, no fitting", "no fitting", impasto, None, asked)
        yield Method(f"simply {fewer} steps", "fewer steps", stock, None, dict(num_inference_steps=fewer))
    for name, settings in case.baselines.items():
        yield Method(f"cache-dit, {name}", "cache-dit", stock, settings)
        config = settings | dict(enable_taylorseer="taylorseer_order" in settings)
        yield Method(f"Impasto's block cache, {name}", "block cache", impasto, None, dict(cache_config=config))


def compiled_methods_of(case):
    speed_mode = dict(performance_mode="speed", warmup_request=case.call | dict(num_inference_steps=2))
    compiled, (speedup,) = functools.partial(stock, compiled=True), case.speedups
    planned, best = dict(speedup=speedup, cache_plan=None), "TaylorSeer 2, 4 cached in a row"
    yield Method("stock, compiled whole", "compiled", compiled)
    yield Method(f"cache-dit, {best}, blocks compiled", "cache-dit", compiled, case.baselines[best])
    yield Method("simply 10 steps, compiled whole", "compiled", compiled, None, dict(num_inference_steps=10))
    yield Method("speed mode, nothing skipped", "speed mode", impasto, speed_mode)
    yield Method("speed mode, `--speedup 5`", "speed mode", impasto, speed_mode, dict(speedup=5))
    yield Method(f"speed mode, `tune --speedup {speedup}`", "speed mode", impasto, speed_mode, planned)


class Runner:
    """Runs methods on a case's samples, and keeps in `folder` what needs no timing."""

    def __init__(self, case, device, folder):
        self.case, self.device, self.folder = case, device, folder
        self.stock = Method(STOCK, STOCK, stock)
        self._contenders = {}
        self._file = folder / "scores.json"
        self._scores = json.loads(self._file.read_text()) if self._file.exists() else {}

    def run(self, method, number):
        key = method.factory, json.dumps(method.loading)
        if key not in self._contenders:
            self._contenders[key] = Contender(method.factory, self.case.model, self.device, method.loading)
        return self._contenders[key](**self.case.sample(number) | method.options)

    def batch(self, method, part):
        # cache-dit decides for a batch as a whole, and a compiled model would compile again for a batch.
        if method.family in ("cache-dit", "compiled", "speed mode"):
            return [self.run(method, number)["pixels"] for number in range(len(self.case.prompts))[part]]
        return self.run(method, part)["pixels"]

    def references(self, part):
        numbers = range(len(self.case.prompts))[part]
        paths = [self._reference(number) for number in numbers]
        if not all(path.exists() for path in paths):
            for path, pixels in zip(paths, self.batch(self.stock, part), strict=True):
                np.save(path, pixels)
        return map(np.load, paths)

    def check_references(self, timed_stock):
        """Discard the saved results if stock's outputs have changed."""
        paths = [self._reference(number) for number in range(len(timed_stock))]
        pairs = zip(paths, timed_stock, strict=True)
        if any(path.exists() and psnr(np.load(path), run["pixels"]) < SAME_DB for path, run in pairs):
            print("stock's kept outputs no longer hold", file=sys.stderr)
            self._scores = {}
            for path in [self._file, *self.folder.glob("stock-*.npy")]:
                path.unlink(missing_ok=True)

    def scores(self, method, timed, timed_stock):
        keys = [self._key(method, number) for number in range(len(self.case.prompts))]
        fresh = {key: psnr(a["pixels"], b["pixels"]) for key, a, b in zip(keys, timed, timed_stock, strict=False)}
        if any(abs(self._scores.get(key, score) - score) > AGREEMENT_DB for key, score in fresh.items()):
            print(f"{method.name}: its kept scores no longer hold", file=sys.stderr)
            self._scores = {key: score for key, score in self._scores.items() if key not in keys}
        for part in (slice(start, start + BATCH) for start in range(0, len(keys), BATCH)):
            if not self._scores.keys() >= set(keys[part]):
                found = map(psnr, self.batch(method, part), self.references(part))
                self._scores |= dict(zip(keys[part], found, strict=True))
        self._file.write_text(json.dumps(self._scores))
        return [self._scores[key] for key in keys]

    def close(self):
        for contender in self._contenders.values():
            contender.close()

    def _reference(self, number):
        return self.folder / f"stock-{self._key(self.stock, number)}.npy"

    def _key(self, method, number):
        what = [method.family, method.loading, method.options, self.case.sample(number), self.device]
        return hashlib.sha256(json.dumps(what, default=Path.read_text).encode()).hexdigest()[:16]


def compare(case, methods, timed, device, folder):
    plan = functools.cache(lambda: tune(case.model, case.call, case.speedups, device, case.tune_flags, folder))
    for method in methods:
        if method.options.get("cache_plan", False) is None:
            method.options["cache_plan"] = plan()
    runner = Runner(case, device, folder)
    runs = {method.name: [] for method in (runner.stock, *methods)}
    for turn, number in enumerate([0, *range(timed)] if timed else []):
        print(f"timing {turn} of {timed}", file=sys.stderr)
        for method in (runner.stock, *methods):
            run = runner.run(method, number)
            if turn:  # the first warms up
                runs[method.name].append(run)
    seconds = {name: statistics.fmean(run["seconds"] for run in own) if own else None for name, own in runs.items()}
    runner.check_references(runs[STOCK])
    rows = []
    for method in methods:
        print(f"scoring {method.name}", file=sys.stderr)
        scores = runner.scores(method, runs[method.name], runs[STOCK])
        speed = seconds[STOCK] / seconds[method.name] if timed else None
        fidelity = dict(mean=statistics.fmean(scores), interval=interval(scores), worst=min(scores), scores=scores)
        rows.append(dict(method=method.name, family=method.family, speed=speed, **fidelity))
    runner.close()
    return dict(samples=len(case.prompts), timed=timed, seconds=seconds[STOCK], setting=setting(device), rows=rows)


def show(results):
    timing = (
        f"{results['timed']} timed, of which stock takes {results['seconds']:.2f} s each" if results["timed"] else ""
    )
    print(f"{results['samples']} samples; {timing or 'none timed'}; {results['setting']}\n")
    print("| Method | Speed | Mean PSNR (95% interval) | Worst |\n|---|---|---|---|")
    for row in results["rows"]:
        speed = f"{row['speed']:.2f}x" if row["speed"] else ""
        mean = "{:.1f} dB ({:.1f} to {:.1f})".format(row["mean"], *row["interval"])
        print(f"| {row['method']} | {speed} | {mean} | {row['worst']:.1f} dB |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["scenes", "compiled", "clips", "cifar", "cifar-ddim"])
    parser.add_argument("--plans", type=Path, metavar="DIR", help="default: a temporary folder")
    parser.add_argument("--samples", type=int, help="to score; default: 64 for scenes, 32 for clips, 24 for CIFAR")
    parser.add_argument("--timed", type=int, default=8, help="how many of them to time (default: 8)")
    parser.add_argument("--without", nargs="+", default=[], metavar="TEXT", help="leave out methods named with this")
    parser.add_argument("--speedups", nargs="+", type=int, help="in place of the case's own")
    parser.add_argument("--draw", type=int, help="tune scenes on this random draw of 32 prompts, not on the examples")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.plans or Path(scratch)) / args.case
        folder.mkdir(parents=True, exist_ok=True)
        case = case_named(args.case, args.samples, folder)
        case.speedups = args.speedups or case.speedups
        if args.draw is not None:
            case.tune_flags = ["--prompt", *unseen_prompts(32, case.prompts, args.draw)]
        methods = compiled_methods_of(case) if case.compiled else methods_of(case)
        methods = [method for method in methods if not any(text in method.name for text in args.without)]
        results = compare(case, methods, min(args.timed, len(case.prompts)), args.device, folder)
        (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    show(results)


if __name__ == "__main__":
    main()
