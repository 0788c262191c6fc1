"""A long run of mixed requests under a memory cap, with huge requests, stalled clients and kills among them.

    python benchmarks/soak.py {images,videos} [--requests 5000] [--memory-gb 3] [--max-call-seconds S] [--seed 0]

A calm run of ordinary requests comes first, to compare the latency of short requests with. The worker is killed, and
the server too, only in the first half of the rest. So the second half shows one worker's memory. Uncached outputs that
are not streamed are compared with stock diffusers'. The exit status is 1 if anything is lost or grows. It needs Linux.
"""

import argparse
import json
import random
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from contenders import SCENES, STANDARD_CALL

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import tiny
from serving import Server
from soak_clients import Clients

CLIENTS, WORKER_KILLS, SERVER_KILLS = 8, 6, 2
GROWTH_MB, GROWTH_DESCRIPTORS = 30, 2
IDLE_SECONDS = 5  # in which both processes return the memory that they have freed
MAX_DESCRIPTORS = 1024  # the usual default, which the idle sockets exceed


class Soak:
    """Sends the clients' requests from several threads, kills the server's processes, and measures them."""

    def __init__(self, server, clients, draw):
        self.server, self.clients, self.draw = server, clients, draw
        self.restarts = []  # the start and the end of each
        self.killing = threading.Lock()

    def run(self, count, kinds, kills=()):
        """Send `count` requests. `kills` says, for each kill, whether it takes the whole server or only its worker."""
        draws = [random.Random(self.draw.random()) for _ in range(count)]
        kill_at = dict(zip(self.draw.sample(range(count), len(kills)), kills, strict=True))

        def send(index):
            if index in kill_at:
                self.kill(kill_at[index])
            self.clients.one(draws[index], kinds)

        self.clients.kills_expected = bool(kills)
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(send, range(count)))
        self.server.ready().idle()

    def kill(self, whole):
        with self.killing:
            started = time.monotonic()
            if whole:
                self.server.stop()
                self.server.start()
            else:
                (worker := self.server.worker).kill()
                worker.wait()
            self.server.ready()
            self.restarts.append((started, time.monotonic()))

    def latency(self):
        """Describe the short requests since the last call, except those that overlap a restart. Return their p99."""
        times, self.clients.short_times = self.clients.short_times, []
        seconds = [end - start for start, end in times if not any(start < b and a < end for a, b in self.restarts)]
        median, p99 = np.percentile(seconds, [50, 99])
        print(f"{len(seconds)} short requests: median {median:.2f} s, p99 {p99:.2f} s, longest {max(seconds):.2f} s")
        return p99

    def footprint(self):
        """Return each process's memory and open files when idle, not counting clients' connections."""
        self.clients.close_sockets()
        time.sleep(IDLE_SECONDS)
        processes = {"server": psutil.Process(self.server.process.pid), "worker": self.server.worker}
        sockets = {name: len(process.net_connections("tcp")) for name, process in processes.items()}
        return {name: (p.memory_info().rss / 2**20, p.num_fds() - sockets[name]) for name, p in processes.items()}


def measure(soak, requests):
    clients, eighth = soak.clients, requests // 8
    print("Calm: ", end="")
    soak.run(2 * eighth, clients.ordinary)
    calm = soak.latency()
    clients.counts.clear()

    kinds, marks = clients.ordinary | clients.harmful, []
    soak.run(4 * eighth, kinds, [True] * SERVER_KILLS + [False] * WORKER_KILLS)
    for _ in range(4):
        soak.run(eighth, kinds)
        marks.append(soak.footprint())
    print(f"Soak of {8 * eighth} requests: ", end="")
    print(f"The p99 is {soak.latency() / calm:.2f}x the calm one", dict(clients.counts), sep="\n")
    print(f"Restarts took {[round(end - start) for start, end in soak.restarts]} s")

    for name in ("server", "worker"):
        sizes, descriptors = zip(*(mark[name] for mark in marks), strict=True)
        print(f"{name}, at each eighth from the fifth: {[round(size) for size in sizes]} MB, {descriptors} descriptors")
        if sizes[-1] - sizes[0] > GROWTH_MB or descriptors[-1] - descriptors[0] > GROWTH_DESCRIPTORS:
            clients.faults.append(f"the {name} grows")
    clients.collect()
    print(f"{len(clients.accepted)} stored jobs were accepted and checked")
    for pattern in ("job-outputs/*.tmp", "checkpoints/*"):
        clients.faults += [f"left behind: {file.name}" for file in soak.server.state_dir.glob(pattern)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["images", "videos"])
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--memory-gb", type=float, default=3, help="the cap on each of the server's processes")
    parser.add_argument("--max-call-seconds", help="the server's bound on one call (default: its own)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    videos = options.kind == "videos"
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        model, call = SCENES, STANDARD_CALL | {"prompt": "a large red ring on sand", "num_inference_steps": 3}
        if videos:
            model, call = Path(folder, "model"), tiny.WAN | {"height": 32, "width": 32, "num_inference_steps": 2}
            tiny.build("wan21", model)
        flags = ["--log-level=warning", "--embedding-cache-mb=1", "--max-queue-size=2000"]
        flags += ["--max-call-seconds", options.max_call_seconds] if options.max_call_seconds else []
        server = Server(folder, model, *flags, "--warmup-request", json.dumps(call))
        server.command[:0] = ["prlimit", f"--data={int(options.memory_gb * 2**30)}", f"--nofile={MAX_DESCRIPTORS}"]
        with server:
            clients = Clients(server, model, call, videos)
            measure(Soak(server, clients, random.Random(options.seed)), options.requests)
    print(f"{len(clients.faults)} faults", *clients.faults[:20], sep="\n")
    return bool(clients.faults)


if __name__ == "__main__":
    sys.exit(main())
