"""Counts the swaps and the waits of an interleaved load on two models that do not fit together, on the CPU.

    python benchmarks/several_models.py [--requests 120] [--interval 0.5] [--steps 10]

Both models are the demo, and each request goes to one of them at random. The baseline is not run: it is worked out for
the same arrivals, served in their order with a swap at each change of model, from the measured times of a swap and of
a request. It fails if the two models' images differ.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from plans import psnr

from contenders import setting

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from serving import Server, image_of

MODELS = ("a", "b")
SAME = 50  # dB; batches differ in rounding


def start(folder, names, gigabytes, steps):
    (file := folder / "models.json").write_text(json.dumps({"models": dict.fromkeys(names, "demo")}))
    return Server(folder, "--models", file, "--max-device-memory-gb", gigabytes, "--num-inference-steps", steps)


def request(server, model):
    """Return a request's seconds and its image."""
    started = time.perf_counter()
    reply = server.client.images.generate(model=model, prompt="a large red ring on sand", extra_body={"seed": 1})
    return time.perf_counter() - started, np.asarray(image_of(reply.data[0]))


def in_arrival_order(models, interval, swap, service):
    """Return each request's seconds if the requests were served in order."""
    seconds, free_at = [], 0.0
    for index, (before, model) in enumerate(itertools.pairwise([MODELS[-1], *models])):
        free_at = max(free_at, index * interval) + swap * (model != before) + service
        seconds.append(free_at - index * interval)
    return seconds


def row(name, swaps, seconds):
    print(f"{name} | {swaps:.0f} | {statistics.median(seconds):.1f} | {max(seconds):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=120)
    parser.add_argument("--interval", type=float, default=0.5, help="seconds between arrivals")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    models = random.Random(0).choices(MODELS, k=options.requests)
    models[0] = MODELS[0]  # the last to load is resident, so there is at least one swap to time

    with tempfile.TemporaryDirectory() as folder:
        with start(Path(folder), MODELS[:1], 1000, options.steps) as alone:
            size = alone.metric("reserved_bytes", device="cpu") / 2**30
            service = statistics.median(request(alone, MODELS[0])[0] for _ in range(5))
        with start(Path(folder), MODELS, 1.2 * size, options.steps) as server, ThreadPoolExecutor(len(models)) as pool:
            earlier = server.metric("swap_seconds_total")
            started, futures = time.perf_counter(), []
            for index, model in enumerate(models):
                time.sleep(max(0, started + index * options.interval - time.perf_counter()))
                futures.append(pool.submit(request, server, model))
            seconds, images = zip(*(future.result() for future in futures), strict=True)
            swaps = server.metric("swaps_total", direction="in")
            swap = (server.metric("swap_seconds_total") - earlier) / swaps

    print(setting("cpu"))
    print(f"{len(models)} requests of {service:.2f} s, one each {options.interval:g} s; a swap takes {swap:.1f} s")
    print("order | swaps | median seconds to the reply | longest")
    changes = sum(first != second for first, second in itertools.pairwise([MODELS[-1], *models]))
    row("arrival order, worked out", changes, in_arrival_order(models, options.interval, swap, service))
    row("grouped, measured", swaps, seconds)
    if min(psnr(images[0], image) for image in images) < SAME:
        sys.exit("a model gave another image after a swap")


if __name__ == "__main__":
    main()
