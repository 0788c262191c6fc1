"""Compares leaving the sensitive layers out of int8 with leaving out as much arithmetic at random.

    python benchmarks/int8_layers.py {cifar-ddim,scenes} [--samples N] [--steps N]

The layers are found on one run, and PSNR is measured against float32 on others. Only the denoiser is quantized.
"""

import argparse
import functools
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from plans import FIRST_SEED, unseen_prompts, with_ddim

from impasto import Engine
from impasto.tune import int8
from impasto.utils.module_paths import matches_any

from contenders import SCENES, STANDARD_CALL, setting

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from helpers import arrays, psnr

TIMED_STEPS, ROUNDS = 3, 3


def sets_to_compare(engine, request):
    """Yield a label and the layers to leave out, for each set that is proposed and a random one of no more cost."""
    with mock.patch.object(int8, "choose_layers", wraps=int8.choose_layers) as choose:
        sets = engine.submit_work(functools.partial(int8.sensitive_layers, engine.processor.admit(request))).result()
    _, costs = choose.call_args.args
    for seed, patterns in enumerate(sets):
        left = sum(cost for path, cost in costs.items() if matches_any(path, patterns))
        share, drawn = left / sum(costs.values()), []
        for path in random.Random(seed).sample(sorted(costs), len(costs)):
            if costs[path] <= left:
                drawn.append(path)
                left -= costs[path]
        yield f"int8 but the most sensitive {share:.0%}", patterns
        yield f"int8 but a random {share:.0%}", drawn


def step_times(engines, request):
    times = {label: [] for label in engines}
    for _ in range(ROUNDS):
        for label, engine in engines.items():
            started = time.perf_counter()
            engine.generate(**request | dict(num_inference_steps=TIMED_STEPS))
            times[label].append((time.perf_counter() - started) / TIMED_STEPS)
    return {label: statistics.median(each) for label, each in times.items()}


def compare(path, call, prompts):
    first, *requests = [call | dict(prompt=prompt, seed=seed) for seed, prompt in enumerate(prompts, FIRST_SEED)]
    with ExitStack() as stack:
        exact = stack.enter_context(Engine.from_pretrained(path, device="cpu"))
        options = int8.int8_options(exact.processor.checkpoint)
        options = {name: value for name, value in options.items() if value != "vae"}
        engines = {"float32": exact}
        for label, ignored in [("int8", None), *sets_to_compare(exact, first)]:
            engine = Engine.from_pretrained(path, device="cpu", **options, quantization_ignored_layers=ignored)
            engines[label] = stack.enter_context(engine)
        jobs = ((label, [engine.submit(**request) for request in requests]) for label, engine in engines.items())
        outputs = {label: [arrays(job.result()) for job in own] for label, own in jobs}
        for label, seconds in step_times(engines, first).items():
            scores = list(map(psnr, outputs[label], outputs["float32"]))
            fidelity = "" if label == "float32" else f"{statistics.fmean(scores):.1f} dB ({min(scores):.1f})"
            print(f"| {label} | {fidelity} | {seconds * 1000:.0f} ms |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["cifar-ddim", "scenes"])
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    call, count = dict(num_inference_steps=arguments.steps), arguments.samples + 1
    print(f"{setting('cpu')}\n\n| Denoiser | Mean PSNR (worst) | A step, alone |\n{'|---' * 3}|")
    if arguments.case == "scenes":
        compare(SCENES, STANDARD_CALL | call, unseen_prompts(count))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(with_ddim(Path(folder)), call, [None] * count)


if __name__ == "__main__":
    main()
