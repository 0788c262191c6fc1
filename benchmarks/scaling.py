"""Measures time and memory at the usual number of steps, outputs or queued jobs, and at ten times that.

    python benchmarks/scaling.py [steps] [outputs] [queue] [--cpu-time]

Each row has a fresh process on the CPU: an engine, or for a queue a real server that is sent every request at once.
Work is the transformer blocks that were computed, and memory is the peak above that after a warm-up. Images are
32 x 32, and tiny jobs are one step of 16 x 16, so that arithmetic does not hide the cost of a long history or queue.
It fails if time or memory outgrows the work.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from contenders import STANDARD_CALL, setting

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from serving import Server

CALL = STANDARD_CALL | dict(prompt="a large red ring on sand", seed=0, height=32, width=32)
SHORT = CALL | dict(num_inference_steps=10)
TINY = CALL | dict(num_inference_steps=1, height=16, width=16, true_cfg_scale=1.0)
METHODS = {"uncached": {}, "speedup 5": dict(speedup=5), "block cache": dict(cache_backend="cache_dit")}
NOISE = 1.3  # by which a ratio may pass the work's
NOISE_MB = 5  # by which the usual peak may be too low

Cost = namedtuple("Cost", "blocks seconds cpu_seconds mb")


def requests_for(grows, size, call):
    if grows == "steps":
        return [call | dict(num_inference_steps=size)]
    if grows == "outputs":
        return [call | dict(num_outputs_per_prompt=size)]
    return [call | dict(seed=seed) for seed in range(size)]


def measure(run, loads, processes):
    """Return the cost of each list of requests, the smaller first. `run` returns the blocks that it computed."""

    def resident():
        return sum(process.memory_info().rss for process in processes) / 2**20

    def cpu():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def timed(requests):
        start, used = time.perf_counter(), cpu()
        return run(requests), time.perf_counter() - start, cpu() - used

    costs, idle = [], resident()
    with ThreadPoolExecutor(1) as pool:
        for requests in loads:
            future, peak = pool.submit(timed, requests), resident()
            while wait([future], timeout=0.02).not_done:
                peak = max(peak, resident())
            costs.append(Cost(*future.result(), peak - idle))
    return costs


def on_engine(loads):
    import diffusers
    import torch
    import transformers

    from impasto import Engine
    from impasto.models.devices import release_memory

    def run(requests):
        jobs = [engine.submit(**request) for request in requests]
        return sum(job.result().metrics["blocks_computed"] for job in jobs)

    warnings.simplefilter("ignore")
    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    with Engine.from_pretrained("demo", device="cpu") as engine:
        engine.generate(**loads[0][0] | dict(num_inference_steps=10, num_outputs_per_prompt=1))
        release_memory(torch.device("cpu"))  # or what the warm-up left spare would hide the usual peak
        return measure(run, loads, [psutil.Process()])


def in_fresh_process(loads):
    context = multiprocessing.get_context("forkserver")  # which imports torch once for all of them
    context.set_forkserver_preload(["impasto.engine.engine", "diffusers.pipelines.flux.pipeline_flux"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(on_engine, loads).result()


async def post_all(port, requests):
    """On bare sockets, since a client's pool of a thousand connections would cost more than the server does."""

    async def post(body):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
        writer.write(f"POST /v1/images/generations HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        assert reply.startswith(b"HTTP/1.1 200"), reply

    await asyncio.gather(*(post(json.dumps(request)) for request in requests))


def on_server(loads):
    def run(requests):
        before = server.metric("blocks_total", how="computed")
        asyncio.run(post_all(server.port, requests))
        return server.metric("blocks_total", how="computed") - before

    flags = ["--max-queue-size", len(loads[-1]), "--warmup-request", '{"height": 16, "width": 16}']
    if backend := loads[0][0].get("cache_backend"):  # which is the server's to choose
        flags += ["--cache-backend", backend]
        loads = [[{k: v for k, v in request.items() if k != "cache_backend"} for request in load] for load in loads]
    with tempfile.TemporaryDirectory() as folder, Server(folder, "demo", *flags) as server:
        run(loads[0][:2])
        return measure(run, loads, [psutil.Process(server.process.pid), server.worker])


def each_method(call):
    return {name: call | options for name, options in METHODS.items()}


# What grows: where it runs, and each case's usual size and request.
CASES = {
    "steps": (in_fresh_process, {name: (50, call) for name, call in each_method(CALL).items()}),
    "outputs": (in_fresh_process, {name: (4, call) for name, call in each_method(SHORT).items()}),
    "queue": (on_server, {name: (8, call) for name, call in each_method(SHORT).items()} | {"tiny jobs": (100, TINY)}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grows", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the clock's, for a busy machine")
    options = parser.parse_args()
    chosen = options.grows or list(CASES)
    if unknown := set(chosen) - set(CASES):
        parser.error(f"{unknown.pop()} is none of {', '.join(CASES)}")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most_files), most_files))
    print(f"{setting('cpu')}\n\n| What grows | Method | Work | Time | Memory |\n|---|---|---|---|---|")
    outgrown = []
    for grows in chosen:
        place, cases = CASES[grows]
        for name, (size, call) in cases.items():
            usual, tenfold = place([requests_for(grows, size * times, call) for times in (1, 10)])
            short, long = (cost.cpu_seconds if options.cpu_time else cost.seconds for cost in (usual, tenfold))
            work, seconds = tenfold.blocks / usual.blocks, long / short
            memory = tenfold.mb / max(usual.mb, 1)
            label = f"{grows}, {size} to {10 * size} | {name}"
            print(
                f"| {label} | {work:.1f}x | {seconds:.1f}x ({short:.1f} to {long:.1f} s) "
                f"| {memory:.1f}x ({usual.mb:.0f} to {tenfold.mb:.0f} MB) |",
                flush=True,
            )
            if max(seconds, tenfold.mb / (usual.mb + NOISE_MB)) > NOISE * max(work, 10):
                outgrown.append(f"{grows} ({name})")
    sys.exit(f"These outgrew their work: {', '.join(outgrown)}" if outgrown else 0)


if __name__ == "__main__":
    main()
