"""Measures what a stage graph costs: a hop between processes, and a large tensor against a plain copy of it.

python benchmarks/graph.py [--messages 2000] [--tensors 30] [--megabytes 64] [--backends shm nccl nixl mooncake]
python benchmarks/graph.py --backends ray --ray-address ADDRESS [--ray-cpus N]
"""

import argparse
import itertools
import os
import statistics
import sys
import time

import numpy as np

from impasto.graph import Graph

STAGES = 4


def echo():
    return lambda payload: payload


def source(megabytes, library):
    tensor = np.random.default_rng(0).random(megabytes * 2**18, np.float32)
    if library == "torch":
        import torch

        tensor = torch.from_numpy(tensor)

    def send(number):
        tensor[::1024] = number
        return {"tensor": tensor, "sent": time.monotonic()}  # one clock for every process

    return send


def sink():
    def receive(payload):
        marks = np.asarray(payload["tensor"][::1024])  # one value from each page, so that all must be mapped
        low, high = marks.min(), marks.max()
        return {"seconds": time.monotonic() - payload["sent"], "marks": [low, high]}

    return receive


def timed(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def hops(messages, cluster):
    """Return the seconds per hop of a round trip from the client through every stage, all overhead included."""
    ends = [{"next": f"s{index + 1}"} for index in range(STAGES - 1)] + [{"terminal": True}]
    stages = [{"name": f"s{index}", "factory": "graph.echo", **end} for index, end in enumerate(ends)]
    with Graph.load({"stages": stages}, **cluster) as graph:
        times = [timed(graph.run, {"text": "a small message", "number": n}) for n in range(messages + 100)]
    return [seconds / (STAGES + 1) for seconds in times[100:]]


def relays(count, megabytes, library, backend, cluster):
    """Return pairs of seconds: for a relay, and for a plain copy between arrays that are already in memory."""
    arguments = {"megabytes": megabytes, "library": library}
    stages = [
        {"name": "source", "factory": "graph.source", "factory_args": arguments, "next": "sink"},
        {"name": "sink", "factory": "graph.sink", "terminal": True},
    ]
    here, there, pairs = np.ones(megabytes * 2**20, np.uint8), np.ones(megabytes * 2**20, np.uint8), []
    with Graph.load({"stages": stages, "relay_backend": backend}, **cluster) as graph:
        for number in range(count + 2):
            result = graph.run(number)
            assert result["marks"] == [number, number], "the tensor did not arrive"
            pairs.append((result["seconds"], timed(np.copyto, there, here)))
    return pairs[2:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=2000)
    parser.add_argument("--tensors", type=int, default=30)
    parser.add_argument("--megabytes", type=int, default=64)
    parser.add_argument("--backends", nargs="+", default=["shm"], metavar="RELAY_BACKEND")
    parser.add_argument("--ray-address", help="a cluster with 4 CPUs, on this machine so that the clock is one")
    parser.add_argument("--ray-cpus", type=int, help="for a tensor's two stages; a node's number puts them apart")
    args = parser.parse_args()
    cluster = {"ray_address": args.ray_address}
    print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}")
    times = hops(args.messages, cluster)
    hop, tail = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"hop: {hop * 1e3:.3f} ms, 99th percentile {tail * 1e3:.3f} ms (goal without Ray: under 1 ms)")
    met = hop < 1e-3 or bool(args.ray_address)
    for backend, library in itertools.product(args.backends, ("numpy", "torch")):
        pairs = relays(args.tensors, args.megabytes, library, backend, cluster | {"ray_cpus": args.ray_cpus})
        relay, copy = (statistics.median(column) * 1e3 for column in zip(*pairs, strict=True))
        ratio = statistics.median(copied / relayed for relayed, copied in pairs)
        rate, goal = args.megabytes * 2**20 / relay / 1e6, 0.5 if backend == "shm" else 0
        print(
            f"{backend}, {args.megabytes} MB, {library}: {relay:.1f} ms, {rate:.1f} GB/s, copy {copy:.1f} ms,",
            f"{ratio:.2f}x its speed" + (f" (goal: {goal})" if goal else ""),
        )
        met &= ratio >= goal
    sys.exit(0 if met else "a goal was missed")


if __name__ == "__main__":
    main()
