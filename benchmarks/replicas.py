"""Measures the throughput of two replicas against one, each with one thread, in the same run.

    python benchmarks/replicas.py [--replicas 2] [--clients 32] [--rounds 3] [--steps 10]

Both servers stay loaded and take turns at the same requests, from the same number of openai SDK clients. Clients and
the HTTP process share the machine with the replicas. It fails if an image differs between the two.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from load import under_load
from plans import FIRST_SEED, psnr, unseen_prompts

from contenders import setting

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from serving import Server, image_of

SAME = 50  # dB
EACH = 2  # requests from a client in a round


def cpu_of(server):
    """Return the CPU seconds that a server's HTTP process and workers have used."""
    http_process = psutil.Process(server.process.pid)
    return sum(sum(process.cpu_times()[:2]) for process in [http_process, *http_process.children()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if options.replicas < 2:
        parser.error("--replicas should be 2 or more")
    prompts, fields = unseen_prompts(EACH * options.clients), {"num_inference_steps": options.steps}
    seconds, worst = {1: [], options.replicas: []}, np.inf

    with contextlib.ExitStack() as stack:
        servers = {}
        for count in seconds:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            flags = ["--dp-size", count, "--embedding-cache-mb=0"]
            servers[count] = stack.push(Server(folder, "demo", *flags, env={"OMP_NUM_THREADS": "1"})).start()
        for server in servers.values():  # so that each has learnt its batch size
            asyncio.run(under_load(server.ready().url, options.clients, [(prompts[0], 0)] * options.clients, fields))
        before = {count: cpu_of(server) for count, server in servers.items()}
        for round in range(options.rounds):
            samples = [(prompt, FIRST_SEED + round * len(prompts) + i) for i, prompt in enumerate(prompts)]
            images = []
            for count in sorted(servers, reverse=bool(round % 2)):
                took, answers = asyncio.run(under_load(servers[count].url, options.clients, samples, fields))
                seconds[count].append(took)
                images.append([np.asarray(image_of(entry)) for _, entry in answers])
            worst = min(worst, *map(psnr, *images))
        used = {count: cpu_of(server) - before[count] for count, server in servers.items()}

    requests = len(prompts) * options.rounds
    print(f"{setting('cpu')}; {options.clients} clients, {requests} requests of {options.steps} steps\n")
    print("| Replicas | Images a second | Throughput (range of rounds) | CPU for each | Cores in use |")
    print("|---|---|---|---|---|")
    for count, times in seconds.items():
        ratios = np.divide(seconds[1], times)
        speed = f"{sum(seconds[1]) / sum(times):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        cpu = f"{used[count] / requests * 1000:.0f} ms | {used[count] / sum(times):.2f}"
        print(f"| {count} | {requests / sum(times):.2f} | {speed} | {cpu} |")
    print(f"\nThe least alike pair of images has {worst:.0f} dB")
    sys.exit(f"That is under {SAME} dB" if worst < SAME else 0)


if __name__ == "__main__":
    main()
