"""Measures the requests per second that one HTTP process and its store sustain, with stub workers that answer at once.

    python benchmarks/http_throughput.py [local] [many] [ray] [--seconds 5] [--profile]

Clients on bare sockets send back to back, and share the machine with the server and its workers. A stored job counts
once it has completed. The store starts with --kept finished jobs, and expires the oldest as it fills, as a busy
server's does. The profile is sampled in a further run of each row.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from impasto.server.jobs.store import JobStore, Record
from impasto.server.protocol import JobSpec

from contenders import setting

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from ray_cluster import RayCluster
from serving import Server, wait_for

CLIENTS = 32
IMAGES, VIDEOS = "/v1/images/generations", "/v1/videos"
SMALL, IMAGE, VIDEO = 10_000, 1_500_000, 5_000_000  # the last two as a 1024 x 1024 PNG and a few seconds of 720p
REQUESTS = {
    "a 10 kB image in the reply": (IMAGES, {"prompt": str(SMALL)}),
    "a 1.5 MB image in the reply": (IMAGES, {"prompt": str(IMAGE)}),
    "a stored 1.5 MB image": (IMAGES, {"prompt": str(IMAGE), "response_format": "url"}),
    "a stored job of 10 kB": (VIDEOS, {"prompt": str(SMALL)}),
    "a stored job of 5 MB": (VIDEOS, {"prompt": str(VIDEO)}),
    "one progress event": (IMAGES, {"prompt": "1", "num_inference_steps": 50}),
}
# The number of workers, and which of the requests above are sent to them.
POOLS = {"local": (2, range(6)), "many": (128, [0]), "ray": (8, [0, 1, 4, 5])}


async def send_for(seconds, clients, port, path, fields):
    body = json.dumps(fields)
    request = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    end = time.perf_counter() + seconds

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
        while time.perf_counter() < end:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            assert head.startswith(b"HTTP/1.1 200"), reply
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))


def measure(server, seconds, path, fields):
    """Return jobs per second and the HTTP process's CPU seconds per job, or with steps, per progress event."""
    steps = fields.get("num_inference_steps")
    http_process = psutil.Process(server.process.pid)
    before = server.metric("jobs_total", outcome="completed")
    used, start = sum(http_process.cpu_times()[:2]), time.perf_counter()
    asyncio.run(send_for(seconds, 2 if steps else CLIENTS, server.port, path, fields))
    if path == VIDEOS:
        wait_for(lambda: not server.metric("queue_jobs"))
    took, used = time.perf_counter() - start, sum(http_process.cpu_times()[:2]) - used
    count = (server.metric("jobs_total", outcome="completed") - before) * (steps or 1)
    assert not server.metric("jobs_total", outcome="failed")
    return None if steps else count / took, used / count


def profile(server, seconds, path, fields):
    file = Path(server.env["PROFILE"])
    server.process.send_signal(signal.SIGUSR1)
    measure(server, seconds, path, fields)
    server.process.send_signal(signal.SIGUSR2)
    wait_for(file.exists)
    threads = [Counter(samples) for samples in json.loads(file.read_text()).values()]
    file.unlink()
    return [", ".join(f"{name} {n / each.total():.0%}" for name, n in each.most_common(4)) for each in threads]


def fill(folder, count):
    """Store `count` finished jobs that have no files."""
    store = JobStore(folder)
    store._db.execute("PRAGMA synchronous = OFF")
    for number in range(count):
        record = Record(id=f"video_{number:032x}", model="stub", created_at=time.time(), listed=True)
        store.add(record, JobSpec("video", {}))
        record.ended_at = time.time()
        store.save(record)
    store.close()


@contextlib.contextmanager
def serving(pool, workers, kept):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(paths)}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = ["--dp-size", workers, "--max-queue-size", 100_000]
        if pool == "ray":
            flags += ["--ray-address", stack.enter_context(RayCluster((0, workers), env=env)).address]
        server = Server(folder, "stub", *flags, env=env | {"PROFILE": str(folder / "profile.json")})
        server.command[2] = "stub_service"
        fill(server.state_dir, kept if pool == "local" else 0)
        yield stack.enter_context(server)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", nargs="*", help=f"any of {', '.join(POOLS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--kept", type=int, default=100_000)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.pools) - set(POOLS):
        parser.error(f"{unknown.pop()} is none of {', '.join(POOLS)}")
    columns = ["Workers", "Request", "A second", "CPU for each"] + ["Event loop", "Store's thread"] * options.profile
    print(f"{setting('cpu')}; {CLIENTS} clients\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for pool in options.pools or POOLS:
        workers, rows = POOLS[pool]
        with serving(pool, workers, options.kept) as server:
            measure(server, 0.5, IMAGES, {"prompt": "1"})
            for name, request in (list(REQUESTS.items())[row] for row in rows):
                rate, cpu = measure(server, options.seconds, *request)
                where = f"{workers}{' on Ray' * (pool == 'ray')}"
                cells = [where, name, f"{rate:,.0f}" if rate else "", f"{cpu * 1000:.2f} ms"]
                cells += profile(server, options.seconds / 2, *request) if options.profile else []
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
